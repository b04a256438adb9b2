"""Runs a part of a graph on numpy arrays. That is how masks, recurrent layers and experts are probed."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import evaluator
from pagedcl.transformations.graph import shape_of, upstream

SMALL_CONSTANT_BYTES = 1 << 18  # such constants are compared by their elements, and larger ones by address


class Instruction(NamedTuple):
    """What runs for one node. It gives an array for each of the node's outputs."""

    compute: Callable[..., list[np.ndarray]]
    sources: Sequence[ov.Output] | None  # its arguments. With None, it takes the description of the step
    details: Hashable  # all that decides what it computes, besides its sources and the node's types


def as_written(node: ov.Node) -> Instruction:
    """What the node itself computes."""
    if node.get_type_name() != "Constant":
        return Instruction(evaluator(node), node.input_values(), str(node.get_attributes()))
    data = node.data
    content = data.tobytes() if data.nbytes <= SMALL_CONSTANT_BYTES else data.ctypes.data
    return Instruction(evaluator(node), [], (shape_of(node.output(0)), content))


class Interpreter:
    """Computes `outputs` from `inputs`, with the instruction that `translate` gives for each node between.

    Layers spell the same masks and shapes again and again, so equal nodes run once, and their values share
    a number in `places`. Interpreters with equal signatures compute the same.
    """

    def __init__(
        self,
        inputs: Sequence[ov.Output],
        outputs: Sequence[ov.Output],
        translate: Callable[[ov.Node], Instruction],
    ) -> None:
        self.places = {value: place for place, value in enumerate(inputs)}
        instructions: dict[int, Instruction] = {}

        def sources(node: ov.Node) -> list[ov.Output]:
            instruction = instructions[node.get_instance_id()] = translate(node)
            return [value for value in instruction.sources or () if value not in self.places]

        self._calls: list[tuple[Callable[..., list[np.ndarray]], tuple[int, ...] | None]] = []
        first_places: dict[Hashable, int] = {}  # of the outputs of each distinct node
        count = len(inputs)
        for node in upstream([value for value in outputs if value not in self.places], sources):
            compute, read, details = instructions[node.get_instance_id()]
            arguments = None if read is None else tuple(self.places[value] for value in read)
            key = node.get_type_name(), node.get_output_element_type(0).get_type_name(), details, arguments
            if key not in first_places:
                first_places[key] = count
                count += node.get_output_size()
                self._calls.append((compute, arguments))
            for place, value in enumerate(node.outputs(), first_places[key]):
                self.places.setdefault(value, place)
        self._outputs = tuple(self.places[value] for value in outputs)
        types = tuple((shape_of(value), value.get_element_type().get_type_name()) for value in inputs)
        self.signature: Hashable = types, tuple(first_places), self._outputs

    def run(self, inputs: Sequence[np.ndarray], step: Any = None) -> list[np.ndarray]:
        """Raises ValueError or IndexError if the shapes do not fit."""
        values = list(inputs)
        for compute, arguments in self._calls:
            values += compute(step) if arguments is None else compute(*(values[at] for at in arguments))
        return [values[at] for at in self._outputs]
