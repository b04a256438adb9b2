"""Rearranging tensors without moving data: a view gets new strides, an expression a new index."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pagedcl.errors import InputError
from pagedcl.lowering.elements import C_TYPES
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.lengths import Length, Shape, contiguous_strides, is_fixed, same
from pagedcl.lowering.tensors import Computed, Reshaped, Tensor, View


class Walk(NamedTuple):
    """An axis of the source is read at `start + step * index[axis]`."""

    axis: int
    start: int = 0
    step: int = 1


def remap(x: Tensor, shape: Sequence[int], walks: Sequence[Walk]) -> Tensor:
    """A tensor of this shape that reads x by one walk for each axis of x."""
    x = x.stored or x
    if isinstance(x, View):
        strides = [0] * len(shape)
        for walk, stride in zip(walks, x.strides, strict=True):
            strides[walk.axis] = walk.step * stride
        offset = x.offset + sum(walk.start * stride for walk, stride in zip(walks, x.strides, strict=True))
        return x.restrided(shape, strides, offset)

    def read(kernel: Kernel, index: Index) -> Code:
        return kernel.read(x, [kernel.position([index[axis]], [step], start) for axis, start, step in walks])

    return Computed(shape, x.dtype, read, x)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise InputError(f"{list(order)} is not an order of {x.rank} axes")
    if list(order) == sorted(order):
        return x
    shape = [x.shape[axis] for axis in order]
    moved = [axis for axis in order if not is_fixed(x.shape[axis], 1)]
    if isinstance(x, Computed) and moved == sorted(moved):  # its reader can then see what it is
        return reshape(x, shape)
    return remap(x, shape, [Walk(order.index(axis)) for axis in range(x.rank)])


def channels_first(x: Tensor) -> Tensor:
    """[batch, ..., channels] as [batch, channels, ...], which is best stored in the order that it had."""
    moved = transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
    moved.channels_last = True
    return moved


def narrow(x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """`length` elements along one axis."""
    walks = [Walk(axis, start, step) if each == axis else Walk(each) for each in range(x.rank)]
    return remap(x, replaced(x.shape, axis, length), walks)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """By numpy's rules."""
    extra = len(shape) - x.rank
    if extra < 0 or any(size not in (1, wanted) for size, wanted in zip(x.shape, shape[extra:], strict=True)):
        raise InputError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    if not extra and all(map(same, x.shape, shape)):
        return x
    walks = []
    for axis, size in enumerate(x.shape, extra):
        may_repeat = isinstance(size, Length) and size is not shape[axis]
        walks.append(Walk(axis, step=Length(size != 1) if may_repeat else int(not is_fixed(size, 1))))
    return remap(x, shape, walks)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        candidates = [size for size in sizes if not is_fixed(size, 1)] or [1]
        values = {int(size) for size in candidates} - {1}
        if len(values) > 1:
            raise InputError(f"the shapes {' and '.join(str(list(each)) for each in shapes)} do not match")
        if fixed := [size for size in candidates if not isinstance(size, Length)]:
            result.append(fixed[0])
        elif all(size is candidates[0] for size in candidates):
            result.append(candidates[0])
        else:
            result.append(Length(values.pop() if values else 1))
    return tuple(reversed(result))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if math.prod(shape) != x.size:
        raise InputError(f"the shape {list(x.shape)} cannot be reshaped to {list(shape)}")
    x = x.stored or x
    if isinstance(x, Reshaped):
        x = x.source.stored or x.source
    if len(shape) == x.rank and all(map(same, x.shape, shape)):
        return x
    groups = _axis_groups(x.shape, shape)
    if isinstance(x, View) and all(is_dense(x, old) for old, _ in groups):
        strides = [0] * len(shape)
        for old, new in groups:
            for axis, stride in zip(new, contiguous_strides([shape[axis] for axis in new]), strict=True):
                strides[axis] = stride * (x.strides[old[-1]] if old else 1)
        return x.restrided(shape, strides, x.offset)

    def read(kernel: Kernel, index: Index) -> Code:
        source: list[Operand] = [0] * x.rank
        for old, new in groups:
            flat = kernel.position([index[axis] for axis in new], contiguous_strides([shape[a] for a in new]))
            for axis, at in zip(old, kernel.unravel(flat, [x.shape[axis] for axis in old]), strict=True):
                source[axis] = at
        return kernel.read(x, source)

    return Reshaped(x, shape, read)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    if len({replaced(part.shape, axis, 0) for part in parts if part.size}) > 1:
        raise InputError(f"the shapes {' and '.join(str(list(p.shape)) for p in parts)} cannot be joined")
    # Lengths come from the last part: a state that is still empty may not have the batch's size yet.
    model = next((part for part in reversed(parts) if part.size), parts[-1])
    if any(part.shape[axis] and not part.size for part in parts) and model.size:
        raise InputError(f"an empty tensor cannot be joined to one of shape {list(model.shape)}")
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))
    shape = [
        next((size for size in sizes if is_fixed(size, int(value))), Length(value))
        for value, *sizes in zip(model.shape, *(part.shape for part in parts), strict=True)
    ]

    def read(kernel: Kernel, index: Index) -> Code:
        def read_part(part: Tensor, at: Code) -> Code:
            return kernel.read(part, replaced(index, axis, at))

        ranges = [
            (begin, end, partial(read_part, part))
            for begin, end, part in zip([0, *ends], ends, parts, strict=False)
            if not is_fixed(part.shape[axis], 0)
        ]
        return kernel.choose(index, index[axis], C_TYPES[first.dtype], ranges)

    return Computed(replaced(shape, axis, ends[-1]), first.dtype, read, *parts)


def is_dense(view: View, axes: Sequence[int]) -> bool:
    """Whether these axes, outermost first, can be walked as one."""
    axes = [axis for axis in axes if not is_fixed(view.shape[axis], 1)]
    for outer, inner in itertools.pairwise(axes):
        stride, span = view.strides[outer], view.strides[inner] * view.shape[inner]
        if stride != span or type(stride) is not type(span):
            return False
    return True


def is_contiguous(view: View) -> bool:
    axes = [axis for axis, size in enumerate(view.shape) if not is_fixed(size, 1)]
    return not axes or (is_fixed(view.strides[axes[-1]], 1) and is_dense(view, axes))


def replaced(items: Sequence, position: int, item: object) -> tuple:
    return (*items[:position], item, *items[position + 1 :])


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"there is no axis {axis} in a tensor of rank {rank}")
    return int(axis) % rank


def _axis_groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Pairs runs of old and new axes that hold the same elements in every run. Axes of 1 are left out."""
    old, new = ([axis for axis, size in enumerate(each) if not is_fixed(size, 1)] for each in (before, after))
    groups = []
    while old and new and same(before[old[0]], after[new[0]]):
        groups.append(([old.pop(0)], [new.pop(0)]))
    taken_old = taken_new = 1
    while taken_old <= len(old) and taken_new <= len(new):
        old_size = math.prod(before[axis] for axis in old[-taken_old:])
        new_size = math.prod(after[axis] for axis in new[-taken_new:])
        if same(old_size, new_size):
            groups.append((old[-taken_old:], new[-taken_new:]))
            old, new, taken_old, taken_new = old[:-taken_old], new[:-taken_new], 1, 1
        elif isinstance(old_size, Length) or isinstance(new_size, Length):
            break
        elif old_size < new_size:
            taken_old += 1
        else:
            taken_new += 1
    return [*groups, (old, new)]
