"""The windows that convolutions and pools slide over the last axes of [batch, channels, ...]."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pagedcl.errors import InputError
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.lengths import like


class Span(NamedTuple):
    """The part of one window that lies within an axis: `length` elements from `start`, `step` apart."""

    start: Operand
    length: Operand
    step: int = 1
    first_tap: Operand = 0


class Slide(NamedTuple):
    """Along one axis, tap t of output o reads position o * stride + t * dilation - before."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    def position(self, kernel: Kernel, output: Operand, tap: Operand) -> Operand:
        return kernel.position([output, tap], [self.stride, self.dilation], -self.before)

    def span(self, kernel: Kernel, output: Operand) -> Span:
        origin = self.position(kernel, output, 0)
        below = "MIN((MAX({0} - ({1}), 0) + {2} - 1) / {2}, {3})"  # the taps before a bound
        first, end = (
            kernel.let("extent", below, at, origin, self.dilation, self.taps) for at in (0, self.size)
        )
        count = kernel.let("extent", "{} - {}", end, first)
        return Span(self.position(kernel, output, first), count, self.dilation, first)


def slides(sizes: Sequence[int], taps: Sequence[int], attributes: Mapping[str, Any]) -> list[Slide]:
    """One for each spatial axis, from the attributes that OpenVINO's convolutions and pools share."""
    auto_pad, rounding = attributes["auto_pad"].lower(), attributes.get("rounding_type", "floor").lower()
    dilations, result = attributes.get("dilations") or [1] * len(taps), []
    if len(sizes) != len(taps):
        raise InputError(f"a window of {len(taps)} axes cannot slide over {list(sizes)}")
    for axis, (size, stride, dilation) in enumerate(
        zip(sizes, attributes["strides"], dilations, strict=True)
    ):
        reach, before, after = (taps[axis] - 1) * dilation + 1, 0, 0
        if auto_pad.startswith("same"):  # enough padding for ceil(size / stride) outputs
            padding = max((size - 1) // stride * stride + reach - size, 0)
            before = padding // 2 if auto_pad == "same_upper" else padding - padding // 2
            before, after = (each if reach == 1 else like(each, size) for each in (before, padding - before))
        elif auto_pad != "valid":
            before, after = (
                (attributes[name] or [0] * len(taps))[axis] for name in ("pads_begin", "pads_end")
            )
        room = size + before + after - reach
        if room < 0:
            raise InputError(f"a window of {reach} is larger than an axis of {size + before + after}")
        outputs = 1 + (room // stride if rounding == "floor" else -(-room // stride))
        if rounding == "ceil_torch" and (outputs - 1) * stride >= size + before:  # it starts in the padding
            outputs -= 1
        result.append(Slide(size, taps[axis], stride, dilation, before, after, like(outputs, size)))
    return result


def fold_spans(
    kernel: Kernel,
    index: Index,
    spans: Sequence[Span],
    ctype: str,
    start: Operand,
    combine: str,
    term: Callable[[Index, Index], Code],
) -> Code:
    """Combine term(positions, taps) over a window. It may depend on `index` as well."""

    def fold_from(positions: Index, taps: Index) -> Code:
        if len(positions) == len(spans):
            return term(positions, taps)
        span = spans[len(positions)]

        def inner(counter: Code) -> Code:
            position = kernel.position([span.start, counter], [1, span.step])
            return fold_from(
                [*positions, position], [*taps, kernel.position([span.first_tap, counter], [1, 1])]
            )

        return kernel.fold([*index, *positions], span.length, ctype, start, combine, inner)

    return fold_from([], [])
