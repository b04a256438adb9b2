"""Describes weights as they are stored, without copying them."""

import math

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.evaluate import NUMPY_TYPES, constant_value, stored_data
from pagedcl.weight import CODE_TYPES, Weight

_FLOATS = ("f32", "f16", "bf16")
_BYTE_FLOATS = {
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f8e8m0": ml_dtypes.float8_e8m0fnu,
}
_INDEX_TYPES = ("u8", "u16", "i16", "u32", "i32", "u64", "i64")  # each holds every unsigned code
NARROW_CODES = ("u2", "u3")  # the kernels take them as u4


def describe_weight(value: ov.Output, transposed: bool = False, stacked: bool = False) -> Weight | None:
    """Describes a constant matrix, plain or under decompression, or returns None.

    The matrix is [outputs, inputs], or [inputs, outputs] if `transposed`. If `stacked`, an axis of experts
    comes first. The description's values are a view that keeps the constant alive.
    """
    shape = value.get_partial_shape()
    if shape.is_dynamic or len(shape) != 2 + stacked or 0 in value.get_shape():
        return None
    node = _before_converts(value)
    kind = node.get_type_name()
    if kind == "Transpose" and _swaps_last_axes(node):
        return describe_weight(node.input_value(0), not transposed, stacked)
    if kind == "Constant" and node.get_element_type().get_type_name() in _FLOATS:
        return Weight(stored_data(node).swapaxes(-1, -2) if transposed else stored_data(node))
    if kind == "Reshape":
        node = _before_converts(node.input_value(0))
    return _describe_compressed(node, tuple(value.get_shape()), transposed)


def widened_codes(constant: ov.Node) -> ov.Tensor:
    """A copy in u4 of a constant of one of NARROW_CODES."""
    widened = ov.TensorVector([ov.Tensor(ov.Type.u4, constant.get_output_shape(0))])
    alone = ov.op.Constant(constant.get_tensor_view(), shared_memory=True)
    ops.convert(alone, ov.Type.u4).evaluate(widened, ov.TensorVector([constant.get_tensor_view()]))
    return widened[0]


def _describe_compressed(node: ov.Node, shape: tuple[int, ...], transposed: bool) -> Weight | None:
    """(codebook[codes] - shift) * scale, of which all but the codes may be missing."""
    if node.get_output_partial_shape(0).is_dynamic:
        return None
    stored, scale, shift, codebook = tuple(node.get_output_shape(0)), None, None, None
    if node.get_type_name() == "Multiply":
        whole, scale = sorted(node.input_values(), key=lambda each: tuple(each.get_shape()) != stored)
        node = _before_converts(whole)
    if node.get_type_name() == "Subtract":
        node, shift = _before_converts(node.input_value(0)), node.input_value(1)
    if node.get_type_name() == "Gather":
        node, codebook = _match_codebook(node)
    if node.get_type_name() != "Constant" or tuple(node.get_output_shape(0)) != stored:
        return None
    stored_type = node.get_element_type().get_type_name()
    code_type = "u4" if stored_type in NARROW_CODES else stored_type
    leading, (outputs, inputs) = shape[:-2], shape[:-3:-1] if transposed else shape[-2:]
    if code_type not in CODE_TYPES or len(stored) - len(shape) not in (0, 1):
        return None
    if stored[: len(leading)] != leading or stored[-1 if transposed else len(leading)] != outputs:
        return None
    in_nibbles = len(CODE_TYPES[code_type]) == 16
    if in_nibbles and (inputs % 2 or (outputs % 2 and transposed)):
        return None

    scales = 1 if scale is None else _by_group(scale, stored, len(leading), transposed)
    zero_points = 0 if shift is None else _by_group(shift, stored, len(leading), transposed)
    if scales is None or zero_points is None:
        return None
    codes = widened_codes(node) if stored_type in NARROW_CODES else node
    values = codes.data.view(np.uint8).reshape(*shape[:-1], -1)
    if transposed:
        values = _transpose_nibbles(values) if in_nibbles else values.swapaxes(-1, -2)
    return Weight(values, code_type, scales, zero_points, codebook)


def _match_codebook(gather: ov.Node) -> tuple[ov.Node, np.ndarray | None]:
    """The unsigned codes that a Gather looks up, and an entry for each code; or else the Gather and None."""
    codes = _before_converts(gather.input_value(1), _INDEX_TYPES)
    count = {"u2": 16, "u3": 16, "u4": 16, "u8": 256}.get(codes.get_element_type().get_type_name())
    entries = _numbers(gather.input_value(0), most=256)
    if not count or entries is None or entries.ndim != 1 or codes.get_type_name() != "Constant":
        return gather, None
    entries = entries[:count].astype(np.float32)
    if not (entries.any() and np.isfinite(entries).all()):
        return gather, None
    return codes, np.pad(entries, (0, count - len(entries)))  # past the end, Gather gives zeros


def _numbers(value: ov.Output, most: int) -> np.ndarray | None:
    """Like constant_value, but it knows the 8-bit floats, and makes no copy just to widen a type."""
    node = value.get_node()
    kind, element = node.get_type_name(), value.get_element_type().get_type_name()
    if kind == "Convert" and element in _FLOATS:
        values = _numbers(node.input_value(0), most)
        if values is None or values.itemsize == 1 or element == "f32":
            return values
        return values.astype(NUMPY_TYPES[element], copy=False)
    if kind == "Constant" and element in _BYTE_FLOATS:
        return node.data.view(_BYTE_FLOATS[element])
    if kind == "Multiply" and element in _FLOATS:  # scales that have a scale of their own
        first, second = (_numbers(each, most) for each in node.input_values())
        return None if first is None or second is None else first.astype("f4") * second.astype("f4")
    if kind in ("Reshape", "Unsqueeze") and value.get_partial_shape().is_static:
        values = _numbers(node.input_value(0), most)
        return None if values is None else values.reshape(tuple(value.get_shape()))
    return constant_value(value, most)


def _by_group(
    factor: ov.Output, stored: tuple[int, ...], leading: int, transposed: bool
) -> np.ndarray | None:
    """Scales or zero points as [..., outputs or 1, groups or 1], if they are the same within each group."""
    values = _numbers(factor, most=math.prod(stored))
    if values is None:
        return None
    values = values.reshape((1,) * (len(stored) - values.ndim) + values.shape)
    if transposed:
        values = np.moveaxis(values, -1, leading)
    if values.shape[-1] != 1:
        return None
    return values.reshape(*values.shape[: leading + 1], -1)


def _swaps_last_axes(transpose: ov.Node) -> bool:
    order, rank = constant_value(transpose.input_value(1)), len(transpose.get_output_shape(0))
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    return order is not None and (order.tolist() or [*reversed(range(rank))]) == swapped


def _transpose_nibbles(packed: np.ndarray) -> np.ndarray:
    """The one case that needs a copy, since no view can pair nibbles along the other axis."""
    *leading, rows, width = packed.shape
    result = np.empty((*leading, 2 * width, rows // 2), np.uint8)
    for expert in np.ndindex(*leading):
        even, odd = packed[expert][0::2], packed[expert][1::2]
        result[expert][0::2] = (even & 0x0F | odd << 4).T
        result[expert][1::2] = (even >> 4 | odd & 0xF0).T
    return result


def _before_converts(value: ov.Output, to: tuple[str, ...] = _FLOATS) -> ov.Node:
    """Skips conversions to these types. The floats are at least as precise as the kernels' arithmetic."""
    node = value.get_node()
    while node.get_type_name() == "Convert" and node.get_element_type().get_type_name() in to:
        node = node.input_value(0).get_node()
    return node
