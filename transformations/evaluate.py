"""Evaluates single nodes on numpy arrays: constants, shape arithmetic and masks.

The ops that masks are made of are spelled out in numpy, which broadcasts for free and refuses shapes
that do not fit. The rest go to OpenVINO's reference code or, failing that, to its CPU plugin.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import openvino as ov
from openvino.utils.node_factory import NodeFactory

# Larger tensors are weights, which are never folded.
_MOST_FOLDED = 1 << 20
# In a model of static shapes, a deeper search would only walk its activations.
_DEEPEST_FOLDED = 32
_READ_DIRECTLY = (ov.Type.i64, ov.Type.i32, ov.Type.f32, ov.Type.f16)
NUMPY_TYPES: dict[str, np.dtype] = {
    "boolean": np.dtype(np.bool_),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_UNPACKED = {"u4": "u8", "i4": "i8"}
_factory = functools.cache(NodeFactory)
_core = functools.cache(ov.Core)


class CannotEvaluate(Exception):
    """Neither numpy nor OpenVINO implements this op or element type."""


def stored_data(constant: ov.Node | ov.Tensor) -> np.ndarray:
    """A view of a Constant's or a tensor's memory. Types under 8 bits stay packed."""
    if constant.get_element_type() == ov.Type.bf16:
        return constant.data.view(ml_dtypes.bfloat16)  # OpenVINO labels these bits float16
    return constant.data


def numpy_type(element_type: ov.Type) -> np.dtype:
    name = element_type.get_type_name()
    if (dtype := NUMPY_TYPES.get(_UNPACKED.get(name, name))) is None:
        raise CannotEvaluate(name)
    return dtype


def constant_value(value: ov.Output, most: int = _MOST_FOLDED) -> np.ndarray | None:
    """The value of a small subgraph of constants and static shapes, or None if it is not one."""
    return _fold(value, most, _DEEPEST_FOLDED, {})


def _fold(value: ov.Output, most: int, depth: int, known: dict[ov.Output, np.ndarray]) -> np.ndarray | None:
    node = value.get_node()
    kind = node.get_type_name()
    if kind == "Constant" and node.get_element_type() in _READ_DIRECTLY:
        values = node.data
        return values if values.size <= most else None
    if not depth or kind in ("Parameter", "ReadValue", "RandomUniform") or isinstance(node, ov.Op):
        return None
    if value.get_partial_shape().is_dynamic or _elements(value) > most:
        return None
    if kind == "ShapeOf":
        shape = node.get_input_partial_shape(0)
        return None if shape.is_dynamic else np.array(shape.to_shape(), numpy_type(value.get_element_type()))
    sources = node.input_values()
    for source in sources:
        if source not in known:  # or each value with two readers would double the work
            if (folded := _fold(source, most, depth - 1, known)) is None:
                return None
            known[source] = folded
    try:
        return evaluator(node)(*(known[source] for source in sources))[value.get_index()]
    except (CannotEvaluate, ValueError, IndexError):
        return None


def evaluator(node: ov.Node) -> Callable[..., list[np.ndarray]]:
    """A function from a node's inputs to its outputs. It raises ValueError or IndexError on bad shapes."""
    kind = node.get_type_name()
    dtype = numpy_type(node.get_output_element_type(0))
    if kind == "Constant":
        values = _unpacked(node)
        return lambda: [values]
    attributes = node.get_attributes()
    is_unusual = attributes.get("batch_dims") or attributes.get("mode") in ("explicit", "pdpd")
    if is_unusual or (kind not in _PLAIN and kind not in _WITH_ATTRIBUTES):
        return lambda *arguments: _reference(node, arguments)

    def evaluate(*arguments: np.ndarray) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            if kind in _PLAIN:
                return [np.asarray(_PLAIN[kind](*arguments), dtype)]
            return [np.asarray(_WITH_ATTRIBUTES[kind](attributes, *arguments), dtype)]

    return evaluate


def _elements(value: ov.Output) -> int:
    shape = value.get_shape()
    return math.prod(shape[axis] for axis in range(len(shape)))  # iterating over a Shape is slow


def _unpacked(constant: ov.Node) -> np.ndarray:
    name = constant.get_element_type().get_type_name()
    if name not in _UNPACKED:
        return stored_data(constant)
    shape, packed = tuple(constant.get_output_shape(0)), constant.data.view(np.uint8).ravel()
    codes = np.stack([packed & 0x0F, packed >> 4], axis=-1).ravel()[: math.prod(shape)].reshape(shape)
    return codes if name == "u4" else (codes.astype(np.int8) ^ 8) - 8


