"""Describes weights as they are stored, without copying them."""

import math

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import constant_value, stored_data
from pagedcl.weight import CODE_TYPES, Weight

_FLOATS = ("f32", "f16", "bf16")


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
    if kind == "Constant":
        if node.get_element_type().get_type_name() not in _FLOATS:
            return None
        return Weight(stored_data(node).swapaxes(-1, -2) if transposed else stored_data(node))
    if kind == "Reshape":
        node = _before_converts(node.input_value(0))
    return _describe_compressed(node, tuple(value.get_shape()), transposed)


def _describe_compressed(product: ov.Node, shape: tuple[int, ...], transposed: bool) -> Weight | None:
    if product.get_type_name() != "Multiply" or product.get_output_partial_shape(0).is_dynamic:
        return None
    codes, shift = _before_converts(product.input_value(0)), None
    if codes.get_type_name() == "Subtract":
        codes, shift = _before_converts(codes.input_value(0)), codes.input_value(1)
    stored = tuple(product.get_output_shape(0))
    if codes.get_type_name() != "Constant" or tuple(codes.get_output_shape(0)) != stored:
        return None
    code_type = codes.get_element_type().get_type_name()
    bits = CODE_TYPES.get(code_type)
    leading, (outputs, inputs) = shape[:-2], shape[:-3:-1] if transposed else shape[-2:]
    if not bits or len(stored) - len(shape) not in (0, 1) or stored[: len(leading)] != leading:
        return None
    if stored[-1 if transposed else len(leading)] != outputs:
        return None
    if bits == 4 and (inputs % 2 or (outputs % 2 and transposed)):
        return None

    scales = _by_group(product.input_value(1), stored, len(leading), transposed)
    zero_points = 0 if shift is None else _by_group(shift, stored, len(leading), transposed)
    if scales is None or zero_points is None:
        return None
    values = codes.data.view(np.uint8).reshape(*shape[:-1], -1)
    if transposed:
        values = values.swapaxes(-1, -2) if bits == 8 else _transpose_nibbles(values)
    return Weight(values, code_type, scales, zero_points)


def _by_group(
    factor: ov.Output, stored: tuple[int, ...], leading: int, transposed: bool
) -> np.ndarray | None:
    """Scales or zero points as [..., outputs or 1, groups or 1], if they are the same within each group."""
    values = constant_value(factor, most=math.prod(stored))
    if values is None:
        return None
    values = values.reshape((1,) * (len(stored) - values.ndim) + values.shape)
    if transposed:
        values = np.moveaxis(values, -1, leading)
    if values.shape[-1] != 1:
        return None
    return values.reshape(*values.shape[: leading + 1], -1).astype(np.float32, copy=False)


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


def _before_converts(value: ov.Output) -> ov.Node:
    """Skips conversions to a type that is at least as precise as the kernels' arithmetic."""
    node = value.get_node()
    while node.get_type_name() == "Convert" and node.get_element_type().get_type_name() in _FLOATS:
        node = node.input_value(0).get_node()
    return node
