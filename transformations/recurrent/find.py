"""Finds where each state's layer starts and ends, and has it proved.

The graph is only searched for likely ends. The probes decide whether an op of ours lies between them.
"""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import openvino as ov
import openvino.opset16 as ops
from openvino.op.util import SliceInputDescription

from pagedcl.transformations.evaluate import CannotEvaluate
from pagedcl.transformations.graph import (
    RESHAPES,
    consumers,
    either_order,
    elements_read,
    kind_of,
    other_operand,
    scalar,
    shape_of,
    sole_consumer,
    upstream,
)
from pagedcl.transformations.paging.static_model import BATCH, NEW, StaticModel
from pagedcl.transformations.recurrent.convolution import convolution_form
from pagedcl.transformations.recurrent.loops import loop_form
from pagedcl.transformations.recurrent.recurrence import Experiment, Form, Recurrence, Tokens
from pagedcl.transformations.recurrent.region import LOOPS, OpenRegion
from pagedcl.transformations.recurrent.states import FixedState, not_recurrent

_MOVES = (*RESHAPES, "Transpose", "Convert")
_REPEATS = (*_MOVES, "Tile", "Broadcast", "Gather")
_IN_A_NORM = ("Divide", "Power", "Sqrt", "Add")
_KNOWN = "a short causal convolution, the gated delta rule or Mamba-2's scan"


def find_recurrences(static: StaticModel) -> list[Recurrence]:
    """One for each state, in the order in which they run. Each output is an Identity that this adds."""
    if not static.states:
        return []
    finder = _Finder(static)
    layers = [(state, *finder.readers_of(state)) for state in static.states]
    layers.sort(key=lambda layer: finder.position[layer[2].value.get_node().get_instance_id()])
    return [finder.prove(*layer) for layer in layers]


