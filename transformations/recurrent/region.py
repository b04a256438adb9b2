"""Runs the nodes between some values of a static model on numpy arrays, for a batch of any size."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import openvino as ov
from numpy.lib.stride_tricks import sliding_window_view
from openvino.op.util import ConcatOutputDescription, MergedInputDescription, SliceInputDescription

from pagedcl.transformations.evaluate import CannotEvaluate, numpy_type
from pagedcl.transformations.graph import DYNAMIC, elements_read, shape_of, upstream
from pagedcl.transformations.interpreter import Instruction, Interpreter, as_written
from pagedcl.transformations.paging.static_model import Sizes

LOOPS = ("Loop", "TensorIterator")
_THRESHOLDS = frozenset(
    "Clamp Equal FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mod NotEqual".split()  # noqa: SIM905
)


class OpenRegion(Exception):
    """The outputs depend on more than the leaves and the sizes of the step."""


def region(
    leaves: Sequence[ov.Output], outputs: Sequence[ov.Output], sizes: Sizes | None = None
) -> Interpreter:
    """Computes `outputs` from `leaves`. With the static model's `sizes`, it runs on those of any step."""
    ends = [value for value in outputs if value not in leaves]
    between = upstream(ends, lambda node: [value for value in elements_read(node) if value not in leaves])
    computed = set(leaves)
    for node in between:
        if node.get_type_name() == "Parameter":
            raise OpenRegion
        computed.update(node.outputs())

    def translate(node: ov.Node) -> Instruction:
        is_outside = node.get_type_name() == "ShapeOf" and node.input_value(0) not in computed
        return _shape(node, sizes) if is_outside else _instruction(node)

    return Interpreter(leaves, outputs, translate)


def _shape(node: ov.Node, sizes: Sizes | None) -> Instruction:
    """Of a value that is not computed."""
    shape, dtype = shape_of(node.input_value(0)), numpy_type(node.get_element_type())
    if sizes is None or DYNAMIC in shape:
        raise OpenRegion
    return Instruction(lambda step: [np.array(sizes.shape_at(shape, step), dtype)], None, shape)


def _instruction(node: ov.Node) -> Instruction:
    kind = node.get_type_name()
    if kind in LOOPS:
        loop = _Loop(node)
        return Instruction(loop.run, node.input_values(), loop.signature)
    if kind == "If" or isinstance(node, ov.Op):
        raise CannotEvaluate(kind)
    instruction = as_written(node)
    if kind == "GroupConvolution" and _is_depthwise(node):
        return instruction._replace(compute=partial(_depthwise, node.get_attributes()))
    if kind in _THRESHOLDS and not node.get_input_element_type(0).is_real():
        return instruction._replace(compute=partial(_with_low_threshold, instruction.compute))
    return instruction


def _with_low_threshold(
    function: Callable[..., list[np.ndarray]], *arguments: np.ndarray
) -> list[np.ndarray]:
    """Probes are short. They see a branch between prefill and decode, but none that a longer step takes."""
    if min(np.abs(argument).max(initial=0) for argument in arguments) > 2:
        raise CannotEvaluate("a test of the step's length")
    return function(*arguments)


def _is_depthwise(node: ov.Node) -> bool:
    attributes = node.get_attributes()
    is_plain = attributes["strides"] == [1] and attributes["auto_pad"] in ("explicit", "valid")
    return is_plain and shape_of(node.input_value(1))[1:3] == (1, 1)


def _depthwise(attributes: dict[str, Any], x: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """OpenVINO has no reference code for it here, and its CPU plugin would compile it for every probe."""
    (dilation,), taps = attributes["dilations"], weight[:, 0, 0]
    padded = np.pad(x, [(0, 0), (0, 0), (*attributes["pads_begin"], *attributes["pads_end"])])
    windows = sliding_window_view(padded, (taps.shape[1] - 1) * dilation + 1, axis=2)[..., ::dilation]
    return [np.einsum("bctj,cj->bct", windows, taps)]


class _Loop:
    """A Loop or a TensorIterator that goes forwards along its sliced inputs, one element at a time."""

    def __init__(self, node: ov.Node) -> None:
        body = node.get_function()
        parameters = [parameter.output(0) for parameter in body.get_parameters()]
        self._body = region(parameters, [result.input_value(0) for result in body.get_results()])
        self._is_counted = node.get_type_name() == "Loop"
        special: list[int] = node.get_special_body_ports() if self._is_counted else [-1, -1]
        self._counter, self._condition = special
        self._counter_like = parameters[self._counter]
        inputs = node.get_input_descriptions()
        self._initial = {each.body_parameter_index: each.input_index for each in inputs}
        self._sliced = {
            each.body_parameter_index: _axis(each)
            for each in inputs
            if isinstance(each, SliceInputDescription)
        }
        self._carried = {
            each.body_parameter_index: each.body_value_index
            for each in inputs
            if isinstance(each, MergedInputDescription)
        }
        self._outputs = [
            (each.body_value_index, _joined_along(each))
            for each in sorted(node.get_output_descriptions(), key=lambda each: each.output_index)
        ]
        wiring = self._counter, self._condition, self._initial, self._sliced, self._carried, self._outputs
        self.signature = self._body.signature, str(wiring)

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        initial = {place: inputs[index] for place, index in self._initial.items()}
        lengths = {initial[place].shape[axis] for place, axis in self._sliced.items()}
        if len(lengths) != 1:
            raise ValueError("the loop's inputs differ in length")
        (length,) = lengths
        if self._is_counted and not (inputs[0].item() in (-1, length) and inputs[1].item()):
            raise ValueError("the loop does not run once for each token")
        current, kept = dict(initial), [list[np.ndarray]() for _ in self._outputs]
        for turn in range(length):
            current |= {place: initial[place].take([turn], axis) for place, axis in self._sliced.items()}
            if self._counter >= 0:
                like = self._counter_like
                current[self._counter] = np.full(shape_of(like), turn, numpy_type(like.get_element_type()))
            results = self._body.run([current[place] for place in sorted(current)])
            if self._condition >= 0 and not results[self._condition].item() and turn + 1 < length:
                raise ValueError("the loop stops early")
            current |= {place: results[index] for place, index in self._carried.items()}
            for parts, (index, axis) in zip(kept, self._outputs, strict=True):
                parts[0 if axis is None else turn :] = [results[index]]
        return [
            parts[0] if axis is None else np.concatenate(parts, axis)
            for parts, (_, axis) in zip(kept, self._outputs, strict=True)
        ]


def _axis(description: Any) -> int:
    if (description.start, description.stride, description.part_size, description.end) != (0, 1, 1, -1):
        raise CannotEvaluate("a loop that does not go forwards one token at a time")
    return description.axis


def _joined_along(description: Any) -> int | None:
    """The axis along which an output joins all turns, or None if it is the last turn's."""
    if isinstance(description, ConcatOutputDescription):
        return _axis(description)
    if description.iteration != -1:
        raise CannotEvaluate("an early turn of a loop")
    return None
