"""Which layers lie in strips (layout.cl), and how subgroups divide them."""

from dataclasses import dataclass

from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.linear.tiling import MAX_GEMV_ROWS, LinearProblem
from pagedcl.cl_kernels.pieces import PieceFormat, ceil_div

STRIP = 32  # columns
DEPTH_MULTIPLE = 64
MAX_WORK_GROUP = 256
_LEAST_DEPTH = 256  # of a subgroup's share: a shorter one is mostly its start and its end
_LEAST_GEMV_SUBGROUPS = 4  # a core runs fewer work-groups than threads
_WORK_GROUP_ROWS = 128


@dataclass(frozen=True)
class StripTiling:
    """No field is named like one of GemmTiling's or GemvTiling's: what was tuned for those is passed over."""

    subgroup_rows: int
    prefetch_steps: int
    row_subgroups: int = 1
    column_subgroups: int = 1
    depth_subgroups: int = 1

    @property
    def subgroups(self) -> int:
        return self.row_subgroups * self.column_subgroups * self.depth_subgroups


def strip_lanes(target: Target, format: PieceFormat) -> int:
    """The lanes that such weights are packed for, or 0 if they lie in panels.

    f32 stays with the tile layer, and so does `subgroups-intel`: a GPU that fails here steps down to it.
    """
    backend = target.backend.for_operand(format.operand)
    return backend.lanes if backend.family == "xmx" or backend.lanes == 8 else 0


def most_subgroup_rows(target: Target) -> int:
    """With XMX, their sums take 128 registers."""
    return 4 * target.backend.lanes if target.backend.family == "xmx" else 8


def needs_large_registers(target: Target, subgroup_rows: int) -> bool:
    """Whether the sums take 64 registers or more. A thread then gets 256, and half as many threads run."""
    return subgroup_rows >= 2 * target.backend.lanes


def choose_strips(target: Target, problem: LinearProblem) -> StripTiling:
    """Subgroups divide the depth until there is one for each of the GPU's threads."""
    rows, strips = problem.rows, ceil_div(problem.stacked, STRIP)
    subgroup_rows = min(_power_of_two(rows), most_subgroup_rows(target))
    row_blocks = ceil_div(rows, subgroup_rows)
    threads = target.caps.compute_units * (4 if needs_large_registers(target, subgroup_rows) else 8)
    room = min(MAX_WORK_GROUP, target.caps.max_work_group) // target.backend.lanes
    wanted = max(ceil_div(threads, row_blocks * strips), _LEAST_GEMV_SUBGROUPS * (rows <= MAX_GEMV_ROWS))
    depth_subgroups = min(_power_of_two(min(wanted, ceil_div(problem.inputs, _LEAST_DEPTH))), room)
    if rows <= MAX_GEMV_ROWS:
        return StripTiling(subgroup_rows, 1, depth_subgroups=depth_subgroups)
    # A smaller work-group would take as much local memory, and so leave threads idle.
    room //= depth_subgroups
    row_subgroups = min(_power_of_two(row_blocks), _WORK_GROUP_ROWS // subgroup_rows, room)
    column_subgroups = min(_power_of_two(strips), room // row_subgroups)
    return StripTiling(subgroup_rows, 3, row_subgroups, column_subgroups, depth_subgroups)


def is_allowed(target: Target, problem: LinearProblem, tiling: StripTiling) -> bool:
    """Whether the kernel's text allows the tiling, and the device has room for it."""
    if problem.rows <= MAX_GEMV_ROWS:
        has_the_rows = tiling.subgroup_rows == _power_of_two(problem.rows)
        allowed = has_the_rows and tiling.subgroups == tiling.depth_subgroups
    else:
        allowed = 8 <= tiling.subgroup_rows <= most_subgroup_rows(target)
    most = min(MAX_WORK_GROUP, target.caps.max_work_group)
    return allowed and 0 < tiling.subgroups * target.backend.lanes <= most and tiling.prefetch_steps <= 16


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
