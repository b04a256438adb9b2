"""Describes the weights of experts, which exporters stack, join and cut in many ways."""

from collections.abc import Sequence

import openvino as ov

from pagedcl.transformations.graph import RESHAPES, integers, kind_of, part_of_axis, shape_of
from pagedcl.transformations.weights import describe_weight
from pagedcl.weight import Weight

_Known = dict[tuple[ov.Output, bool], list[Weight]]  # many values may be cut from one


class NotWeights(Exception):
    """A value is not made of stored matrices in a way that views of them can follow."""


def describe_experts(values: Sequence[ov.Output], transposed: bool) -> list[Weight]:
    """Each value holds an expert or a stack of them. Gives views: one stack, or a matrix for each expert."""
    known: _Known = {}
    parts = [part for value in values for part in _describe(value, transposed, known)]
    return parts if len(parts) == 1 else each_expert(parts)


def each_expert(parts: Sequence[Weight]) -> list[Weight]:
    """The matrices in these stacks or matrices."""
    stacks = ([part] if len(part.shape) == 2 else map(part.expert, range(part.shape[0])) for part in parts)
    return [matrix for stack in stacks for matrix in stack]


def _describe(value: ov.Output, transposed: bool, known: _Known) -> list[Weight]:
    if (value, transposed) not in known:
        weight = describe_weight(value, transposed, stacked=len(shape_of(value)) == 3)
        known[value, transposed] = [weight] if weight else _rearranged(value, transposed, known)
    return known[value, transposed]


def _rearranged(value: ov.Output, transposed: bool, known: _Known) -> list[Weight]:
    node, kind, shape = value.get_node(), kind_of(value), shape_of(value)
    source, *arguments = node.input_values() or [value]
    rank, before = len(shape), shape_of(source)
    if kind == "Convert" and value.get_element_type() == ov.Type.f32:
        return _describe(source, transposed, known)
    if (
        kind in RESHAPES
        and (before in (shape, (1, *shape)) or shape == (1, *before))
        and len(before) in (2, 3)
    ):
        return _describe(source, transposed, known)
    if kind == "Transpose" and integers(arguments[0]) == [*range(rank - 2), rank - 1, rank - 2]:
        return _describe(source, not transposed, known)
    if kind == "Concat" and rank == 3 and node.get_attributes()["axis"] % 3 == 0:
        return [part for each in node.input_values() for part in _describe(each, transposed, known)]
    if kind == "Gather" and (len(before), rank) == (3, 2) and integers(arguments[1]) == [0]:
        stack, *others = _describe(source, transposed, known)
        index = integers(arguments[0])
        if index and not others and len(stack.shape) == 3 and 0 <= index[0] < before[0]:
            return [stack.expert(index[0])]
    if rows := part_of_axis(value, -1 if transposed else -2):
        return [part.select(rows) for part in _describe(source, transposed, known)]
    raise NotWeights
