"""Convolutions. Each window is copied into a row, and the tuned GEMM multiplies the rows by the filters:

    out[n, *at, o] = sum over taps and c of windows[n, *at, *taps, c] * filters[o, *taps, c]

So results lie in memory with their channels last. Narrow groups, as in a depthwise convolution, and filters
that are not constant, get a generated kernel instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch
from pagedcl.cl_kernels.linear import Linear
from pagedcl.errors import InputError, ModelError
from pagedcl.lowering import movement
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.lengths import Length, is_fixed
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.ops.elementwise import filled, takes_floats
from pagedcl.lowering.ops.linear import rows_of
from pagedcl.lowering.tensors import Computed, Storage, Tensor, View
from pagedcl.lowering.trace import Trace
from pagedcl.lowering.windows import Slide, Span, fold_spans, slides
from pagedcl.transformations.evaluate import stored_data
from pagedcl.transformations.graph import upstream
from pagedcl.weight import Weight

_NARROWEST_GROUP = 16  # outputs; fewer would leave most of a GEMM's tile empty
_MOST_WINDOW_BYTES = 1 << 27  # copied at a time, since the windows of an image are many times its size
# What decompresses, quantises or normalises a weight.
_FOLDED = {"Constant", "Convert", "Subtract", "Multiply", "Divide", "Reshape", "Unsqueeze", "Transpose"}
_FOLDED |= {"FakeQuantize", "ReduceL2"}


@dataclass(frozen=True)
class _Filters:
    groups: list[Linear]
    shape: tuple[int, ...]  # [groups, outputs, inputs, *taps], with the outputs and inputs of one group

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups)


def _takes_gemm(op: ov.Node) -> bool:
    filters = op.input_value(1)
    if filters.get_partial_shape().is_dynamic or 0 in filters.get_shape():
        return False
    groups, outputs, *_ = _grouped(op, filters.get_shape())
    is_wide = groups == 1 or outputs >= _NARROWEST_GROUP
    return is_wide and all(node.get_type_name() in _FOLDED for node in upstream([filters]))


def _grouped(op: ov.Node, shape: Sequence[int]) -> tuple[int, ...]:
    return (1, *shape) if op.get_type_name() == "Convolution" else tuple(shape)


def _pack_filters(node: Node, device: Device, precision: str) -> _Filters | None:
    if not _takes_gemm(node.op):
        return None
    shape = _grouped(node.op, node.op.get_input_shape(1))
    matrices = np.moveaxis(_values_of(node).reshape(shape), 2, -1).reshape(*shape[:2], -1)
    return _Filters([Linear(device, [Weight(matrix)], dtype=precision) for matrix in matrices], shape)


def _values_of(node: Node) -> np.ndarray:
    """The filters as floats: in 16 bits if they are stored so."""
    filters = node.op.input_value(1)
    source = filters.get_node()
    if source.get_type_name() == "Convert":
        source = source.input_value(0).get_node()
    if source.get_type_name() == "Constant" and source.get_element_type() in (ov.Type.f16, ov.Type.bf16):
        return stored_data(source)
    results = ov.TensorVector([ov.Tensor(ov.Type.f32, filters.get_shape())])
    try:
        ov.Model([ops.convert(filters, ov.Type.f32)], []).evaluate(results, [])
    except RuntimeError as error:
        raise ModelError(f"OpenVINO cannot evaluate the filters of {node.type} {node.name!r}") from error
    return results[0].data


@lowers(
    "Convolution",
    "GroupConvolution",
    accepts=takes_floats,
    operands=lambda op: op.input_values()[: 1 if _takes_gemm(op) else 2],
    prepare=_pack_filters,
)
def convolution(trace: Trace, node: Node, x: Tensor, filters: Tensor | None = None) -> Tensor:
    filter_shape = _grouped(node.op, filters.shape) if filters else node.prepared.shape
    groups, outputs, inputs, *taps = filter_shape
    window = slides(x.shape[2:], taps, node.attributes)
    if x.shape[1] != groups * inputs:
        raise InputError(f"{x.shape[1]} channels meet filters for {groups * inputs}")
    shape = node.outputs[0].settle((x.shape[0], groups * outputs, *(slide.outputs for slide in window)))
    if not math.prod(shape):
        return filled(0, node.dtype, shape)
    if filters:
        filters = movement.reshape(trace.reusable(filters), filter_shape)
        return trace.store(_convolved(trace.reusable(x), filters, window, shape))

    out = View.empty((shape[0], *shape[2:], shape[1]), node.dtype)
    rows = movement.reshape(out, (math.prod(out.shape[:-1]), shape[1]))
    x = trace.store(x) if x.has_statistic else x
    for group, layer in enumerate(node.prepared.groups):
        channels = movement.narrow(x, 1, Length(group * inputs), inputs) if groups > 1 else x
        windows = movement.reshape(_windows(channels, window, shape), (rows.shape[0], layer.inputs))
        _multiply(trace, layer, windows, movement.narrow(rows, 1, group * outputs, outputs))
    return movement.channels_first(out)


def _windows(x: Tensor, window: Sequence[Slide], out_shape: Sequence[int]) -> Tensor:
    """[batch, *outputs, *taps, channels], with zeros for the padding."""
    batch, channels, axes = out_shape[0], x.shape[1], len(window)
    if all(slide.taps == 1 and is_fixed(slide.before, 0) and is_fixed(slide.after, 0) for slide in window):
        walks = [movement.Walk(1 + axis, 0, slide.stride) for axis, slide in enumerate(window)]
        shape = (batch, *out_shape[2:], channels)  # nothing is repeated, so the GEMM may read x where it is
        return movement.remap(x, shape, [movement.Walk(0), movement.Walk(1 + axes), *walks])

    def read(kernel: Kernel, index: Index) -> Code:
        def read_from(*positions: Code) -> Code:
            if (axis := len(positions)) == axes:
                return kernel.read(x, [index[0], index[-1], *positions])
            at = window[axis].position(kernel, index[1 + axis], index[1 + axes + axis])
            inside = (0, window[axis].size, lambda position: read_from(*positions, position))
            return kernel.choose([*index, *positions], at, "float", [inside])

        return read_from()

    return Computed((batch, *out_shape[2:], *(slide.taps for slide in window), channels), x.dtype, read, x)


def _multiply(trace: Trace, layer: Linear, windows: Tensor, out: Tensor) -> None:
    """A part of the rows at a time. Their bounds are lengths, so that one kernel copies every part."""
    most_bytes = min(_MOST_WINDOW_BYTES, trace.device.caps.max_buffer // 2)
    count, most = int(windows.shape[0]), max(1, most_bytes // (4 * layer.inputs))
    for first in range(0, count, most):
        rows = min(most, count - first)
        part = windows if rows == count else movement.narrow(windows, 0, Length(first), Length(rows))
        [source] = trace.by_rows([part], ("f32", trace.precision), matrix=True)
        target = trace.store(movement.narrow(out, 0, first, rows))
        scratch = Storage("u8", layer.scratch_bytes(rows))
        trace.add_dispatch([source, target, scratch], partial(_bind, layer, source, target, scratch))


def _bind(layer: Linear, source: View, target: View, scratch: Storage) -> list[Launch]:
    return layer.bind(int(source.shape[0]), rows_of(source), rows_of(target), scratch.buffer)


def _convolved(x: Tensor, filters: Tensor, window: Sequence[Slide], shape: Sequence[int]) -> Tensor:
    """Each output element as a plain loop over its window."""
    inputs = filters.shape[2]

    def read(kernel: Kernel, index: Index) -> Code:
        batch, channel, *at = index
        group, output = kernel.unravel(channel, filters.shape[:2])
        spans = [slide.span(kernel, each) for slide, each in zip(window, at, strict=True)]

        def product(positions: Index, taps: Index) -> Code:
            element = kernel.read(x, [batch, *positions[-1:], *positions[:-1]])
            weight = kernel.read(filters, [group, output, taps[-1], *taps[:-1]])
            return kernel.let("float", "{} * {}", element, weight)

        channels = Span(kernel.position([group], [inputs]), inputs)
        return fold_spans(kernel, index, [*spans, channels], "float", 0, "{0} + {1}", product)

    result = Computed(shape, x.dtype, read, x, filters)
    result.channels_last = x.channels_last
    return result
