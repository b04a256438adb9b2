"""Turns expressions into one kernel that stores them all.

Each output has its own range of work-items. Usually one computes an element. An output that holds
statistics of its rows (a norm, a softmax) goes row by row instead, and on a GPU a work-group shares a row.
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
        group = _group_size(
            [each.value for each, rows in zip(assignments, by_rows, strict=True) if rows], caps
        )
        kernel = Kernel(group if caps.is_gpu else 1, store)
        groups, worthwhile = 0, []
        for assignment, rows in zip(assignments, by_rows, strict=True):
            groups += _write_section(kernel, assignment, rows, groups, group)
            worthwhile.append(kernel.took_statistic)
        if worthwhile == by_rows:
            return FusedKernel(*kernel.finish(groups * group), groups * group, group)
        by_rows = worthwhile


def _group_size(by_rows: list[Tensor], caps: Capabilities) -> int:
    """A power of two, and no wider than the rows that it shares."""
    size = _LARGEST_GROUP
    if by_rows:
        widths = [tensor.shape[-1] for tensor in by_rows]
        widest = max(size if isinstance(width, Length) or width == 1 else width for width in widths)
        size = min(size, max(widest, _SMALLEST_GROUP)) if caps.is_gpu else _SMALLEST_GROUP
    return 1 << min(size, caps.max_work_group).bit_length() - 1


def _write_section(
    kernel: Kernel, assignment: Assignment, by_rows: bool, first_group: int, group: int
) -> int:
    """Returns the number of work-groups that it takes."""
    target, value, place = assignment
    kernel.begin_section(by_rows)
    outer = value.shape[:-1] if by_rows else value.shape
    count = math.prod(outer)
    shared = by_rows and kernel.lanes > 1
    unit = "(extent)get_group_id(0) - {}" if shared else "(extent)get_global_id(0) - {}"
    unit = unit.format(kernel.text(first_group if shared else first_group * group))
    index = kernel.unravel(kernel.let("extent", unit), outer)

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
    kernel.top.close(f"if ({unit} >= 0 && {unit} < {kernel.text(count)})")
    groups = int(count) if shared else -(-int(count) // group)
    return Length(groups) if isinstance(count, Length) else groups
