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
ROWS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
_MOST_PARTS = 8
_MOST_STAGES = 8
_MOST_STAGE_BYTES = 48 << 10
_TABLE_COPIES = 32
_FEWEST_BULK_ROWS = 144  # fewer wait for memory, and gain nothing


@dataclass(frozen=True)
class HopperTiling:
    block_rows: int
    stage_depth: int
    parts: int = 1  # work-groups that share a block's depth

    @property
    def subgroups(self) -> int:
        return WORK_GROUP // 32

    def blocks(self, problem: LinearProblem) -> int:
        return ceil_div(problem.rows, self.block_rows) * ceil_div(problem.stacked, COLUMNS)

    def copies_in_bulk(self, caps: Capabilities, problem: LinearProblem) -> bool:
        is_whole = not (problem.rows % 8 or problem.inputs % self.stage_depth or problem.stacked % COLUMNS)
        return is_whole and caps.has_tensor_maps and problem.rows >= _FEWEST_BULK_ROWS

    def defines(self, caps: Capabilities, problem: LinearProblem) -> Defines:
        """The ring has as many stages as fit in workspace.cl's Workspace."""
        format = problem.format
        scale_depth = math.gcd(format.scale_span(problem.group_size), self.stage_depth)
        scales = 4 * format.quantised * self.stage_depth // scale_depth
        stage = 2 * self.block_rows * self.stage_depth + COLUMNS * (
            2 * self.stage_depth // format.pack + scales
        )
        pass_rows = 64 if self.block_rows == 256 else math.gcd(self.block_rows, 32)
        sums, signals = 4 * pass_rows * (COLUMNS + 4), 1024
        room = caps.local_memory - sums - signals - _TABLE_COPIES * format.table_bytes
        return {
            "ROWS": self.block_rows,
            "DEPTH": self.stage_depth,
            "RING": min(room // stage, _MOST_STAGES),
            "PASS_ROWS": pass_rows,
            "SCALE_DEPTH": scale_depth,
            "TABLE_COPIES": _TABLE_COPIES,
            "WORK_GROUP": WORK_GROUP,
        }


def with_rows(problem: LinearProblem, rows: int, parts: int = 1) -> HopperTiling:
    """A stage costs the same waits whatever its size, so it is as deep as leaves room for four."""
    depth_bytes = 2 * rows + 2 * COLUMNS // problem.format.pack
    depth = next((each for each in (256, 128) if each * depth_bytes <= _MOST_STAGE_BYTES), 64)
    return HopperTiling(rows, depth, parts)


def tilings_for(caps: Capabilities, problem: LinearProblem) -> Iterator[HopperTiling]:
    """Each part needs a step, and a core of its own."""
    for rows in ROWS:
        whole = with_rows(problem, rows)
        steps = ceil_div(problem.inputs, whole.stage_depth)
        most = min(caps.cores // whole.blocks(problem), steps, _MOST_PARTS)
        yield from (with_rows(problem, rows, parts) for parts in range(1, max(most, 1) + 1))


def choose_hopper(caps: Capabilities, problem: LinearProblem) -> HopperTiling:
    """The tiling whose busiest core should finish first."""

    def nanoseconds(tiling: HopperTiling) -> float:
        """Fitted to an H200's times."""
        rows, parts = min(tiling.block_rows, problem.rows), tiling.parts
        tiles = ceil_div(ceil_div(problem.inputs, tiling.stage_depth), parts) * tiling.stage_depth / 16
        products = tiles * (20 + 10 * problem.format.quantised + 0.5 * tiling.block_rows)
        adding = (1500 + 10 * tiling.block_rows * (parts + 1)) * (parts > 1)
        return ceil_div(tiling.blocks(problem), caps.cores) * (products + 10 * rows + 500) + adding

    return min(tilings_for(caps, problem), key=nanoseconds)
