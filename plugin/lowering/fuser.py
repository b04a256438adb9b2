"""Turns expressions into one kernel that stores them all.

Each output has its own range of work-items. Usually one computes an element. An output that holds
statistics of its rows (a norm, a softmax) goes row by row instead, and on a GPU some lanes share a row.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.lowering.kernel import BARRIER, Code, Index, Kernel, Scope
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.tensors import Storage, Tensor, View

_LARGEST_GROUP = 256
_SMALLEST_GROUP = 32
_GROUP_OF_SHORT_ROWS = 128  # a GPU starts small work-groups more slowly than it runs them
_LANE_ELEMENTS = 4  # of a short row. More lanes would spend their time adding up.


class Assignment(NamedTuple):
    """target[index] = value[index], or target[place(index)] where that is in bounds."""

    target: View
    value: Tensor
    place: Callable[[Kernel, Index], Index] | None = None


class FusedKernel(NamedTuple):
    source: str
    arguments: list[Storage | np.generic]
    work_items: int
    group_size: int


def fuse(
    assignments: Sequence[Assignment], caps: Capabilities, store: Callable[[Tensor], View]
) -> FusedKernel:
    """`store` computes, in a kernel before this one, any statistic that cannot be computed in passing."""
    by_rows = [each.value.has_statistic and each.value.rank > 0 and not each.place for each in assignments]
    while True:
        lanes, group = _divide(
            [each.value for each, rows in zip(assignments, by_rows, strict=True) if rows], caps
        )
        kernel = Kernel(lanes, group, store)
        groups, worthwhile = 0, []
        for assignment, rows in zip(assignments, by_rows, strict=True):
            groups += _write_section(kernel, assignment, rows, groups)
            worthwhile.append(kernel.took_statistic)
        if worthwhile == by_rows:
            return FusedKernel(*kernel.finish(groups * group), groups * group, group)
        by_rows = worthwhile


def _divide(by_rows: list[Tensor], caps: Capabilities) -> tuple[int, int]:
    """The work-items of a row and of a work-group. Both are powers of two."""
    most = _power_of_two_within(min(_LARGEST_GROUP, caps.max_work_group))
    if not by_rows:
        return 1, most
    if not caps.is_gpu:
        return 1, min(_SMALLEST_GROUP, most)
    widths = [tensor.shape[-1] for tensor in by_rows]
    if any(isinstance(width, Length) or width == 1 for width in widths):
        return most, most
    lanes = min(_power_of_two_within(max(max(widths) // _LANE_ELEMENTS, _SMALLEST_GROUP)), most)
    return lanes, min(max(lanes, _GROUP_OF_SHORT_ROWS), most)


def _power_of_two_within(count: int) -> int:
    return 1 << count.bit_length() - 1


def _write_section(kernel: Kernel, assignment: Assignment, by_rows: bool, first_group: int) -> int:
    """Returns the number of work-groups that it takes."""
    target, value, place = assignment
    kernel.begin_section(by_rows)
    outer = value.shape[:-1] if by_rows else value.shape
    count = math.prod(outer)
    shared = by_rows and kernel.lanes > 1
    share = kernel.lanes if shared else 1
    units = kernel.group // share  # rows or elements of one work-group
    first, end = kernel.text(first_group * units), kernel.text(count)
    own = f"(extent)(get_global_id(0) / {share}) - {first}"
    # A whole work-group must reach the barriers, so lanes past the last row repeat it.
    guard = f"(extent)get_group_id(0) * {units} - {first}" if shared else own
    index = kernel.unravel(kernel.let("extent", f"MIN({own}, {end} - 1)" if shared else own), outer)

    def store_column(column: Code) -> None:
        kernel.store(column.scope, target, [*index, column], kernel.read(value, [*index, column]))

    if by_rows:
        kernel.loop(kernel.top, value.shape[-1], store_column, shared=True)
    elif place is None:
        kernel.store(kernel.top, target, index, kernel.read(value, index))
    else:
        destination, guarded = place(kernel, index), Scope(kernel.top)
        kernel.store(guarded, target, destination, kernel.read(value, index))
        bounds = zip(map(kernel.text, destination), map(kernel.text, target.shape), strict=True)
        guarded.close(f"if ({' && '.join(f'{at} >= 0 && {at} < {size}' for at, size in bounds)})")
    if shared:  # PoCL miscompiles a branch that holds barriers unless it also ends with one
        kernel.top.lines.append(BARRIER)
    kernel.top.close(f"if ({guard} >= 0 && {guard} < {end})")
    groups = -(-int(count) // units)
    return Length(groups) if isinstance(count, Length) else groups
