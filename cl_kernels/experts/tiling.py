"""How the experts' products are divided. An expert is small, but many of them run in one launch."""

import math
from dataclasses import replace
from typing import NamedTuple

from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.linear.hopper import tiling as hopper
from pagedcl.cl_kernels.linear.intel.tiling import STRIP, StripTiling, choose_strips
from pagedcl.cl_kernels.linear.tiling import (
    MAX_GEMV_ROWS,
    GemmTiling,
    GemvTiling,
    LinearProblem,
    choose_gemm,
)
from pagedcl.cl_kernels.pieces import ceil_div

_LEAST_GEMV_WORK_GROUP = 64
_MOST_MMA_ROWS = 32  # on Hopper
# From few rows to many. Several work-groups fit a core, so one's start hides behind the others.
_MMA_TILINGS = (
    GemmTiling(16, column_groups=4, column_tiles=2, depth_tiles=4, stages=4),
    GemmTiling(16, row_tiles=2, column_groups=4, column_tiles=2, depth_tiles=4, stages=3),
    GemmTiling(16, row_tiles=4, column_groups=4, column_tiles=2, depth_tiles=4, stages=3),
    GemmTiling(16, row_groups=2, row_tiles=4, column_groups=2, column_tiles=4, depth_tiles=4, stages=3),
)


class ExpertsProblem(NamedTuple):
    """One of the two products. A tuned tiling holds for this."""

    expert: LinearProblem  # with one row for GEMV, and otherwise as many as few experts exceed
    experts: int
    top_k: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.top_k} of {self.experts} experts for {self.tokens} tokens, each a {self.expert}"

    @property
    def mean_rows(self) -> float:
        return self.tokens * self.top_k / self.experts

    @property
    def launched(self) -> LinearProblem:
        """The dense layer with about as much work: that of the experts in use, side by side."""
        in_use = min(self.experts, self.tokens * self.top_k)
        return self.expert._replace(stacked=self.expert.stacked * in_use)


def takes_gemv(target: Target, operand: str, tokens: int, top_k: int, experts: int) -> bool:
    """GEMV reads an expert again for each token that chose it. GEMM multiplies whole tiles of rows instead,
    which costs matrix units nothing beside the reading, other GPUs a little, and a processor much.
    """
    has_matrix_units = target.backend.for_operand(operand).family in ("mma", "xmx")
    most_mean_rows = 0.25 if has_matrix_units else 0.5 if target.caps.is_gpu else 2
    return tokens == 1 or tokens * top_k <= most_mean_rows * experts


def likely_rows(pairs: int, experts: int) -> int:
    """Two standard deviations above the mean, if tokens choose evenly. Other routings only take longer."""
    mean = pairs / experts
    return max(math.ceil(mean + 2 * math.sqrt(mean)), MAX_GEMV_ROWS + 1)


def fit_gemv(dense: GemvTiling, sharers: int, width: int) -> GemvTiling:
    """Cuts a tiling down to short columns of `width` pieces. `sharers` work-items load the same depth."""
    work_group = dense.work_group
    while work_group > _LEAST_GEMV_WORK_GROUP and work_group // sharers * dense.in_flight > width:
        work_group //= 2
    pieces = ceil_div(width, work_group // sharers)
    return replace(dense, work_group=work_group, in_flight=_even_share(pieces, dense.in_flight))


def choose_grouped_gemm(target: Target, problem: ExpertsProblem) -> GemmTiling:
    format, rows = problem.expert.format, problem.expert.rows
    backend = target.backend.for_operand(format.operand)
    if backend.family != "mma":
        return choose_gemm(target.caps, backend, format, rows, problem.launched.stacked)
    tiling = next((each for each in _MMA_TILINGS if each.rows >= rows), _MMA_TILINGS[-1])
    if format.pack == 4 and tiling.rows <= 32:  # with few rows, the bytes in flight set the pace
        tiling = replace(tiling, depth_tiles=8)
    while tiling.local_bytes(format) > target.caps.local_memory and tiling.stages > 1:
        tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def choose_grouped_hopper(target: Target, problem: ExpertsProblem) -> hopper.HopperTiling | None:
    """With few rows, mma.sync's many small work-groups keep more weights in flight."""
    expert = problem.expert
    if not target.backend.for_operand(expert.format.operand).warpgroups or expert.rows <= _MOST_MMA_ROWS:
        return None
    blocks = ceil_div(expert.rows, max(hopper.ROWS))
    return hopper.with_rows(expert, next(rows for rows in hopper.ROWS if rows * blocks >= expert.rows))


def choose_grouped_strips(target: Target, problem: ExpertsProblem) -> StripTiling:
    """A subgroup past an expert's last row or column is idle but keeps its thread, so few may be."""
    dense = choose_strips(target, problem.launched)
    room = dense.row_subgroups * dense.column_subgroups
    row_subgroups = dense.row_subgroups
    while row_subgroups > 1 and row_subgroups * dense.subgroup_rows > problem.mean_rows / 4:
        row_subgroups //= 2
    column_subgroups = _even_share(problem.expert.stacked // STRIP, room // row_subgroups)
    return replace(dense, row_subgroups=row_subgroups, column_subgroups=column_subgroups)


def _even_share(count: int, most: int) -> int:
    """The smallest share that covers `count` in as few turns as shares of `most` do."""
    return ceil_div(count, ceil_div(count, most))
