"""Runs a part of a graph on probe inputs."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import CannotEvaluate, evaluator, numpy_type
from pagedcl.transformations.graph import DYNAMIC, RESHAPES, TO_THE_END, Shape, kind_of, shape_of, upstream

Tokens = tuple[int, int]  # sequences, and the length of each

_LARGEST_CONSTANT = 1 << 18  # bytes; anything larger is a weight


class Unproved(Exception):
    """The graph is not what it was taken for, or probes cannot show that it is."""


@dataclass(frozen=True)
class StandIn:
    """What runs in place of a node, so that no weight is read."""

    sources: Sequence[ov.Output]
    key: Hashable  # all that decides what it computes
    compute: Callable[..., np.ndarray]


class Subgraph:
    """The nodes that compute `outputs` from the values for which `is_input` holds.

    Only nodes of the given kinds may lie between. They may read the shapes of other values, whose unknown
    dimensions are taken to count the tokens.
    """

    def __init__(
        self,
        outputs: Sequence[ov.Output],
        is_input: Callable[[ov.Output], bool],
        kinds: Collection[str],
        stand_ins: Mapping[int, StandIn] | None = None,
    ) -> None:
        self._outputs = outputs
        self._is_input = is_input
        self._kinds = kinds
        self._stand_ins = stand_ins or {}
        self._sources: dict[int, Sequence[ov.Output]] = {}
        self._inner_sources: dict[int, Sequence[ov.Output]] = {}
        self.inputs: list[ov.Output] = []
        self.measured: list[ov.Output] = []  # the values outside whose shapes are read
        # Only once the nodes that compute elements are known can one tell which shapes are theirs.
        self._inside = {node.get_instance_id() for node in upstream(outputs, self._elements_read)}
        self.nodes = list(upstream(outputs, self._all_read))

    def signature(self) -> bytes:
        """Subgraphs with equal signatures compute the same from equal inputs."""
        numbers = {value: number for number, value in enumerate(self.inputs)}
        parts: list[object] = [(shape_of(value), str(value.get_element_type())) for value in self.inputs]
        for node in self.nodes:
            sources = [numbers[value] for value in self._sources[node.get_instance_id()]]
            parts.append((node.get_type_name(), sources, self._details(node)))
            for value in node.outputs():
                numbers[value] = len(numbers)
        return hashlib.sha256(repr(parts).encode()).digest()

    def run(self, inputs: Mapping[ov.Output, np.ndarray], tokens: Tokens) -> list[np.ndarray]:
        """Each input has a row for each token, and is given its value's shape and type here."""
        try:
            values = {
                value: rows.reshape(shape_for(value, tokens)).astype(numpy_type(value.get_element_type()))
                for value, rows in inputs.items()
            }
            for node in self.nodes:
                arguments = [values[source] for source in self._sources[node.get_instance_id()]]
                values.update(zip(node.outputs(), self._evaluate(node, arguments, tokens), strict=True))
        except (CannotEvaluate, ValueError, IndexError) as error:
            raise Unproved from error
        return [values[value] for value in self._outputs]

    def _evaluate(self, node: ov.Node, arguments: list[np.ndarray], tokens: Tokens) -> list[np.ndarray]:
        kind = node.get_type_name()
        if stand_in := self._stand_ins.get(node.get_instance_id()):
            return [stand_in.compute(*arguments)]
        if kind == "ShapeOf" and not arguments:
            arguments = [np.broadcast_to(0, shape_for(node.input_value(0), tokens))]
        elif kind == "Slice":
            _check_cuts_no_longer_input(*arguments)
        return evaluator(node)(*arguments)

    def _elements_read(self, node: ov.Node) -> Sequence[ov.Output]:
        number, kind = node.get_instance_id(), node.get_type_name()
        if kind == "ShapeOf":
            return []
        if stand_in := self._stand_ins.get(number):
            return self._note(node, stand_in.sources)
        if kind not in self._kinds and (kind != "Constant" or node.get_byte_size() > _LARGEST_CONSTANT):
            raise Unproved
        return self._note(node, node.input_values())

    def _all_read(self, node: ov.Node) -> Sequence[ov.Output]:
        if (known := self._inner_sources.get(node.get_instance_id())) is not None:
            return known
        if node.get_type_name() != "ShapeOf":
            return self._elements_read(node)
        origin = value = node.input_value(0)
        while origin not in self.inputs and origin.get_node().get_instance_id() not in self._inside:
            if kind_of(origin) not in ("Slice", "Convert", *RESHAPES):
                self.measured.append(value)
                return self._note(node, [])
            origin = origin.get_node().input_value(0)
        return self._note(node, [value])

    def _note(self, node: ov.Node, sources: Sequence[ov.Output]) -> Sequence[ov.Output]:
        """Keeps a node's sources, and returns those that are not inputs."""
        inner = []
        for value in sources:
            if not self._is_input(value):
                inner.append(value)
            elif value not in self.inputs:
                self.inputs.append(value)
        self._sources[node.get_instance_id()], self._inner_sources[node.get_instance_id()] = sources, inner
        return inner

    def _details(self, node: ov.Node) -> object:
        kind = node.get_type_name()
        if stand_in := self._stand_ins.get(node.get_instance_id()):
            return stand_in.key
        if kind == "Constant":
            return node.get_element_type().get_type_name(), shape_of(node.output(0)), node.data.tobytes()
        return shape_of(node.input_value(0)) if kind == "ShapeOf" else node.get_attributes()


def shape_for(value: ov.Output, tokens: Tokens) -> Shape:
    """The value's shape when there are these tokens: on one unknown axis, or on two."""
    shape = shape_of(value)
    if shape[:2] == (tokens[0], DYNAMIC):  # the model fixes the number of sequences
        shape = (DYNAMIC, *shape[1:])
    if shape.count(DYNAMIC) > 2:
        raise Unproved
    sizes = iter(tokens if shape.count(DYNAMIC) == 2 else [tokens[0] * tokens[1]])
    return tuple(next(sizes) if size == DYNAMIC else size for size in shape)


def _check_cuts_no_longer_input(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, _: np.ndarray, axes: np.ndarray | None = None
) -> None:
    """A bound beyond the probe's size, such as an expert's capacity, would act only on more tokens."""
    for place, axis in enumerate(range(len(start)) if axes is None else axes):
        if any(values.shape[axis] < abs(int(bound[place])) < TO_THE_END for bound in (start, stop)):
            raise Unproved
