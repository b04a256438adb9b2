"""Padding a step's tokens to one of a few sizes, since the plugin compiles the ops again for each."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import openvino as ov
from openvino.utils.data_helpers import OVDict

from pagedcl.cl_kernels.arrays import check_range, whole_number
from pagedcl.errors import InputError
from pagedcl.transformations import LOGIT_ROWS
from pagedcl.transformations.graph import DYNAMIC, port_name, shape_of, upstream

# Few tokens cost little more than one, so the small sizes lie further apart.
STEP_SIZES = (1, 4, 16, 64, *(2**power for power in range(8, 21)))


class Padding:
    """`attended` are the queries, keys and values, and `ignored` names inputs that hold no tokens."""

    def __init__(
        self, model: ov.Model, attended: Iterable[ov.Output], ignored: Iterable[str], sizes: Iterable[int]
    ) -> None:
        if not isinstance(sizes, Iterable):
            raise InputError(f"step_sizes must be a list of numbers of tokens, not {sizes!r}")
        self._sizes = sorted(whole_number(size, "each of step_sizes", 1) for size in sizes)
        with_rows = _inputs_of(attended) - set(ignored)
        shapes = {port_name(port): shape_of(port) for port in model.inputs}
        self._input_axes = {name: _token_axis(shapes[name]) for name in with_rows if shapes[name]}
        if any(DYNAMIC not in shapes[name] for name in self._input_axes):
            self._sizes = []  # the model has one size
        # An input such as logit_rows picks an output's rows, and then none of them is padding.
        picking = {name for name, shape in shapes.items() if DYNAMIC in shape} - with_rows
        self._output_axes = [
            None
            if picking & _inputs_of([port]) or DYNAMIC not in shape_of(port)
            else _token_axis(shape_of(port))
            for port in model.outputs
        ]

    def count_rows(self, inputs: Mapping[str, np.ndarray]) -> int:
        rows = {inputs[name].shape[axis] for name, axis in self._input_axes.items() if name in inputs}
        if len(rows) > 1 or 0 in rows:
            raise InputError(f"{sorted(self._input_axes)} must have one length, above 0, not {sorted(rows)}")
        return min(rows)

    def pad(self, inputs: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
        """By repeating the last token, so that every id and position is a valid one."""
        padded, size = dict(inputs), self._size_for(rows)
        if size > rows:
            for name, axis in self._input_axes.items():
                padded[name] = inputs[name].take(np.arange(size), axis, mode="clip")
        if LOGIT_ROWS in inputs:  # a negative one counts from the last row that was given
            check_range(inputs[LOGIT_ROWS], LOGIT_ROWS, -rows, rows)
            padded[LOGIT_ROWS] = inputs[LOGIT_ROWS] + rows * (inputs[LOGIT_ROWS] < 0)
        return padded

    def trim(self, outputs: Any, rows: int) -> Any:
        if self._size_for(rows) == rows:
            return outputs
        return OVDict(
            {
                port: values if axis is None else values[(slice(None),) * axis + (slice(rows),)]
                for (port, values), axis in zip(outputs.items(), self._output_axes, strict=True)
            }
        )

    def _size_for(self, rows: int) -> int:
        return next((size for size in self._sizes if size >= rows), rows)


def _inputs_of(values: Iterable[ov.Output]) -> set[str]:
    return {port_name(node) for node in upstream(values) if node.get_type_name() == "Parameter"}


def _token_axis(shape: tuple[int, ...]) -> int:
    return shape.index(DYNAMIC) if DYNAMIC in shape else 0
