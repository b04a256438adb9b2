"""How a linear layer is divided among work-items (gemv.cl) or subgroups (gemm.cl)."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from pagedcl.cl_kernels.device.backends import Backend
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.pieces import PieceFormat, ceil_div, round_up

MAX_GEMV_ROWS = 4


class LinearProblem(NamedTuple):
    """What a tuned tiling holds for."""

    format: PieceFormat
    group_size: int
    inputs: int
    stacked: int
    gated: bool
    rows: int

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return (
            f"{'gated' if self.gated else 'linear'} layer, {self.rows} x {self.inputs} x {self.stacked}, "
            f"{self.format.operand} over {self.format.name}{groups}"
        )


@dataclass(frozen=True)
class GemvTiling:
    rows: int
    work_group: int
    held: int  # columns of one work-item
    in_flight: int  # pieces of each that it loads at once

    @property
    def table_copies(self) -> int:
        """For gemv_codes.cl. Small work-groups would leave a core nearly empty if each took 32 KB."""
        return 32 if self.work_group >= 256 else 1

    def defines(self) -> Defines:
        return {name.upper(): value for name, value in asdict(self).items()}


@dataclass(frozen=True)
class GemmTiling:
    tile_rows: int
    row_groups: int = 1
    row_tiles: int = 1
    column_groups: int = 1
    column_tiles: int = 1
    depth_groups: int = 1
    depth_tiles: int = 2  # even, since a piece of 4-bit codes is two tiles deep
    stages: int = 1

    @property
    def rows(self) -> int:
        return self.row_groups * self.row_tiles * self.tile_rows

    @property
    def columns(self) -> int:
        return self.column_groups * self.column_tiles * 16

    @property
    def depth(self) -> int:
        return self.depth_groups * self.depth_tiles * 16

    @property
    def subgroups(self) -> int:
        return self.row_groups * self.column_groups * self.depth_groups

    @property
    def table_copies(self) -> int:
        """With mma.sync, one for each lane; but half as many where a core should hold four work-groups."""
        return 1 if self.tile_rows < 16 else 32 if self.rows > 16 else 16

    def local_bytes(self, format: PieceFormat) -> int:
        """At least the size of gemm.cl's Workspace."""
        scales = format.quantised * self.depth // 16 * 2 * format.operand_bytes
        stage = self.rows * round_up(self.depth, 64) * format.operand_bytes + self.columns * (
            format.row_bytes(self.depth) + scales
        )
        sums = self.depth_groups * self.rows * (self.columns + 8) * 4
        return max(self.stages * (stage + 128) + self.table_copies * format.table_bytes, sums)

    @property
    def processor_bytes(self) -> int:
        """At least the size of gemm_processor.cl's Workspace."""
        return 4 * (self.columns * (self.depth + self.rows) + self.tile_rows * self.depth) + (4 << 10)

    def defines(self) -> Defines:
        return {name.upper(): value for name, value in asdict(self).items()}


# By family of back ends, from few rows to many. Intel's other back ends are in intel/tiling.py.
GEMM_TILINGS = {
    "mma": (
        GemmTiling(16, column_tiles=2, depth_groups=8, stages=4),
        GemmTiling(16, column_groups=2, column_tiles=2, depth_groups=4, stages=4),
        GemmTiling(16, row_groups=2, row_tiles=2, column_tiles=2, depth_groups=4, stages=4),
        GemmTiling(16, row_groups=2, row_tiles=2, column_tiles=3, depth_groups=4, stages=4),
        GemmTiling(16, row_tiles=4, column_groups=4, column_tiles=2, depth_groups=2, stages=4),
        GemmTiling(16, row_groups=2, row_tiles=4, column_groups=2, column_tiles=4, depth_tiles=4, stages=3),
    ),
    "subgroups_intel16": (
        GemmTiling(4, row_groups=2, row_tiles=2, column_groups=4, depth_groups=2),
        GemmTiling(4, row_groups=4, row_tiles=3, column_groups=4),
    ),
    "subgroups": (
        GemmTiling(8, row_tiles=2, column_groups=2, depth_groups=4),
        GemmTiling(8, row_groups=4, row_tiles=2, column_groups=2, column_tiles=2),
    ),
    "portable": (GemmTiling(2, row_groups=16, column_groups=4),),
}


def most_gemv_rows(backend: Backend, format: PieceFormat) -> int:
    """Each work-group of a GEMV reads all of x, so NVIDIA's GEMM soon overtakes it."""
    if backend.family == "mma":
        return 2 if format.quantised else 1
    return MAX_GEMV_ROWS


def choose_gemv(caps: Capabilities, format: PieceFormat, rows: int, bands: int) -> GemvTiling:
    rows = 1 << (rows - 1).bit_length()
    if caps.is_cpu:  # work-items run one after another, each with as many sums as the registers hold
        return GemvTiling(rows, rows * bands, 8 // rows, 2 if rows == 1 and not format.quantised else 1)
    if caps.is_intel_gpu and format.quantised:  # only in f32, where each further piece spills kilobytes
        return GemvTiling(rows, min(256, caps.max_work_group), 1, 1)
    work_group = min(128 if bands > 1 and not format.quantised else 256, caps.max_work_group)
    return GemvTiling(rows, work_group, 2, 2 if format.quantised else 4)


def choose_codes_gemv(backend: Backend, problem: LinearProblem) -> GemvTiling | None:
    """The tiling for gemv_codes.cl, if it applies. It has one scale a piece, and x in local memory."""
    format, rows = problem.format, 1 << (problem.rows - 1).bit_length()
    whole_pieces = format.scale_span(problem.group_size) % (8 * format.pack) == 0
    if not (
        backend.family == "mma" and format.quantised and whole_pieces and rows * problem.inputs <= 1 << 15
    ):
        return None
    one_fetch = format.width(problem.inputs) <= 128  # then no registers go to the next one
    return GemvTiling(rows, 256, 2, 4 if one_fetch else 2)


def choose_gemm(
    caps: Capabilities, backend: Backend, format: PieceFormat, rows: int, columns: int
) -> GemmTiling:
    """The tiling whose busiest compute unit should finish first."""
    if backend.tiling_family(caps) == "processor":
        return _choose_for_processor(caps, rows, columns)
    tilings = GEMM_TILINGS[backend.tiling_family(caps)]

    def cost(tiling: GemmTiling) -> float:
        """In elements copied. A unit multiplies about 50 times as fast as it copies."""
        copies = min(rows, tiling.rows) + tiling.columns / format.pack
        products = tiling.rows * tiling.columns / 50
        work_groups = ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        return ceil_div(work_groups, caps.cores) * (copies + products)

    tiling = min(tilings, key=cost)
    while tiling.local_bytes(format) > caps.local_memory and (tiling.stages > 1 or tiling.row_tiles > 1):
        if tiling.stages > 1:
            tiling = replace(tiling, stages=tiling.stages - 1)
        else:
            tiling = replace(tiling, row_tiles=tiling.row_tiles // 2)
    return tiling


def _choose_for_processor(caps: Capabilities, rows: int, columns: int) -> GemmTiling:
    """Six rows of sums fill AVX2's registers. Wide blocks copy x less often, if they leave no core idle."""
    few_rows = GemmTiling(4, row_tiles=8, depth_tiles=16)
    many_rows = GemmTiling(6, row_tiles=24, column_tiles=4, depth_tiles=16)
    if rows <= 16 or many_rows.processor_bytes > caps.local_memory:
        return few_rows
    blocks = ceil_div(rows, many_rows.rows) * ceil_div(columns, many_rows.columns)
    return many_rows if blocks >= caps.cores else few_rows
