"""The maximum or the mean of each window."""

import math
from collections.abc import Callable, Sequence

import openvino as ov

from pagedcl.errors import InputError
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.ops.elementwise import filled, takes_floats
from pagedcl.lowering.tensors import Computed, Known, Tensor
from pagedcl.lowering.trace import Trace
from pagedcl.lowering.windows import Span, fold_spans, slides

Spans = Callable[[Kernel, Index], list[Span]]  # given an output's spatial index, its window


def _needs_no_indices(op: ov.Node) -> bool:
    """A maximum's second output says where it was found."""
    return takes_floats(op) and not any(port.get_target_inputs() for port in op.outputs()[1:])


@lowers("MaxPool", "AvgPool", accepts=_needs_no_indices)
def pool(trace: Trace, node: Node, x: Tensor) -> list[Tensor]:
    window = slides(x.shape[2:], node.attributes["kernel"], node.attributes)

    def spans(kernel: Kernel, at: Index) -> list[Span]:
        return [slide.span(kernel, each) for slide, each in zip(window, at, strict=True)]

    # As on the CPU plugin, a window's overhang past the end counts only if the pool has padding.
    counts_padding = not node.attributes.get("exclude-pad") and any(s.before or s.after for s in window)
    divisor = math.prod(node.attributes["kernel"]) if counts_padding else None
    return _pooled(trace, node, x, [slide.outputs for slide in window], spans, divisor)


@lowers("AdaptiveMaxPool", "AdaptiveAvgPool", host_inputs=[1], accepts=_needs_no_indices)
def adaptive_pool(trace: Trace, node: Node, x: Tensor, target: Known) -> list[Tensor]:
    """Output o of n covers floor(o * size / n) up to ceil((o + 1) * size / n)."""
    sizes, outputs = x.shape[2:], target.numbers()
    if len(outputs) != len(sizes) or min(*sizes, *outputs) < 1:
        raise InputError(f"{list(sizes)} cannot be pooled to {outputs}")

    def span(kernel: Kernel, at: Operand, size: int, count: int) -> Span:
        start = kernel.let("extent", "(long){} * {} / {}", at, size, count)
        end = "((long)({0} + 1) * {1} + {2} - 1) / {2}"
        return Span(start, kernel.let("extent", end + " - {3}", at, size, count, start))

    def spans(kernel: Kernel, at: Index) -> list[Span]:
        return [span(kernel, *each) for each in zip(at, sizes, outputs, strict=True)]

    return _pooled(trace, node, x, outputs, spans)


def _pooled(
    trace: Trace, node: Node, x: Tensor, outputs: Sequence[int], spans: Spans, divisor: int | None = None
) -> list[Tensor]:
    """Without a `divisor`, a mean is that of the elements within x. Of none, it is 0."""
    x = trace.store(x) if x.has_statistic else x

    def read(kernel: Kernel, index: Index) -> Code:
        def element(positions: Index, taps: Index) -> Code:
            return kernel.read(x, [*index[:2], *positions])

        window = spans(kernel, index[2:])
        count = kernel.let("extent", " * ".join("{}" for _ in window), *(span.length for span in window))
        if "Max" in node.type:
            start = kernel.let("float", "{} ? -INFINITY : -FLT_MAX", count)  # the second as in OpenVINO
            return fold_spans(kernel, index, window, "float", start, "fmax({0}, {1})", element)
        total = fold_spans(kernel, index, window, "float", 0, "{0} + {1}", element)
        return kernel.let("float", "{} / MAX({}, 1)", total, divisor or count)

    pooled = Computed(node.outputs[0].settle((*x.shape[:2], *outputs)), x.dtype, read, x)
    pooled.channels_last = x.channels_last
    return [trace.store(pooled), *(filled(0, unread.dtype, pooled.shape) for unread in node.outputs[1:])]
