"""Other libraries' tensors on the host, such as torch's and JAX's, as numpy arrays and back."""

import ctypes
import sys
from typing import Any

import numpy as np

from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.errors import InputError

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's codes for types
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # of the code, by the name of the capsule
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Retyped:
    """Exports a tensor with one type code in place of another. numpy has no code for bfloat16."""

    def __init__(self, tensor: Any, old: int, new: int) -> None:
        self._tensor, self._old, self._new = tensor, old, new
        self.changed = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_address_in(capsule, name) + _CODE_OFFSETS[name])
        if code.value == self._old:
            code.value, self.changed = self._new, True
        return capsule


def to_numpy(tensor: Any, name: str) -> np.ndarray:
    exporter = _Retyped(tensor, _BFLOAT, _UNSIGNED)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a plain tensor on the host: {error}") from error
    return array.view(FLOAT_TYPES["bf16"]) if exporter.changed else array


def to_kind_of(example: Any, array: np.ndarray) -> Any:
    """The array as a tensor of the example's library, or as it is if that has no `from_dlpack`."""
    if hasattr(example, "__array_namespace__"):
        libraries = [example.__array_namespace__()]
    else:
        libraries = [sys.modules.get(each.__module__.partition(".")[0]) for each in type(example).__mro__]
    for library in libraries:
        if hasattr(library, "from_dlpack"):
            is_bfloat = array.dtype == FLOAT_TYPES["bf16"]
            return library.from_dlpack(
                _Retyped(array.view(np.uint16), _UNSIGNED, _BFLOAT) if is_bfloat else array
            )
    return array