class _Finder:
    def __init__(self, static: StaticModel) -> None:
        self._sizes = static.sizes
        nodes = static.model.get_ordered_ops()
        self.position = {node.get_instance_id(): place for place, node in enumerate(nodes)}
        self._from_inputs: set[int] = set()  # through their elements, not just their shapes
        for node in nodes:
            if node.get_type_name() == "Parameter" or any(map(self._varies, elements_read(node))):
                self._from_inputs.add(node.get_instance_id())
        results = [result.output(0) for result in static.results.values()]
        self._to_outputs = {node.get_instance_id() for node in upstream(results, elements_read)}
        self._proved: dict[Hashable, Form | None] = {}  # layers are alike, and real states are large

    def readers_of(self, state: FixedState) -> tuple[list[ov.Node], Tokens]:
        """The nodes that read a state, up to the first value of tokens through which all of it passes."""
        nodes: list[ov.Node] = []
        waiting: dict[ov.Output, set[int]] = {}
        queue: list[tuple[int, ov.Node]] = []
        values = [state.current]
        while True:
            for value in values:
                readers = [node for node in consumers(value) if node.get_instance_id() in self._to_outputs]
                waiting[value] = {self.position[node.get_instance_id()] for node in readers}
                for node in readers:
                    if (place := self.position[node.get_instance_id()]) not in (at for at, _ in queue):
                        heapq.heappush(queue, (place, node))
            waiting = {value: places for value, places in waiting.items() if places}
            if len(waiting) == 1 and (output := Tokens.of(next(iter(waiting)), self._sizes)):
                return nodes, output
            if not queue:
                raise not_recurrent(state.name, f"does not belong to {_KNOWN}")
            place, node = heapq.heappop(queue)
            waiting = {value: places - {place} for value, places in waiting.items()}
            nodes.append(node)
            values = node.outputs()

    def prove(self, state: FixedState, nodes: list[ov.Node], output: Tokens) -> Recurrence:
        loop = next((node for node in nodes if node.get_type_name() in LOOPS), None)
        try:
            with np.errstate(all="ignore"):  # a wrong guess may overflow
                found = self._loop(state, loop, output) if loop else self._convolution(state, nodes, output)
        except CannotEvaluate as missing:
            raise not_recurrent(state.name, f"its layer uses {missing}, which cannot be probed") from None
        if not found:
            raise not_recurrent(state.name, f"its layer does not compute {_KNOWN}")
        experiment, form = found
        inputs = [experiment.leaves[role] for role in form.roles]
        return Recurrence(state, form, inputs, self._marked(experiment.output))

    def _marked(self, output: Tokens) -> Tokens:
        """Puts in a node that nothing looks through, neither the search for the next layer nor a rewrite."""
        readers = output.value.get_target_inputs()
        mark = ops.identity(output.value)
        mark.set_friendly_name(output.value.get_node().get_friendly_name())
        for reader in readers:
            reader.replace_source_output(mark.output(0))
        self._from_inputs.add(mark.get_instance_id())
        return Tokens(mark.output(0), output.order)

    def _convolution(
        self, state: FixedState, nodes: list[ov.Node], output: Tokens
    ) -> tuple[Experiment, Form] | None:
        joined = (value for node in nodes for value in node.input_values() if self._varies(value))
        x = next(filter(None, (Tokens.of(value, self._sizes) for value in joined)), None)
        if not x:
            return None
        while (node := sole_consumer(output.value, "Add", "Transpose")) and self._is_affine(node, output):
            output = Tokens.of(node.output(0), self._sizes) or output
        silu = sole_consumer(output.value, "Swish")
        for leaf in dict.fromkeys([self._before(x.value, _MOVES), x.value]):
            with suppress(OpenRegion, ValueError, IndexError):
                linear = Experiment(state, self._tokens([leaf]), output, self._sizes)
                ends = [Tokens(silu.output(0), output.order)] if silu else []
                for whole in (*(Experiment(state, linear.leaves, end, self._sizes) for end in ends), linear):
                    if form := convolution_form(linear, whole, self._sizes[BATCH]):
                        return whole, form
        return None

    def _is_affine(self, node: ov.Node, source: Tokens) -> bool:
        is_fixed = not self._varies(other_operand(node, source.value))
        return is_fixed and _size(node.output(0)) == _size(source.value)

    def _loop(self, state: FixedState, loop: ov.Node, output: Tokens) -> tuple[Experiment, Form] | None:
        slices = [each for each in loop.get_input_descriptions() if isinstance(each, SliceInputDescription)]
        sliced = [loop.input_value(each.input_index) for each in slices]
        for leaves, epsilon in self._likely_leaves(sliced, _size(state.current) * self._sizes[NEW]):
            with suppress(OpenRegion, ValueError, IndexError):
                experiment = Experiment(state, self._tokens(leaves), output, self._sizes)
                if (key := (experiment.signature, epsilon)) not in self._proved:
                    self._proved[key] = loop_form(experiment, epsilon, self._sizes[BATCH])
                if form := self._proved[key]:
                    return experiment, form
        return None

    def _likely_leaves(
        self, sliced: list[ov.Output], outer_size: int
    ) -> Iterator[tuple[list[ov.Output], float | None]]:
        """A loop's inputs from as far back as the ops can take over, and then from less far."""
        for passed in (_REPEATS, _MOVES, ()):
            leaves = []
            for value in sliced:
                leaves += self._factors(value) if _size(value) >= outer_size else [value]
            leaves = [self._before(self._exponent(leaf), passed) for leaf in leaves]
            norms = [self._normalized(leaf) for leaf in leaves]
            if len(epsilons := {norm[1] for norm in norms if norm}) == 1:
                plain = [norm[0] if norm else leaf for norm, leaf in zip(norms, leaves, strict=True)]
                yield [self._before(leaf, passed) for leaf in plain], epsilons.pop()
            yield leaves, None

    def _before(self, value: ov.Output, kinds: Sequence[str]) -> ov.Output:
        """The earliest value of tokens from which ops of these kinds move or repeat this one."""
        earliest = value
        while kind_of(value) in kinds:
            source = value.get_node().input_value(0)
            if (
                not self._varies(source)
                or _size(source) > _size(value)
                or not source.get_element_type().is_real()
            ):
                break
            value = source
            earliest = value if Tokens.of(value, self._sizes) else earliest
        return earliest

    def _exponent(self, value: ov.Output) -> ov.Output:
        source = self._before(value, _REPEATS)
        return source.get_node().input_value(0) if kind_of(source) == "Exp" else value

    def _factors(self, value: ov.Output) -> list[ov.Output]:
        """The vectors of which a value is the outer product."""
        node = self._before(value, _MOVES).get_node()
        operands = node.input_values() if node.get_type_name() in ("Multiply", "MatMul") else []
        sizes = [_size(operand) for operand in operands if self._varies(operand)]
        if len(sizes) != 2 or min(sizes) == _size(value):
            return [value]
        return [factor for operand in operands for factor in self._factors(operand)]

    def _normalized(self, value: ov.Output) -> tuple[ov.Output, float] | None:
        """x and epsilon, if a value looks like a multiple of x / sqrt(sum(x * x) + epsilon)."""
        node = value.get_node()
        if node.get_type_name() == "NormalizeL2":
            return node.input_value(0), node.get_attributes()["eps"]
        if node.get_type_name() not in ("Multiply", "Divide"):
            return None
        for x, factor in either_order(node):
            if not self._varies(factor):
                return self._normalized(self._before(x, _REPEATS))
            epsilon = None
            while _size(factor) < _size(x) and kind_of(factor) in _IN_A_NORM:
                step = factor.get_node()
                factor = next(filter(self._varies, step.input_values()))
                epsilon = scalar(other_operand(step, factor)) if step.get_type_name() == "Add" else epsilon
            if epsilon is not None and epsilon >= 0:
                return x, epsilon
        return None

    def _tokens(self, values: Sequence[ov.Output]) -> list[Tokens]:
        found = [tokens for value in values if (tokens := Tokens.of(value, self._sizes))]
        if len(found) < len(values):
            raise OpenRegion
        return found

    def _varies(self, value: ov.Output) -> bool:
        return value.get_node().get_instance_id() in self._from_inputs


def _size(value: ov.Output) -> int:
    return math.prod(shape_of(value))
