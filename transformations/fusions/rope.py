"""x * cos + rotated(x) * sin becomes RoPE."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    NodePass,
    constant,
    either_order,
    kind_of,
    part_of_axis,
    replace,
    reshape,
    scalar,
    shape_of,
    sole_consumer,
    transpose,
)
from pagedcl.transformations.ops import RoPE

_HEADS_LAST = (0, 2, 1, 3)


@dataclass
class Pick:
    """Elements of the last axis of `source`, in some order: 1 + their index, negative if they are negated."""

    source: ov.Output
    codes: np.ndarray

    def equals(self, source: ov.Output, codes: np.ndarray) -> bool:
        return self.source == source and np.array_equal(self.codes, codes)


@dataclass
class Rotation:
    x: ov.Output
    cos: ov.Output
    sin: ov.Output
    interleaved: bool = False
    half_tables: bool = False  # cos and sin hold each angle once


class FuseRoPE(NodePass):
    ROOTS = ("opset13.Add", "opset13.Concat")

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[tuple[ov.Output, int], ov.Output] = {}
        self._doubled: dict[ov.Output, ov.Output] = {}  # tables that held each angle once

    def rewrite(self, node: ov.Node) -> bool:
        result = node.output(0)
        shape = shape_of(result)
        if len(shape) != 4 or shape[3] < 2 or shape[3] % 2 or not result.get_element_type().is_real():
            return False
        rotation = _match_sum(node) if node.get_type_name() == "Add" else _match_halves(node)
        head_axis = _head_axis(rotation, shape) if rotation else None
        if not rotation or not head_axis:
            return False
        x, result = _with_unrotated_rest(rotation.x, result)
        heads, size = shape[head_axis], shape_of(x)[3]
        order = _HEADS_LAST if head_axis == 1 else (0, 1, 2, 3)
        tables = [
            self._table(table, head_axis, rotation.half_tables) for table in (rotation.cos, rotation.sin)
        ]
        rows = reshape(transpose(x, order), [0, 0, heads * size])
        rope = RoPE([rows, *tables], head_size=size, interleaved=rotation.interleaved)
        rope.set_friendly_name(node.get_friendly_name())
        replace(result, transpose(reshape(rope.output(0), [0, 0, heads, size]), order))
        return True

    def _table(self, table: ov.Output, head_axis: int, is_half: bool) -> ov.Output:
        """The table without its axis of heads, made once for all layers."""
        key = table, head_axis
        if key not in self._tables:
            if missing := 4 - len(shape_of(table)):
                table = ops.unsqueeze(table, constant(range(missing))).output(0)
            self._tables[key] = ops.squeeze(table, constant([head_axis])).output(0)
        table = self._tables[key]
        if is_half and table not in self._doubled:
            self._doubled[table] = ops.concat([table, table], -1).output(0)
        return self._doubled[table] if is_half else table


def _products(node: ov.Node) -> list[tuple[ov.Output, ...]]:
    """Each way to read a node's operands as a * b and c * d."""
    first, second = (value.get_node() for value in node.input_values())
    if first.get_type_name() != "Multiply" or second.get_type_name() != "Multiply":
        return []
    return [(*one, *other) for one in either_order(first) for other in either_order(second)]


def _match_sum(add: ov.Node) -> Rotation | None:
    for a, b, c, d in _products(add):
        for x, cos, rotated, sin in ((a, b, c, d), (c, d, a, b)):
            if kind_of(rotated) not in ("Concat", "Reshape") or shape_of(x) != shape_of(add.output(0)):
                continue
            plain, partners = _pick(x), _pick(rotated)
            first, second = np.split(plain.codes, 2)
            if partners.equals(plain.source, np.concatenate([-second, first])):
                return Rotation(x, cos, sin)
            if partners.equals(plain.source, np.stack([-plain.codes[1::2], plain.codes[::2]], -1).ravel()):
                return Rotation(x, cos, sin, interleaved=True)
    return None


