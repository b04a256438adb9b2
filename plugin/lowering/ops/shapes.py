"""Ops that rearrange elements, or whose shapes come from the values of their inputs."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import openvino as ov

from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.elements import C_TYPES, is_float, wrapping
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.lengths import Length, is_fixed, like
from pagedcl.lowering.movement import normal_axis, replaced
from pagedcl.lowering.nodes import EVERY, Node, lowers
from pagedcl.lowering.ops.elementwise import expand, filled
from pagedcl.lowering.tensors import Computed, Known, Tensor
from pagedcl.lowering.trace import MOST_COMPLEXITY, Trace
from pagedcl.transformations.evaluate import NUMPY_TYPES

_AFTER_DATA = EVERY[1:]
_LONGEST_STEP = 2**24
# Where padding finds the element for position `at` of an axis of size {2}.
_PADDED_POSITIONS = {
    "edge": "MIN(MAX(at, 0), {2} - 1)",
    "reflect": "at < 0 ? -at : at < {2} ? at : 2 * {2} - 2 - at",
    "symmetric": "at < 0 ? -1 - at : at < {2} ? at : 2 * {2} - 1 - at",
}


@lowers("ShapeOf")
def shape_of(trace: Trace, node: Node, x: Tensor) -> Tensor:
    constant = not any(isinstance(size, Length) for size in x.shape)
    return Known(ov.Tensor(np.array(x.shape, NUMPY_TYPES[node.dtype])), [x.rank], constant)


@lowers("Identity", moves=[0])
def identity(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return x


@lowers("Reshape", host_inputs=[1], moves=[0])
def reshape(trace: Trace, node: Node, x: Tensor, target: Known) -> Tensor:
    shape = target.numbers()
    if node.attributes["special_zero"]:
        shape = [x.shape[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(shape)]
    if -1 in shape:
        axis = shape.index(-1)
        # Sizes that are copied cancel, so that even an empty tensor has one answer.
        kept = [a for a in range(min(x.rank, len(shape))) if a != axis and shape[a] is x.shape[a]]
        before = math.prod(size for a, size in enumerate(x.shape) if a not in kept)
        others = math.prod(size for a, size in enumerate(shape) if a != axis and a not in kept)
        shape[axis] = like(before // others if others else 0, before, others)
    return movement.reshape(x, node.outputs[0].settle(_not_negative(shape)))


@lowers("Squeeze", host_inputs=[1], moves=[0])
def squeeze(trace: Trace, node: Node, x: Tensor, axes: Known | None = None) -> Tensor:
    chosen = [normal_axis(axis, x.rank or 1) for axis in (axes.numbers() if axes else [])] or range(x.rank)
    shape = [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen]
    if (promised := node.outputs[0].dims) is not None and len(promised) != len(shape):
        raise InputError(f"the shape {list(x.shape)} cannot lose the axes {list(chosen)}")
    return movement.reshape(x, shape)


@lowers("Unsqueeze", host_inputs=[1], moves=[0])
def unsqueeze(trace: Trace, node: Node, x: Tensor, axes: Known) -> Tensor:
    shape, rank = list(x.shape), x.rank + len(set(axes.numbers()))
    for axis in sorted({normal_axis(axis, rank) for axis in axes.numbers()}):
        shape.insert(axis, 1)
    return movement.reshape(x, shape)


@lowers("Transpose", host_inputs=[1], moves=[0])
def transpose(trace: Trace, node: Node, x: Tensor, order: Known) -> Tensor:
    axes = [normal_axis(axis, x.rank) for axis in order.numbers()]
    return movement.transpose(x, axes or list(reversed(range(x.rank))))


@lowers("Broadcast", host_inputs=_AFTER_DATA, moves=[0], accepts=lambda op: _mode(op) != "pdpd")
def broadcast(trace: Trace, node: Node, x: Tensor, target: Known, mapping: Known | None = None) -> Tensor:
    shape = tuple(_not_negative(target.numbers()))
    mode = node.attributes["mode"].lower()
    if mode == "bidirectional":
        shape = movement.broadcast_shapes(x.shape, shape)
    elif mode in ("explicit", "none") and mapping:
        axes = mapping.numbers()
        if len(axes) != x.rank or axes != [axis for axis in range(len(shape)) if axis in axes]:
            raise InputError(f"{axes} does not place {x.rank} axes in order among {len(shape)}")
        sizes = dict(zip(axes, x.shape, strict=True))
        x = movement.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return expand(trace, x, node.outputs[0].settle(shape))


@lowers("Tile", host_inputs=[1], moves=[0])
def tile(trace: Trace, node: Node, x: Tensor, counts: Known) -> Tensor:
    repeats = [1] * (x.rank - int(counts.size)) + [like(max(count, 0), count) for count in counts.numbers()]
    pairs = list(zip(repeats, [1] * (len(repeats) - x.rank) + list(x.shape), strict=True))
    spread = movement.reshape(x, [each for _, size in pairs for each in (1, size)])
    repeated = expand(trace, spread, list(itertools.chain(*pairs)))
    return movement.reshape(repeated, [count * size for count, size in pairs])


@lowers("Slice", host_inputs=_AFTER_DATA, moves=[0])
def slice_axes(
    trace: Trace, node: Node, x: Tensor, starts: Known, stops: Known, steps: Known, axes: Known | None = None
) -> Tensor:
    chosen = axes.numbers() if axes else range(starts.size)
    for axis, *bounds in _entries(chosen, starts.numbers(), stops.numbers(), steps.numbers()):
        x = _slice(x, normal_axis(axis, x.rank), *bounds)
    return x


@lowers("StridedSlice", host_inputs=_AFTER_DATA, moves=[0])
def strided_slice(
    trace: Trace, node: Node, x: Tensor, begins: Known, ends: Known, steps: Known | None = None
) -> Tensor:
    def marked(mask: str) -> list[int]:
        return [entry for entry, bit in enumerate(node.attributes[mask + "_mask"]) if bit]

    entries = _entries(begins.numbers(), ends.numbers(), steps.numbers() if steps else [1] * int(ends.size))
    axis = 0
    for entry, (begin, end, step) in enumerate(entries):
        if entry in marked("ellipsis"):
            axis = x.rank - sum(later not in marked("new_axis") for later in range(entry + 1, begins.size))
        elif entry in marked("new_axis"):
            x, axis = movement.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])), axis + 1
        elif axis >= x.rank:
            raise InputError(f"there are more slices than the shape {list(x.shape)} has axes")
        elif entry in marked("shrink_axis"):
            begin = 0 if entry in marked("begin") else begin
            if not -x.shape[axis] <= begin < x.shape[axis]:
                raise InputError(f"{begin} is outside an axis of size {x.shape[axis]}")
            x = movement.narrow(x, axis, begin + x.shape[axis] if begin < 0 else begin, 1)
            x = movement.reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :]))
        else:
            start, stop = None if entry in marked("begin") else begin, None if entry in marked("end") else end
            x, axis = _slice(x, axis, start, stop, step), axis + 1
    return x


@lowers("Split", "VariadicSplit", host_inputs=_AFTER_DATA, moves=[0])
def split(trace: Trace, node: Node, x: Tensor, along: Known, lengths: Known | None = None) -> list[Tensor]:
    axis, count = normal_axis(along.numbers()[0], x.rank), len(node.outputs)
    sizes = lengths.numbers() if lengths else [like(x.shape[axis] // count, x.shape[axis])] * count
    sizes = _not_negative([x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])
    if sum(sizes) != x.shape[axis]:
        raise InputError(f"an axis of size {x.shape[axis]} does not split into {sizes}")
    if x.has_statistic:
        x = trace.store(x)
    starts = itertools.accumulate(sizes, initial=0)
    return [movement.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("Concat", moves=EVERY)
def concat(trace: Trace, node: Node, *parts: Tensor) -> Tensor:
    axis = normal_axis(node.attributes["axis"], parts[0].rank)
    if len(parts) > 2 and sum(part.complexity + 1 for part in parts) > MOST_COMPLEXITY:
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        parts = tuple(trace.store(concat(trace, node, *half)) for half in halves)
    return movement.concatenate(parts, axis)


@lowers("Pad", host_inputs=[1, 2])
def pad(
    trace: Trace, node: Node, x: Tensor, begins: Known, ends: Known, fill: Tensor | None = None
) -> Tensor:
    mode = _mode(node.op, "pad_mode")
    fill = movement.reshape(fill, ()) if fill else filled(0, x.dtype)
    for axis, before, after in _entries(range(x.rank), begins.numbers(), ends.numbers()):
        if is_fixed(before, 0) and is_fixed(after, 0):
            continue
        left, right = like(max(before, 0), before), like(max(after, 0), after)
        [size] = _not_negative([x.shape[axis] + before + after])
        if mode != "constant":
            x = _repeating_pad(x, axis, before, size, mode)
            continue
        sides = [movement.broadcast(fill, replaced(x.shape, axis, width)) for width in (left, right)]
        padded = movement.concatenate([sides[0], x, sides[1]], axis)
        x = movement.narrow(padded, axis, left - before, size)  # negative pads crop
    return x


def _repeating_pad(x: Tensor, axis: int, before: int, size: int, mode: str) -> Tensor:
    length = x.shape[axis]
    widest = max(before, size - length - before)
    if widest > {"edge": widest if length else 0, "reflect": max(length - 1, 0), "symmetric": length}[mode]:
        raise InputError(f"an axis of size {length} is too short for {mode} padding of {widest}")
    return _reindexed(x, axis, size, _PADDED_POSITIONS[mode].replace("at", "({0} - {1})"), before, length)


@lowers("Roll", host_inputs=_AFTER_DATA, moves=[0])
def roll(trace: Trace, node: Node, x: Tensor, shifts: Known, axes: Known) -> Tensor:
    amounts = shifts.numbers() * (int(axes.size) if shifts.size == 1 else 1)
    for axis, shift in _entries([normal_axis(axis, x.rank) for axis in axes.numbers()], amounts):
        size = x.shape[axis]
        x = _reindexed(x, axis, size, "({0} + {1}) % {2}", like(-shift % (size or 1), shift, size), size)
    return x


def _reindexed(x: Tensor, axis: int, size: int, position: str, *numbers: int) -> Tensor:
    """Along the axis, element {0} is that of x at `position`, a template of it and the numbers."""

    def read(kernel: Kernel, index: Index) -> Code:
        return kernel.read(x, replaced(index, axis, kernel.let("extent", position, index[axis], *numbers)))

    return Computed(replaced(x.shape, axis, size), x.dtype, read, x)


@lowers("Range", host_inputs=EVERY)
def arange(trace: Trace, node: Node, *bounds: Known) -> Tensor:
    start, stop, step = values = [bound.array.item() for bound in bounds]
    if not all(map(math.isfinite, values)):
        raise InputError(f"the bounds {values} are not all finite")
    if not is_float(node.dtype):
        start, stop, step = map(int, values)
    if step == 0:
        raise InputError("the step is zero")
    constant = all(bound.constant for bound in bounds)
    if not is_float(node.dtype):
        count = -((start - stop) // step)
        start, step = (np.uint64(each % 2**64).astype(NUMPY_TYPES[node.dtype]) for each in (start, step))
    elif constant or node.outputs[0].dims != (None,):  # OpenVINO counts in f64 when it reads the model,
        count = _steps_between(np.float64(start), np.float64(stop), np.float64(step))
    else:  # and its CPU plugin in f32 when it runs it: from 0 to 0.3 by 0.1 is four elements, or three
        count = _steps_between(np.float32(start), np.float32(stop), np.float32(step))

    def read(kernel: Kernel, index: Index) -> Code:
        first, gap = kernel.scalar(node.dtype, start), kernel.scalar(node.dtype, step)
        return kernel.let(C_TYPES[node.dtype], wrapping("{} + {} * {}", node.dtype), first, index[0], gap)

    return Computed([max(0, count) if constant else Length(max(0, count))], node.dtype, read, *bounds)


def _steps_between(start: np.floating, stop: np.floating, step: np.floating) -> int:
    with np.errstate(all="ignore"):
        steps = max(float((stop - start) / step), 0)
    if not math.isfinite(steps):
        raise InputError(f"there are too many steps of {step} from {start} to {stop}")
    return math.ceil(steps)


def _slice(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    if step == 0:
        raise InputError("the step is zero")
    size = x.shape[axis]
    # Unlike in Python, a backward slice that starts before the first element takes that one.
    chosen = range(int(size))[start if start is None else max(start, -size) : stop : step]
    if abs(step) > max(size, _LONGEST_STEP):  # it is never taken, and would overflow as a stride
        step = like(1, step)
    first = like(max(chosen.start, 0), size, start)
    if is_fixed(step, 1) and (start is None or is_fixed(start, 0)):
        first = 0
        if stop is None or (type(stop) is int and stop >= 2**31 - 1):
            return x
    return movement.narrow(x, axis, first, like(len(chosen), size, start, stop, step), step)


def _entries(*columns: Sequence[int]) -> list[tuple[int, ...]]:
    if len(set(map(len, columns))) > 1:
        raise InputError(f"the lists {' and '.join(str(list(each)) for each in columns)} differ in length")
    return list(zip(*columns, strict=True))


def _not_negative(sizes: list[int]) -> list[int]:
    if any(size < 0 for size in sizes):
        raise InputError(f"the sizes {sizes} include a negative one")
    return sizes


def _mode(op: ov.Node, attribute: str = "mode") -> str:
    return op.get_attributes()[attribute].lower()
