"""Computes masks and other per-step values from a step's sizes, padding and positions alone."""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import numpy_type
from pagedcl.transformations.graph import DYNAMIC, kind_of, port_name, shape_of
from pagedcl.transformations.interpreter import Instruction, Interpreter, as_written
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.fits import OutOfRange, ProbeInputs
from pagedcl.transformations.paging.flow import Flow
from pagedcl.transformations.paging.static_model import TOTAL, StaticModel


class StepValues:
    """`places` numbers the values. Those that are spelled alike have one number."""

    def __init__(self, static: StaticModel, flow: Flow, values: Sequence[ov.Output]) -> None:
        self._static = static
        self._flow = flow
        self.reads_padding = False
        self._interpreter = Interpreter([], values, self._translate)
        self.places = self._interpreter.places
        self._wanted = [self.places[value] for value in values]

    def run(self, step: ProbeInputs) -> dict[int, np.ndarray]:
        """The values by their places."""
        try:
            return dict(zip(self._wanted, self._interpreter.run([], step), strict=True))
        except (ValueError, IndexError):
            raise OutOfRange(f"the model rejects {step.new} new tokens of {step.sizes[TOTAL]}") from None

    def _translate(self, node: ov.Node) -> Instruction:
        if node.get_type_name() == "ShapeOf":
            source = node.input_value(0)
            if self._flow.has_content(source) or kind_of(source) == "Parameter":
                return self._shape(node)
        if self._flow.has_content(node.output(0)):
            raise Declined("its mask, scale or sinks depend on the tokens themselves")
        return self._input(node) if node.get_type_name() == "Parameter" else as_written(node)

    def _shape(self, node: ov.Node) -> Instruction:
        """Of a value that is not computed."""
        sizes, shape, dtype = self._static.sizes, shape_of(node.input_value(0)), _type_of(node)
        if DYNAMIC in shape:
            raise Declined("a shape depends on the tokens themselves")
        return Instruction(lambda step: [np.array(sizes.shape_at(shape, step.sizes), dtype)], None, shape)

    def _input(self, node: ov.Node) -> Instruction:
        static, name, dtype = self._static, port_name(node), _type_of(node)
        if node is static.padding:
            self.reads_padding = True
            return Instruction(lambda step: [step.kept.astype(dtype)], None, name)
        if node in static.zero_inputs:
            return Instruction(lambda step: [np.full(step.new_kept.shape, step.kinds, dtype)], None, name)
        shape, axes = shape_of(node.output(0)), static.axes[static.token_inputs.index(node)]
        others = [size for axis, size in enumerate(shape) if axis not in (axes.batch, axes.sequence)]

        def position_ids(step: ProbeInputs) -> list[np.ndarray]:
            placed = step.position_ids(math.prod(others)).astype(dtype).reshape(-1, step.new, *others)
            return [np.moveaxis(placed, (0, 1), (axes.batch, axes.sequence))]

        return Instruction(position_ids, None, name)


def _type_of(node: ov.Node) -> np.dtype:
    return numpy_type(node.get_element_type())