def _reference(node: ov.Node, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    kind, opset = node.get_type_name(), node.get_type_info().version_id
    types = {port.get_element_type().get_type_name() for port in (*node.input_values(), *node.outputs())}
    if not opset.startswith("opset") or types & {"bf16", "u4", "i4"}:
        raise CannotEvaluate(kind)
    tensors = [ov.Tensor(np.array(value)) for value in arguments]
    constants = [ov.op.Constant(tensor, shared_memory=True).output(0) for tensor in tensors]
    try:
        # Some ops trust the shapes that they were validated with, so make one for these very inputs.
        alone = _factory(opset).create(kind, constants, node.get_attributes())
        results = ov.TensorVector([_empty_like(port) for port in alone.outputs()])
        if alone.evaluate(results, ov.TensorVector(tensors)):
            return [result.data.copy() for result in results]
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    try:
        compiled = _core().compile_model(
            ov.Model(alone.outputs(), []), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        return list(compiled().values())
    except RuntimeError:
        raise CannotEvaluate(kind) from None


def _empty_like(port: ov.Output) -> ov.Tensor:
    return ov.Tensor(port.get_element_type(), port.get_shape() if port.get_partial_shape().is_static else [0])


def _reshape(attributes: dict[str, Any], values: np.ndarray, target: np.ndarray) -> np.ndarray:
    keep = attributes["special_zero"]
    sizes = target.ravel().tolist()
    return values.reshape(
        [values.shape[axis] if keep and not size else size for axis, size in enumerate(sizes)]
    )


def _squeeze(values: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    if axes is None or not axes.size:
        return values.squeeze()
    return values.squeeze(tuple(axis for axis in axes.ravel().tolist() if values.shape[axis] == 1))


def _broadcast(
    attributes: dict[str, Any], values: np.ndarray, target: np.ndarray, *_: np.ndarray
) -> np.ndarray:
    shape = tuple(target.tolist())
    both_ways = attributes["mode"] == "bidirectional"
    return np.broadcast_to(values, np.broadcast_shapes(values.shape, shape) if both_ways else shape)


def _slice(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, step: np.ndarray, axes: np.ndarray | None = None
) -> np.ndarray:
    index = [slice(None)] * values.ndim
    for place, axis in enumerate(range(len(start)) if axes is None else axes):
        index[axis] = slice(start[place], stop[place], step[place])
    return values[tuple(index)]


def _gather_elements(attributes: dict[str, Any], values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, indices, attributes["axis"])


def _concat(attributes: dict[str, Any], *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, attributes["axis"])


def _cumsum(attributes: dict[str, Any], values: np.ndarray, axis: np.ndarray | None = None) -> np.ndarray:
    along = 0 if axis is None else axis.item()
    backwards = along if attributes["reverse"] else ()
    sums = np.flip(np.flip(values, backwards).cumsum(along), backwards)
    return sums - values if attributes["exclusive"] else sums


def _divide(attributes: dict[str, Any], top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top // bottom if top.dtype.kind in "iu" and attributes["m_pythondiv"] else top / bottom


_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": operator.add,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Convert": lambda values: values,
    "ConvertLike": lambda values, like: values,
    "Equal": operator.eq,
    "Gather": lambda values, indices, axis: values.take(indices, axis.item()),
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Identity": lambda values: values,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "LogicalAnd": operator.and_,
    "LogicalNot": operator.invert,
    "LogicalOr": operator.or_,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Multiply": operator.mul,
    "Negative": operator.neg,
    "NotEqual": operator.ne,
    "Range": lambda start, stop, step: np.arange(start.item(), stop.item(), step.item()),
    "Select": np.where,
    "ShapeOf": np.shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Subtract": operator.sub,
    "Transpose": lambda values, order: values.transpose(order.tolist() or None),
    "Unsqueeze": lambda values, axes: np.expand_dims(values, axes.ravel().tolist()),
}
_WITH_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "Broadcast": _broadcast,
    "Concat": _concat,
    "CumSum": _cumsum,
    "Divide": _divide,
    "GatherElements": _gather_elements,
    "Reshape": _reshape,
}