def _match_halves(concat: ov.Node) -> Rotation | None:
    """[first * cos - second * sin, second * cos + first * sin]"""
    halves = concat.input_values()
    if [kind_of(half) for half in halves] != ["Subtract", "Add"] or concat.get_attributes()["axis"] % 4 != 3:
        return None
    sums = [{(a, b), (c, d)} for a, b, c, d in _products(halves[1].get_node())]
    for first, cos, second, sin in _products(halves[0].get_node()):
        is_rotation = {(second, cos), (first, sin)} in sums and shape_of(first) == shape_of(second)
        x = _joined(first, second) if is_rotation else None
        if x and shape_of(x) == shape_of(concat.output(0)):
            return Rotation(x, cos, sin, half_tables=True)
    return None


def _head_axis(rotation: Rotation, shape: tuple[int, ...]) -> int | None:
    """The axis of x along which both tables broadcast."""
    tables = [(1, 1, 1, *shape_of(table))[-4:] for table in (rotation.cos, rotation.sin)]
    if tables[0] != tables[1] or tables[0][3] * (1 + rotation.half_tables) != shape[3]:
        return None
    return next((axis for axis in (1, 2) if tables[0][axis] == 1 and shape[axis] != DYNAMIC), None)


def _with_unrotated_rest(x: ov.Output, result: ov.Output) -> tuple[ov.Output, ov.Output]:
    """Where only the start of each head is rotated: the whole heads, before and after."""
    concat = sole_consumer(result, "Concat")
    if not concat or concat.input_values()[:-1] != [result] or concat.get_attributes()["axis"] % 4 != 3:
        return x, result
    whole = _joined(x, concat.input_value(1))
    return (whole, concat.output(0)) if whole else (x, result)


def _joined(first: ov.Output, second: ov.Output) -> ov.Output | None:
    """The value that was cut into these two along its last axis."""
    if kind_of(first) not in ("Slice", "Split", "VariadicSplit"):
        return None
    whole = first.get_node().input_value(0)
    one, other = _pick(first), _pick(second)
    is_cut = one.source == other.source and _pick(whole).equals(one.source, np.append(one.codes, other.codes))
    return whole if is_cut else None


def _pick(value: ov.Output) -> Pick:
    """Traces a value back through everything that only rearranges or negates its last axis."""
    kind, node, shape = kind_of(value), value.get_node(), shape_of(value)
    sources = node.input_values()
    if kind == "Negative" or kind == "Multiply":
        negated = [a for a, b in either_order(node) if scalar(b) == -1] if kind == "Multiply" else sources
        if negated and shape_of(negated[0]) == shape:
            pick = _pick(negated[0])
            return Pick(pick.source, -pick.codes)
    elif part := part_of_axis(value, -1):
        pick = _pick(sources[0])
        return Pick(pick.source, pick.codes[part])
    elif kind == "Concat" and node.get_attributes()["axis"] % len(shape) == len(shape) - 1:
        picks = [_pick(source) for source in sources]
        if all(pick.source == picks[0].source for pick in picks):
            return Pick(picks[0].source, np.concatenate([pick.codes for pick in picks]))
    elif kind == "Reshape" and (stacked := _stacked(sources[0], shape)):
        picks = [_pick(source) for source in stacked]
        if picks[0].source == picks[1].source:
            return Pick(picks[0].source, np.stack([pick.codes for pick in picks], -1).ravel())
    return Pick(value, 1 + np.arange(shape[-1]))


def _stacked(value: ov.Output, flat_shape: tuple[int, ...]) -> list[ov.Output]:
    """The two values that were stacked on a new last axis, if flattening it interleaves them."""
    if kind_of(value) != "Concat" or shape_of(value) != (*flat_shape[:-1], flat_shape[-1] // 2, 2):
        return []
    columns = value.get_node().input_values()
    if len(columns) != 2 or any(kind_of(column) not in ("Unsqueeze", "Reshape") for column in columns):
        return []
    sources = [column.get_node().input_value(0) for column in columns]
    return sources if all(shape_of(source) == shape_of(value)[:-1] for source in sources) else []
