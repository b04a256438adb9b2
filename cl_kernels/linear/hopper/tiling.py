"""How gemm.cl divides a linear layer among Hopper's work-groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.linear.tiling import LinearProblem
from pagedcl.cl_kernels.pieces import ceil_div

COLUMNS = 128
WORK_GROUP = 384
ROWS = (16, 32, 64, 96, 128, 160, 192, 256)
_MOST_PARTS = 8
_MOST_STAGES = 8
_TABLE_COPIES = 32
_OTHER_BYTES = 20 << 10  # of workspace.cl's Workspace: its sums and signals


@dataclass(frozen=True)
class HopperTiling:
    rows: int
    depth: int
    parts: int = 1  # work-groups that share a block's depth

    @property
    def subgroups(self) -> int:
        return WORK_GROUP // 32

    def blocks(self, problem: LinearProblem) -> int:
        return ceil_div(problem.rows, self.rows) * ceil_div(problem.stacked, COLUMNS)

    def defines(self, caps: Capabilities, problem: LinearProblem) -> Defines:
        """The ring has as many stages as fit."""
        format = problem.format
        scale_depth = math.gcd(format.scale_span(problem.group_size), self.depth)
        scales = 4 * format.quantised * self.depth // scale_depth
        stage = 2 * self.rows * self.depth + COLUMNS * (2 * self.depth // format.pack + scales)
        room = caps.local_memory - _OTHER_BYTES - _TABLE_COPIES * format.table_bytes
        return {
            "ROWS": self.rows,
            "DEPTH": self.depth,
            "RING": min(room // stage, _MOST_STAGES),
            "SCALE_DEPTH": scale_depth,
            "TABLE_COPIES": _TABLE_COPIES,
            "WORK_GROUP": WORK_GROUP,
        }


def with_rows(problem: LinearProblem, rows: int, parts: int = 1) -> HopperTiling:
    """A stage costs the same waits whatever its size, so it is as deep as leaves room for four."""
    depth_bytes = 2 * rows + 2 * COLUMNS // problem.format.pack
    return HopperTiling(
        rows, next((each for each in (256, 128) if each * depth_bytes <= 48 << 10), 64), parts
    )


def tilings_for(caps: Capabilities, problem: LinearProblem) -> Iterator[HopperTiling]:
    """Each part needs a step, and a core of its own."""
    for rows in ROWS:
        whole = with_rows(problem, rows)
        most = min(caps.cores // whole.blocks(problem), ceil_div(problem.inputs, whole.depth), _MOST_PARTS)
        yield from (with_rows(problem, rows, parts) for parts in range(1, max(most, 1) + 1))


def choose_hopper(caps: Capabilities, problem: LinearProblem) -> HopperTiling:
    """The tiling whose busiest core should finish first."""

    def nanoseconds(tiling: HopperTiling) -> float:
        """Fitted to an H100."""
        rows, parts = min(tiling.rows, problem.rows), tiling.parts
        tiles = ceil_div(ceil_div(problem.inputs, tiling.depth), parts) * tiling.depth / 16
        products = tiles * (30 + 0.5 * tiling.rows)
        adding = (1500 + 6 * tiling.rows * (parts + 1)) * (parts > 1)
        return ceil_div(tiling.blocks(problem), caps.cores) * (products + 15 * rows + 500) + adding

    return min(tilings_for(caps, problem), key=nanoseconds)
