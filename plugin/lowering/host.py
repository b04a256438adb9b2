"""Evaluating nodes on the host, with OpenVINO's reference implementations.

Those trust their inputs: a position outside a tensor corrupts memory, and a remainder by zero ends the
process. Some also differ from our kernels at the edges. So a node that has a lowering is evaluated here only
for inputs on which the two agree, and is otherwise left to the device.
"""

from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov

from pagedcl.lowering.elements import C_TYPES, NIBBLES, is_float
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.nodes import RULES, Node, Value
from pagedcl.lowering.tensors import Known
from pagedcl.transformations.evaluate import NUMPY_TYPES


def evaluate(node: Node, inputs: Sequence[Known]) -> list[Known] | None:
    """The node's outputs, or None if they cannot be computed here."""
    if node.rule is RULES.get(node.type) and not _agrees_with_device(node, inputs):
        return None
    results = list(map(_blank, node.op.outputs(), node.outputs))
    try:
        if not node.op.evaluate(ov.TensorVector(results), ov.TensorVector([each.value for each in inputs])):
            return None
    except (RuntimeError, IndexError):
        return None
    constant = all(each.constant for each in inputs)
    return [known(result, value, constant) for result, value in zip(results, node.outputs, strict=True)]


def known(tensor: ov.Tensor, value: Value, constant: bool = False) -> Known:
    shape = list(tensor.shape)
    return Known(tensor, shape if constant else value.settle([Length(size) for size in shape]), constant)


def _blank(port: ov.Output, value: Value) -> ov.Tensor:
    """Of the right size if that is fixed, since not every op resizes its outputs."""
    shape = [0] if value.dims is None else [size or 0 for size in value.dims]
    return ov.Tensor(port.get_element_type(), shape)


def _agrees_with_device(node: Node, inputs: Sequence[Known]) -> bool:
    condition = _CONDITIONS.get(node.type)
    if condition is None or any(each.dtype not in C_TYPES for each in inputs):
        return False
    if any(each.dtype in NIBBLES for each in inputs):  # their arrays are packed
        return node.type == "Convert" and node.dtype in ("f16", "f32")
    return bool(condition(node, *(each.array for each in inputs)))


def _always(node: Node, *arrays: np.ndarray) -> bool:
    return True


def _ordinary(node: Node, *arrays: np.ndarray) -> bool:
    """The reference rounds bf16 in a way of its own."""
    return node.dtype != "bf16" and all(np.isfinite(each).all() for each in arrays if each.dtype.kind == "f")


def _fits(values: np.ndarray, element: str) -> bool:
    limits = (np.finfo if is_float(element) else np.iinfo)(NUMPY_TYPES[element])
    return all(float(limits.min) <= each < float(limits.max) for each in values.ravel().tolist())


def _within(positions: np.ndarray, size: int) -> bool:
    return all(-size <= each < size for each in positions.ravel().tolist())


def _converts(node: Node, x: np.ndarray) -> bool:
    if node.dtype in ("boolean", "f32", "f64") or (x.dtype.kind in "biu" and not is_float(node.dtype)):
        return True
    return node.dtype != "bf16" and _fits(x, node.dtype)


def _divides(node: Node, x: np.ndarray, y: np.ndarray) -> bool:
    if is_float(node.dtype):  # the reference takes the remainder of a rounded quotient
        return node.type == "Divide" and _ordinary(node, x, y)
    return not np.isin(y, (0, -1)).any()


def _raises_to_power(node: Node, x: np.ndarray, y: np.ndarray) -> bool:
    if is_float(node.dtype):
        return _ordinary(node, x, y)
    # The reference goes through f64.
    bits = max((each.bit_length() for each in x.ravel().tolist()), default=0)
    return all(0 <= each * max(bits, 1) < 8 * x.itemsize - 11 for each in y.ravel().tolist())


def _accumulates(node: Node, x: np.ndarray, *axes: np.ndarray) -> bool:
    """The reference keeps its total in the type of the elements."""
    has_axes = x.ndim > 0 and all(_within(each, x.ndim) for each in axes)
    return has_axes and x.size > 0 and node.dtype != "f16" and _ordinary(node, x)


def _grows(node: Node, x: np.ndarray, *sizes: np.ndarray) -> bool:
    """Pad's last input is its fill, and no size."""
    repeats_edges = node.attributes.get("pad_mode", "constant") != "constant"
    return x.size > 0 and not repeats_edges and all((each >= 0).all() for each in sizes[:2])


def _gathers(node: Node, x: np.ndarray, at: np.ndarray, axis: np.ndarray) -> bool:
    return _within(axis, x.ndim) and not node.attributes.get("batch_dims")


def _scatters(node: Node, x: np.ndarray, at: np.ndarray, updates: np.ndarray, *axis: np.ndarray) -> bool:
    """Shape arithmetic only replaces elements of vectors."""
    is_plain = x.ndim == 1 and at.size == updates.size and node.attributes.get("reduction", "none") == "none"
    return is_plain and _within(at, x.size) and all(_within(each, 1) for each in axis)


def _are_vectors(node: Node, *arrays: np.ndarray) -> bool:
    """At higher ranks, the reference leaves coordinates unwritten, or broadcasts past the result's end."""
    return all(each.ndim <= 1 for each in arrays)


def _slices(node: Node, x: np.ndarray, *bounds: np.ndarray) -> bool:
    """The reference overlooks the begin mask of an axis that is dropped."""
    masks = node.attributes["shrink_axis_mask"], node.attributes["begin_mask"]
    return x.size > 0 and not any(map(min, *masks))


def _counts(node: Node, *bounds: np.ndarray) -> bool:
    """The reference goes through f64, and adds up the steps in the type of the result."""
    start, stop, step = values = [bound.item() for bound in bounds]
    exact = all(abs(each) < 2**24 and each == int(each) for each in values)
    return exact and step != 0 and node.dtype in ("i32", "i64", "f32") and abs(stop - start) < 2**24


_NAMES: dict[Callable[..., bool], str] = {
    _always: "ShapeOf Reshape Squeeze Unsqueeze Transpose Concat Split VariadicSplit Slice"
    " Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalXor LogicalNot"
    " BitwiseAnd BitwiseOr BitwiseXor BitwiseNot ReduceLogicalAnd ReduceLogicalOr",
    _ordinary: "Add Subtract Multiply Negative Abs Sign Maximum Minimum Relu Floor Ceiling Round Clamp"
    " Exp Log Sqrt Sin Cos Tanh Sigmoid",
    _converts: "Convert",
    _divides: "Divide Mod FloorMod",
    _raises_to_power: "Power",
    _accumulates: "ReduceSum ReduceProd ReduceMax ReduceMin CumSum",
    _grows: "Broadcast Tile Pad",
    _gathers: "Gather",
    _scatters: "ScatterUpdate ScatterElementsUpdate ScatterNDUpdate",
    _slices: "StridedSlice",
    _are_vectors: "NonZero Select",
    _counts: "Range",
}
_CONDITIONS = {name: condition for condition, names in _NAMES.items() for name in names.split()}
