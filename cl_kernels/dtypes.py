"""The floating-point types that tensors are stored in. include/elements.cl reads and writes them."""

import ml_dtypes
import numpy as np

from pagedcl.errors import InputError

FLOAT_TYPES: dict[str, np.dtype] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
}


def float_type_name(dtype: object, what: str = "dtype") -> str:
    """A key of FLOAT_TYPES, given that or its numpy type."""
    for name, numpy_type in FLOAT_TYPES.items():
        if dtype == name if isinstance(dtype, str) else dtype is not None and numpy_type == dtype:
            return name
    raise InputError(f"{what} must be one of {', '.join(FLOAT_TYPES)}, not {dtype}")
