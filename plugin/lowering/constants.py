"""Where a model's constants are kept once it is loaded.

They may lie in a mapped file, which can be overwritten or truncated at any time. So the host copies those
that it reads again, and the others are read only on the device.
"""

import math

import numpy as np
import openvino as ov

from pagedcl.lowering.elements import C_TYPES
from pagedcl.lowering.nodes import is_ours
from pagedcl.lowering.tensors import Known, Storage, View
from pagedcl.transformations.graph import consumers, replace_with_node
from pagedcl.transformations.weights import NARROW_CODES, widened_codes

MOST_COPIED = 1024  # elements; enough for any shape, or for a value for each head
_DECOMPRESSION = ("Convert", "Subtract", "Multiply", "Reshape", "Transpose")


def widen_narrow_codes(model: ov.Model) -> None:
    """Makes u4 of the codes of 2 and 3 bits that generated kernels read, as an embedding's."""
    for op in model.get_ops():
        is_narrow = op.get_type_name() == "Constant" and op.get_element_type().get_type_name() in NARROW_CODES
        if is_narrow and not _is_only_packed(op):
            replace_with_node(op, ov.op.Constant(widened_codes(op), shared_memory=True))


def _is_only_packed(op: ov.Node) -> bool:
    """Whether its only readers are our ops, which describe their weights by themselves."""
    return all(
        is_ours(reader) or (reader.get_type_name() in _DECOMPRESSION and _is_only_packed(reader))
        for reader in consumers(op.output(0))
    )


def copy_small_constants(model: ov.Model, most: float = MOST_COPIED) -> None:
    """Also all the constants in the bodies of loops and branches, which run on the CPU."""
    for op in model.get_ops():
        if op.get_type_name() == "Constant" and math.prod(op.get_output_shape(0)) <= most:
            replace_with_node(op, ov.op.Constant(op.get_tensor_view(), shared_memory=False))
        elif op.get_type_name() in ("Loop", "TensorIterator"):
            copy_small_constants(op.get_function(), math.inf)
        elif op.get_type_name() == "If":
            for branch in (0, 1):
                copy_small_constants(op.get_function(branch), math.inf)


def host_copy(constant: Known) -> Known:
    tensor = ov.Tensor(constant.value.element_type, constant.value.shape)
    constant.value.copy_to(tensor)
    return Known(tensor, constant.shape, constant=True)


def device_slabs(constant: Known, most_bytes: int) -> list[View]:
    """Views that the host will not read, cut along the first axis to at most this size where possible."""
    content, count = constant.storage.content, constant.shape[0]
    if (
        content is None
        or content.nbytes <= most_bytes
        or content.nbytes % count
        or constant.dtype not in C_TYPES
    ):
        return [View(constant.storage, constant.shape, constant.dtype, constant=True)]
    rows = content.view(np.uint8).reshape(count, -1)
    most_rows, slabs = max(1, most_bytes // rows.shape[1]), []
    for start in range(0, count, most_rows):
        shape = (min(most_rows, count - start), *constant.shape[1:])
        storage = Storage(constant.storage.element, math.prod(shape), content=rows[start : start + most_rows])
        slabs.append(View(storage, shape, constant.dtype, constant=True))
    return slabs
