"""Rewrites a proved model to take a flat list of tokens, which run as one long sequence."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.utils.node_factory import NodeFactory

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
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.fits import DEPENDS_ON_LENGTH, ShapeFit
from pagedcl.transformations.paging.flow import Assumption
from pagedcl.transformations.paging.static_model import NEW, Extent, StaticModel
from pagedcl.transformations.paging.token_fits import AnglesFit, BranchFit, PositionFit
from pagedcl.transformations.report import FURTHEST_POSITIONS, LEADING_MASK, TOKEN_POSITIONS, TokenAxes


class Flattener:
    """Each method reads the static shapes, which stay until the model is validated again."""

    def __init__(self, static: StaticModel, padded_batches: bool) -> None:
        self._static = static
        self._padded_batches = padded_batches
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
        elif isinstance(fit, BranchFit):
            new = self._before_switch(fit)
        elif isinstance(fit, PositionFit):
            new = self._for_each_token(assumption, fit)
        elif isinstance(fit, AnglesFit):
            new = self._angles(old, fit)
        else:
            return  # a Reshape is respelled instead
        assumption.node.set_argument(assumption.index, convert(new, old.get_element_type()))

    def add_switches(self, confirmed: Sequence[Assumption]) -> None:
        """Computes each node that reads a switching value both ways, and lets each token pick."""
        later: dict[ov.Output, dict[int, np.ndarray]] = {}
        for each in confirmed:
            if isinstance(each.fit, BranchFit) and each.fit.switch:
                later.setdefault(each.node.output(0), {})[each.index] = each.fit.stretches[1].value
                switch = each.fit.switch
        for early, values in reversed(later.items()):  # readers first, while their shapes are still static
            node, extents = early.get_node(), [self._static.sizes.extent(size) for size in shape_of(early)]
            along = [
                DYNAMIC if NEW in extent.factors and extent.coefficient == 1 else 1 for extent in extents
            ]
            if DYNAMIC not in along or node.get_output_size() > 1:
                raise Declined(DEPENDS_ON_LENGTH)
            readers = early.get_target_inputs()
            inputs = [
                convert(_constant_of(values[index]), value.get_element_type()) if index in values else value
                for index, value in enumerate(node.input_values())
            ]
            factory = NodeFactory(node.get_type_info().version_id)
            late = factory.create(node.get_type_name(), inputs, node.get_attributes())
            is_past = ops.greater_equal(reshape(self._input(FURTHEST_POSITIONS), along), constant(switch))
            picked = ops.select(is_past, late, early).output(0)
            for reader in readers:
                reader.replace_source_output(picked)

    def _before_switch(self, fit: BranchFit) -> ov.Output:
        usual = fit.stretches[0].value
        if fit.alone is None or np.array_equal(fit.alone, usual):
            return _constant_of(usual)
        is_alone = ops.equal(reshape(self._tokens.output(0), []), constant(1))
        return ops.select(is_alone, _constant_of(fit.alone), _constant_of(usual)).output(0)

    def _for_each_token(self, assumption: Assumption, fit: PositionFit) -> ov.Output:
        node, shape = assumption.node, self._flat_shape(assumption.value)
        if not fit.lines and self._padded_batches:
            return reshape(self._input(LEADING_MASK), shape)
        name, slope, offset = fit.lines[0] if fit.lines else (TOKEN_POSITIONS, 0.0, 1.0)
        if not slope and node.get_type_name() == "Multiply" and self._other_has_tokens(assumption):
            return constant(offset, np.float32)
        return reshape(self._line(name, slope, offset), shape)

    def _other_has_tokens(self, assumption: Assumption) -> bool:
        """Whether the other operand gives a product its whole shape, and will go on doing so."""
        other = assumption.node.input_value(1 - assumption.index)
        is_whole = shape_of(other) == shape_of(assumption.node.output(0))
        return is_whole and other != assumption.value

    def _angles(self, old: ov.Output, fit: AnglesFit) -> ov.Output:
        assert fit.slopes is not None
        rows = (~np.isnan(fit.slopes)).argmax(axis=0)
        slopes = np.take_along_axis(fit.slopes, rows[None], axis=0)
        names, axes = zip(*(fit.sources[row] for row in rows), strict=True)
        terms = []
        for name in dict.fromkeys(names):
            source, is_used = self._input(name), np.equal(names, name)
            positions = convert(reshape(source, [DYNAMIC, abs(math.prod(shape_of(source)))]), ov.Type.f32)
            if shape_of(positions)[1] > 1:
                positions = ops.gather(positions, constant(np.multiply(axes, is_used)), constant(1)).output(0)
            terms.append(ops.multiply(positions, constant(slopes * is_used, np.float32)))
        shape = self._flat_shape(old)
        first = [axis % len(shape) for axis in fit.token_axes]
        order = first + [axis for axis in range(len(shape)) if axis not in first]
        angles = reshape(functools.reduce(ops.add, terms).output(0), [shape[axis] for axis in order])
        return transpose(angles, np.argsort(order).tolist())

    def _input(self, name: str) -> ov.Output:
        if name not in self.inputs:
            self.inputs[name] = new_input(name, ov.Type.i64, [DYNAMIC])
        return self.inputs[name].output(0)

    def _size(self, extent: Extent) -> ov.Output:
        size = constant([extent.coefficient])
        for _ in range(extent.factors.count(NEW)):
            size = ops.multiply(size, self._tokens).output(0)
        return size

    def _line(self, name: str, slope: float, offset: float) -> ov.Output:
        dtype = np.int64 if slope.is_integer() and offset.is_integer() else np.float32
        value = convert(self._input(name), ov.Type(dtype))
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
    """[tokens, width], given the axes of batch and length, and then those that make up the width."""
    shape = shape_of(value)
    return reshape(transpose(value, order), [DYNAMIC, math.prod(shape[axis] for axis in order[2:])])


def _constant_of(values: np.ndarray) -> ov.Output:
    return ov.op.Constant(np.array(values)).output(0)


def _tokens_first(rank: int, axes: TokenAxes) -> list[int]:
    first = [axes.batch, axes.sequence]
    return first + [axis for axis in range(rank) if axis not in first]
