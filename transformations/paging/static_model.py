"""Fixes a model's batch and lengths at primes, so that each dimension shows what it counts."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import openvino as ov

from pagedcl.transformations.graph import (
    DYNAMIC,
    SDPA,
    Shape,
    before,
    consumers,
    elements_read,
    kind_of,
    port_name,
    replace,
    shape_of,
    upstream,
)
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.caches import MASK, CachedTensor, Layer
from pagedcl.transformations.recurrent.states import find_states
from pagedcl.transformations.report import TokenAxes

BATCH, NEW, PAST, TOTAL = "batch", "new", "past", "total"
POSITION_INPUT = "position_ids"
# Inputs with other names are told apart by what they feed, which takes longer.
_PADDING_INPUT = "attention_mask"
_KINDS_INPUT = "token_type_ids"  # 0 for text. What the other kinds do is found in image_probe.py
_TOKEN_INPUTS = ("input_ids", POSITION_INPUT)


@dataclass(frozen=True)
class Extent:
    """A dimension: a coefficient times some of BATCH, NEW, PAST and TOTAL."""

    coefficient: int
    factors: tuple[str, ...] = ()

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.coefficient * math.prod(sizes[factor] for factor in self.factors)


class Sizes(dict[str, int]):
    """A batch size and lengths, each with a prime factor that divides no dimension of the model."""

    def extent(self, size: int) -> Extent:
        return _extent(size, *self.items())

    def shape_at(self, shape: Shape, other: Mapping[str, int]) -> list[int]:
        """What a shape at these sizes becomes at others."""
        return [self.extent(size).at(other) for size in shape]


@functools.lru_cache(maxsize=1024)
def _extent(size: int, *sizes: tuple[str, int]) -> Extent:
    factors = []
    for factor, value in sizes:
        while value > 1 and size > 0 and size % value == 0:
            factors.append(factor)
            size //= value
    return Extent(size, tuple(factors))


class StaticModel:
    """A model without its state and with static shapes, and the role of each of its inputs.

    It changes the model that it is given.
    """

    def __init__(self, model: ov.Model, layers: Sequence[Layer]) -> None:
        self.model = model
        self.layers = layers
        self.caches = [
            cached for layer in layers if layer.writer is None for cached in (layer.key, layer.value)
        ]
        self.states = find_states(model, {cached.name for cached in self.caches})
        self.beam = self._find_beam()
        are_variables = [cached.is_variable for cached in self.caches]
        if (self.states or any(are_variables)) and not all(are_variables):
            raise Declined("some caches are states and others are inputs")
        presents = {writer.get_instance_id() for cached in self.caches for writer in cached.writers}
        self.results = {
            index: result
            for index, result in enumerate(model.get_results())
            if result.get_instance_id() not in presents
        }
        self.padding, self.token_inputs, self.zero_inputs = self._sort_inputs()
        self._declared = [_token_shape(parameter.output(0)) for parameter in self.token_inputs]
        self.axes = list(map(_token_axes, self.token_inputs, self._declared))
        self.sizes = self._choose_sizes()
        self._remove_state()
        updates = [ov.op.Result(state.updated) for state in self.states]  # they need static shapes too
        model.add_results(updates)
        self._fix_shapes()
        for update in updates:
            model.remove_result(update)

    @property
    def position_axes(self) -> int:
        """How many numbers of position_ids each token has: 0 without that input."""
        for parameter in self.token_inputs:
            if port_name(parameter) == POSITION_INPUT:
                return math.prod(shape_of(parameter.output(0))) // (self.sizes[BATCH] * self.sizes[NEW])
        return 0

    def _find_beam(self) -> ov.Node | None:
        reorders = [cached.reorder for cached in self.caches] + [state.reorder for state in self.states]
        beams = {reorder and reorder.input_value(1) for reorder in reorders}
        if beam := beams.pop():
            beam = before(beam, "Convert")
        if beams or (beam and kind_of(beam) != "Parameter"):
            raise Declined("the caches are not all reordered by one input")
        return beam and beam.get_node()

    def _sort_inputs(self) -> tuple[ov.Node | None, list[ov.Node], list[ov.Node]]:
        """The padding mask, the inputs that hold tokens, and the kinds of tokens that change the mask."""
        known = {node.get_instance_id() for node in (self.beam, *(c.past for c in self.caches)) if node}
        others = [node for node in self.model.get_parameters() if node.get_instance_id() not in known]
        padding, token_inputs, zero_inputs = None, [], []
        for parameter in sorted(others, key=lambda node: port_name(node) != _PADDING_INPUT):
            name, value = port_name(parameter), parameter.output(0)
            if not value.get_target_inputs():
                continue
            only_masks = name == _PADDING_INPUT or (
                name not in _TOKEN_INPUTS and parameter not in self._beyond_masks
            )
            if not padding and len(shape_of(value)) == 2 and only_masks:
                padding = parameter
            elif only_masks and name == _KINDS_INPUT and len(shape_of(value)) == 2:
                zero_inputs.append(parameter)
            elif only_masks and consumers(value):
                raise Declined(f"its mask comes from the input {name!r}, which could hold anything")
            else:
                token_inputs.append(parameter)
        if not token_inputs:
            raise Declined("no input holds tokens")
        return padding, token_inputs, zero_inputs

    @functools.cached_property
    def _beyond_masks(self) -> list[ov.Node]:
        """The inputs whose elements reach an output other than through a mask."""

        def sources(node: ov.Node) -> list[ov.Output]:
            return elements_read(node)[: MASK if node.get_type_name() == SDPA else None]

        nodes = upstream((result.input_value(0) for result in self.results.values()), sources)
        return [node for node in nodes if node.get_type_name() == "Parameter"]

    def _choose_sizes(self) -> Sizes:
        shapes = {shape_of(value) for node in self.model.get_ops() for value in node.outputs()}
        taken = {size for shape in shapes for size in shape if size > 1}

        def is_free(size: int) -> bool:
            is_prime = size > 3 and all(size % divisor for divisor in range(2, math.isqrt(size) + 1))
            return is_prime and all(other % size for other in taken)

        primes: Iterator[int] = filter(is_free, count())
        new, batch = next(primes), next(primes)
        past = next(size for size in primes if (half := (size + new) // 2) > batch and is_free(half))
        if any(shape[axes.batch] == 1 for shape, axes in zip(self._declared, self.axes, strict=True)):
            batch = 1
        return Sizes({BATCH: batch, NEW: new, PAST: past, TOTAL: past + new})

    def _remove_state(self) -> None:
        """Makes each past an input of a static shape."""
        for cached in self.caches:
            self._stand_in(cached.past, self._past_shape(cached))
        for state in self.states:
            is_unchanged = state.updated == state.past.output(0)
            state.past = self._stand_in(state.past, state.shape_for(self.sizes[BATCH]))
            state.updated = state.past.output(0) if is_unchanged else state.updated
        for sink in self.model.get_sinks():
            self.model.remove_sink(sink)
        for variable in self.model.get_variables():
            self.model.remove_variable(variable)
        for index, result in enumerate(self.model.get_results()):
            if index not in self.results:
                self.model.remove_result(result)

    def _stand_in(self, past: ov.Node, shape: list[int]) -> ov.Node:
        stand_in = ov.op.Parameter(past.get_element_type(), ov.PartialShape(shape))
        replace(past.output(0), stand_in.output(0))
        self.model.add_parameters([stand_in])
        return stand_in

    def _past_shape(self, cached: CachedTensor) -> list[int]:
        shape = list(shape_of(cached.concat.output(0)))
        shape[cached.batch_axis], shape[cached.length_axis] = self.sizes[BATCH], self.sizes[PAST]
        if DYNAMIC in shape:
            raise Declined(f"the heads and head size of {cached.name!r} are not fixed")
        return shape

    def _fix_shapes(self) -> None:
        if self.beam:
            self.beam.set_partial_shape(ov.PartialShape([self.sizes[BATCH]]))
        if self.padding:
            self.padding.set_partial_shape(ov.PartialShape([self.sizes[BATCH], self.sizes[TOTAL]]))
        for parameter in self.zero_inputs:
            parameter.set_partial_shape(ov.PartialShape([self.sizes[BATCH], self.sizes[NEW]]))
        # Most inputs put the batch first; the few that do not then fail to join their caches.
        for choice in (self.axes, [TokenAxes(axes.sequence, axes.batch) for axes in self.axes]):
            for parameter, shape, axes in zip(self.token_inputs, self._declared, choice, strict=True):
                fixed = list(shape)
                fixed[axes.batch], fixed[axes.sequence] = self.sizes[BATCH], self.sizes[NEW]
                parameter.set_partial_shape(ov.PartialShape(fixed))
            try:
                self.model.validate_nodes_and_infer_types()
            except RuntimeError:
                continue
            self.axes = choice
            return
        sizes = self.sizes
        raise Declined(
            f"the model rejects {sizes[BATCH]} x {sizes[NEW]} tokens after {sizes[PAST]} cached, "
            "and paging needs one that takes several new tokens after a past"
        )


def _token_shape(value: ov.Output) -> Shape:
    """Where an input leaves more than two axes open, the sizes of what it is added to close them."""
    shape = shape_of(value)
    if shape.count(DYNAMIC) <= 2:
        return shape
    for node in consumers(value):
        if node.get_type_name() == "Add" and len(shape_of(node.output(0))) == len(shape):
            sizes = zip(shape, shape_of(node.output(0)), strict=True)
            shape = tuple(fixed if size == DYNAMIC else size for size, fixed in sizes)
    return shape


def _token_axes(parameter: ov.Node, shape: Shape) -> TokenAxes:
    dynamic = [axis for axis, size in enumerate(shape) if size == DYNAMIC]
    if len(dynamic) == 2:
        return TokenAxes(*dynamic)
    if len(dynamic) == 1 and len(shape) > 1:
        return TokenAxes(batch=int(dynamic[0] == 0), sequence=dynamic[0])
    raise Declined(f"the input {port_name(parameter)!r} has no batch and sequence axes of any length")
