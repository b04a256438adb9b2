"""Runs a part of a graph on probe inputs."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import CannotEvaluate, numpy_type
from pagedcl.transformations.graph import DYNAMIC, RESHAPES, TO_THE_END, Shape, kind_of, shape_of, upstream
from pagedcl.transformations.interpreter import SMALL_CONSTANT_BYTES, Instruction, Interpreter, as_written

Tokens = tuple[int, int]  # sequences, and the length of each


class Unproved(Exception):
    """The graph is not what it was taken for, or probes cannot show that it is."""


class Subgraph:
    """The nodes that compute `outputs` from the values for which `is_input` holds.

    Only nodes of the given kinds may lie between. They may read the shapes of other values, whose unknown
    dimensions are taken to count the tokens. `stand_ins` run in place of the nodes with their ids.
    """

    def __init__(
        self,
        outputs: Sequence[ov.Output],
        is_input: Callable[[ov.Output], bool],
        kinds: Collection[str],
        stand_ins: Mapping[int, Instruction] | None = None,
    ) -> None:
        self._outputs = outputs
        self._is_input = is_input
        self._kinds = kinds
        self._stand_ins = stand_ins or {}
        self._inner_sources: dict[int, Sequence[ov.Output]] = {}
        self.inputs: list[ov.Output] = []
        self.measured: list[ov.Output] = []  # the values outside whose shapes are read
        self._measuring: set[int] = set()  # the nodes that read them
        # Only once the nodes that compute elements are known can one tell which shapes are theirs.
        self._inside = {node.get_instance_id() for node in upstream(outputs, self._elements_read)}
        self.nodes = list(upstream(outputs, self._all_read))

    @property
    def signature(self) -> Hashable:
        """Subgraphs with equal signatures compute the same from equal inputs."""
        return self._interpreter.signature

    def run(self, inputs: Mapping[ov.Output, np.ndarray], tokens: Tokens) -> list[np.ndarray]:
        """Each input has a row for each token, and is given its value's shape and type here."""
        try:
            arrays = [
                inputs[value].reshape(shape_for(value, tokens)).astype(numpy_type(value.get_element_type()))
                for value in self.inputs
            ]
            return self._interpreter.run(arrays, tokens)
        except (CannotEvaluate, ValueError, IndexError) as error:
            raise Unproved from error

    @cached_property
    def _interpreter(self) -> Interpreter:
        try:
            return Interpreter(self.inputs, self._outputs, self._translate)
        except CannotEvaluate as error:
            raise Unproved from error

    def _translate(self, node: ov.Node) -> Instruction:
        if stand_in := self._stand_ins.get(node.get_instance_id()):
            return stand_in
        if node.get_instance_id() in self._measuring:
            value, dtype = node.input_value(0), numpy_type(node.get_element_type())
            return Instruction(
                lambda tokens: [np.array(shape_for(value, tokens), dtype)], None, shape_of(value)
            )
        instruction = as_written(node)
        if node.get_type_name() == "Slice":
            return instruction._replace(compute=partial(_slice_within_probe, instruction.compute))
        return instruction

    def _elements_read(self, node: ov.Node) -> Sequence[ov.Output]:
        number, kind = node.get_instance_id(), node.get_type_name()
        if kind == "ShapeOf":
            return []
        if stand_in := self._stand_ins.get(number):
            return self._note(node, stand_in.sources or ())
        is_small = kind == "Constant" and node.get_byte_size() <= SMALL_CONSTANT_BYTES  # or it is a weight
        if kind not in self._kinds and not is_small:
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
                self._measuring.add(node.get_instance_id())
                return self._note(node, [])
            origin = origin.get_node().input_value(0)
        return self._note(node, [value])

    def _note(self, node: ov.Node, sources: Sequence[ov.Output]) -> Sequence[ov.Output]:
        """Lists the inputs among a node's sources, and returns the others."""
        inner = []
        for value in sources:
            if not self._is_input(value):
                inner.append(value)
            elif value not in self.inputs:
                self.inputs.append(value)
        self._inner_sources[node.get_instance_id()] = inner
        return inner


def shape_for(value: ov.Output, tokens: Tokens) -> Shape:
    """The value's shape when there are these tokens: on one unknown axis, or on two."""
    shape = shape_of(value)
    if shape[:2] == (tokens[0], DYNAMIC):  # the model fixes the number of sequences
        shape = (DYNAMIC, *shape[1:])
    if shape.count(DYNAMIC) > 2:
        raise Unproved
    sizes = iter(tokens if shape.count(DYNAMIC) == 2 else [tokens[0] * tokens[1]])
    return tuple(next(sizes) if size == DYNAMIC else size for size in shape)


def _slice_within_probe(compute: Callable[..., list[np.ndarray]], *arguments: np.ndarray) -> list[np.ndarray]:
    """A bound beyond the probe's size, such as an expert's capacity, would act only on more tokens."""
    values, start, stop, _, *axes = arguments
    for place, axis in enumerate(axes[0] if axes else range(len(start))):
        if any(values.shape[axis] < abs(int(bound[place])) < TO_THE_END for bound in (start, stop)):
            raise Unproved
    return compute(*arguments)
