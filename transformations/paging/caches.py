"""Finds the cache behind each SDPA: past -> Gather(beam) -> Concat(new) -> head repetition -> SDPA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    before,
    consumers,
    either_order,
    elements_read,
    integers,
    kind_of,
    port_name,
    shape_of,
    upstream,
)
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.report import Cache

MASK, SCALE, SINKS = 3, 4, 5  # SDPA's optional inputs
_MOVES = (*RESHAPES, "Transpose", "Broadcast", "Tile", "Gather", "Convert")


@dataclass
class CachedTensor:
    """The keys or the values of one layer."""

    name: str
    past: ov.Node  # a ReadValue, or the Parameter of a model without state
    reorder: ov.Node | None  # the Gather that picks beams
    concat: ov.Node
    moves: list[ov.Node]  # from the Concat to the SDPA
    writers: list[ov.Node]  # the Assign, or the Result that is the next step's past

    @property
    def is_variable(self) -> bool:
        return self.past.get_type_name() == "ReadValue"

    @property
    def new(self) -> ov.Output:
        return self.concat.input_value(1)

    @property
    def length_axis(self) -> int:
        return self.concat.get_attributes()["axis"] % 4

    @property
    def batch_axis(self) -> int:
        axis = integers(self.reorder.input_value(2)) if self.reorder else None
        return axis[0] % 4 if axis else int(self.length_axis == 0)


@dataclass
class Layer:
    node: ov.Node
    key: CachedTensor
    value: CachedTensor
    writer: int | None = None  # the earlier layer whose cache it reads

    @property
    def query(self) -> ov.Output:
        return self.node.input_value(0)


def find_layer(sdpa: ov.Node, earlier: Sequence[Layer] = ()) -> Layer:
    if any(len(shape_of(value)) != 4 for value in sdpa.input_values()[:3]):
        raise Declined("its query, key and value are not all [batch, heads, length, size]")
    layer = Layer(
        sdpa, _trace_cache(sdpa.input_value(1), "keys"), _trace_cache(sdpa.input_value(2), "values")
    )
    for number, other in enumerate(earlier):
        if {layer.key.name, layer.value.name} & {other.key.name, other.value.name}:
            if layer.key.concat is not other.key.concat or layer.value.concat is not other.value.concat:
                raise Declined(f"it shares only a part of layer {number}'s cache")
            if not any(node is other.node for node in upstream([layer.query], elements_read)):
                raise Declined(f"it shares layer {number}'s cache, and could run before that is written")
            return replace(layer, writer=number)
    return layer


def _trace_cache(value: ov.Output, what: str) -> CachedTensor:
    moves = []
    while source := _moved_from(value.get_node()):
        moves.append(value.get_node())
        value = source
    concat = value.get_node()
    if concat.get_type_name() != "Concat" or concat.get_input_size() != 2 or len(shape_of(value)) != 4:
        raise Declined(f"its {what} are not a cache joined to the new tokens")

    past, reorder = _before_converts(concat.input_value(0)), None
    if past.get_type_name() == "Gather" and len(shape_of(past.input_value(1))) == 1:
        past, reorder = _before_converts(past.input_value(0)), past
    if past.get_type_name() == "ReadValue":
        name = past.get_variable_id()
        writers = [node for node in _readers(value, "Assign") if node.get_variable_id() == name]
    elif past.get_type_name() == "Parameter":
        name, writers = port_name(past), _readers(value, "Result")
    else:
        raise Declined(f"its past {what} come from {past.get_type_name()}, not from a state or an input")
    if not writers:
        raise Declined(f"its {what} are not all kept for the next step")

    cached = CachedTensor(name, past, reorder, concat, moves[::-1], writers)
    if past.get_input_size() and shape_of(past.input_value(0))[cached.length_axis :][:1] != (0,):
        raise Declined(f"its state {name!r} may not start empty")
    return cached


def describe_cache(cached: CachedTensor, heads: int) -> Cache:
    """Checks that each query head sees its group's cached head, whole and in order. Shapes are static."""
    shape = shape_of(cached.concat.output(0))
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    seen = places
    for node in cached.moves:
        seen = _move(node, seen)
    batch, length = cached.batch_axis, cached.length_axis
    for head, size in permutations([axis for axis in range(4) if axis not in (batch, length)], 2):
        expected = places.transpose(batch, head, length, size)
        repeated = expected.repeat(seen.shape[1] // shape[head], axis=1)
        if heads % shape[head] == 0 and np.array_equal(seen, repeated):
            return Cache(cached.name, (batch, head, length, size), cached.is_variable)
    raise Declined(f"its heads do not read {cached.name!r} in consecutive groups")


def _move(node: ov.Node, places: np.ndarray) -> np.ndarray:
    """Does to an array what a node does to the cache."""
    kind, shape = node.get_type_name(), shape_of(node.output(0))
    if DYNAMIC in shape:
        raise Declined(f"its cache passes through a {kind} of unknown shape")
    if kind in RESHAPES:
        return places.reshape(shape)
    if kind in ("Convert", "Multiply", "Broadcast"):
        return np.broadcast_to(places, shape)
    if kind == "Tile":
        return np.tile(places, np.array(shape) // ((1,) * (len(shape) - places.ndim) + places.shape))
    arguments = [integers(value) for value in node.input_values()[1:]]
    if kind == "Transpose" and arguments[0]:
        return places.transpose(arguments[0])
    if kind == "Gather" and arguments[0] and arguments[1]:
        return places.take(arguments[0], arguments[1][0], mode="wrap")
    raise Declined(f"its cache passes through a {kind} that changes from step to step")


def _moved_from(node: ov.Node) -> ov.Output | None:
    """The source of a node that only moves, repeats or converts its elements."""
    kind = node.get_type_name()
    if kind == "Multiply":
        return next((source for source, factor in either_order(node) if is_filled_with(factor, 1)), None)
    if kind == "Broadcast" and node.get_attributes()["mode"] == "explicit":
        return None
    return node.input_value(0) if kind in _MOVES and node.get_element_type().is_real() else None


def is_filled_with(value: ov.Output, number: float) -> bool:
    values = constant_value(before(value, "Broadcast", "Convert"))
    return values is not None and bool((values == number).all())


def _before_converts(value: ov.Output) -> ov.Node:
    while kind_of(value) == "Convert" and value.get_node().get_input_element_type(0).is_real():
        value = value.get_node().input_value(0)
    return value.get_node()


def _readers(value: ov.Output, kind: str) -> list[ov.Node]:
    found = []
    for node in consumers(value):
        if node.get_type_name() == kind:
            found.append(node)
        elif node.get_type_name() == "Convert":
            found += _readers(node.output(0), kind)
    return found
