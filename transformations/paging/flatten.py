"""Rewrites a proved model to take a flat list of tokens, which run as one long sequence."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    constant,
    convert,
    integers,
    new_input,
    port_name,
    replace,
    reshape,
    shape_of,
    transpose,
)
from pagedcl.transformations.paging.fits import ConstantFit, PositionFit, ShapeFit
from pagedcl.transformations.paging.flow import Assumption
from pagedcl.transformations.paging.static_model import NEW, Extent, StaticModel
from pagedcl.transformations.report import TokenAxes


class Flattener:
    """Each method reads the static shapes, which stay until the model is validated again."""

    def __init__(self, static: StaticModel) -> None:
        self._static = static
        self.inputs: dict[str, ov.Node] = {}
        self._flat = [self._flat_input(*each) for each in zip(static.token_inputs, static.axes, strict=True)]
        self._tokens = ops.gather(ops.shape_of(next(iter(self.inputs.values()))), constant([0]), constant(0))

    def connect_inputs(self) -> None:
        for parameter, flat in zip(self._static.token_inputs, self._flat, strict=True):
            parameter.output(0).set_names(set())
            replace(parameter.output(0), flat)

    def flatten_output(self, result: ov.Node, axes: TokenAxes) -> None:
        value, names = result.input_value(0), result.output(0).get_names()
        shape = shape_of(value)
        order = _tokens_first(len(shape), axes)
        flat = reshape(transpose(value, order), [DYNAMIC, *(shape[axis] for axis in order[2:])])
        value.set_names(value.get_names() - names)
        result.set_argument(0, flat)
        result.output(0).set_names(names)

    def respell(self, node: ov.Node) -> None:
        """Keeps the number of tokens the only unknown dimension, and keeps its axis when that number is 1."""
        if node.get_type_name() == "Reshape":
            node.set_argument(1, constant(self._flat_shape(node.output(0))))
        elif node.get_type_name() == "Squeeze":
            source, *given = node.input_values()
            shape = shape_of(source)
            axes = [axis for axis in (given and integers(given[0])) or range(len(shape)) if shape[axis] == 1]
            if axes:
                node.set_arguments([source, constant(axes)])
            else:
                replace(node.output(0), source)

    def substitute(self, assumption: Assumption) -> None:
        """Puts the simple form that the probe found in place of a per-step value."""
        old, fit = assumption.value, assumption.fit
        if isinstance(fit, ShapeFit) and assumption.node.get_type_name() != "Reshape":
            new = ops.concat([self._size(extent) for extent in fit.extents or ()], 0).output(0)
        elif isinstance(fit, ConstantFit):
            new = ov.op.Constant(np.array(fit.value)).output(0)
        elif isinstance(fit, PositionFit) and fit.lines:
            new = reshape(self._line(*fit.lines[0]), self._flat_shape(old))
        else:
            return  # a Reshape is respelled instead
        assumption.node.set_argument(assumption.index, convert(new, old.get_element_type()))

    def _size(self, extent: Extent) -> ov.Output:
        size = constant([extent.coefficient])
        for _ in range(extent.factors.count(NEW)):
            size = ops.multiply(size, self._tokens).output(0)
        return size

    def _line(self, name: str, slope: float, offset: float) -> ov.Output:
        if name not in self.inputs:
            self.inputs[name] = new_input(name, ov.Type.i64, [DYNAMIC])
        dtype = np.int64 if slope.is_integer() and offset.is_integer() else np.float32
        value = convert(self.inputs[name].output(0), ov.Type(dtype))
        if slope != 1:
            value = ops.multiply(value, constant(slope, dtype)).output(0)
        return ops.add(value, constant(offset, dtype)).output(0) if offset else value

    def _flat_shape(self, value: ov.Output) -> list[int]:
        extents = map(self._static.sizes.extent, shape_of(value))
        return [DYNAMIC if NEW in extent.factors else extent.coefficient for extent in extents]

    def _flat_input(self, parameter: ov.Node, axes: TokenAxes) -> ov.Output:
        name, shape = port_name(parameter), shape_of(parameter.output(0))
        order = _tokens_first(len(shape), axes)
        flat_shape = [DYNAMIC, *(shape[axis] for axis in order[2:])]
        self.inputs[name] = new_input(name, parameter.get_element_type(), flat_shape)
        self.inputs[name].output(0).add_names(parameter.output(0).get_names())
        return transpose(reshape(self.inputs[name].output(0), [1, *flat_shape]), np.argsort(order).tolist())


def to_rows(value: ov.Output, order: Sequence[int]) -> ov.Output:
    """[tokens, heads * size], given the axes of batch, length, heads and size."""
    shape = shape_of(value)
    return reshape(transpose(value, order), [DYNAMIC, shape[order[2]] * shape[order[3]]])


def _tokens_first(rank: int, axes: TokenAxes) -> list[int]:
    first = [axes.batch, axes.sequence]
    return first + [axis for axis in range(rank) if axis not in first]
