"""The launches of a layer whose weights lie in strips. `arguments` are layer.cl's LAYER_PARAMETERS."""

import numpy as np

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Argument, Launch, Rows
from pagedcl.cl_kernels.linear.intel import programs
from pagedcl.cl_kernels.linear.intel.tiling import DEPTH_MULTIPLE, STRIP, choose_strips
from pagedcl.cl_kernels.linear.programs import Variant
from pagedcl.cl_kernels.linear.tiling import MAX_GEMV_ROWS, LinearProblem
from pagedcl.cl_kernels.pieces import ceil_div


def allows_2d_reads(device: Device, x: Rows, inputs: int) -> bool:
    """Whether these rows of 16-bit values meet the rules in tile/global_blocks.cl."""
    aligned = not (x.offset % 32 or x.stride % 8 or inputs % 2)
    return device.backend.reads_2d(device.caps) and aligned and 32 <= inputs <= x.stride


def prepare(device: Device, variant: Variant, arguments: list[Argument], rows: int) -> Launch:
    program, work_group = (
        device.compile(programs.prepare_source(device, variant)),
        programs.PREPARE_WORK_GROUP,
    )
    return Launch(program, "prepare_rows", arguments, (rows * work_group,), (work_group,))


def gemv(
    device: Device, problem: LinearProblem, variant: Variant, arguments: list[Argument], columns: int
) -> Launch:
    tiling = device.tuning.choose(problem, choose_strips(device, problem))
    x_by_blocks = variant.aligned and problem.inputs % DEPTH_MULTIPLE == 0
    program = device.compile(programs.gemv_source(device, variant, tiling, x_by_blocks))
    work_group = tiling.subgroups * device.backend.lanes
    return Launch(program, "gemv", arguments, (columns // STRIP * work_group,), (work_group,))


def gemm(
    device: Device,
    problem: LinearProblem,
    variant: Variant,
    arguments: list[Argument],
    columns: int,
    x_by_2d: bool,
) -> Launch:
    # The last launch of a long product may have as few rows as a GEMV, whose tiling would not do.
    problem = problem._replace(rows=max(problem.rows, MAX_GEMV_ROWS + 1))
    tiling = device.tuning.choose(problem, choose_strips(device, problem))
    program = device.compile(programs.gemm_source(device, variant, tiling, x_by_2d))
    work_group = tiling.subgroups * device.backend.lanes
    down = ceil_div(problem.rows, tiling.row_subgroups * tiling.subgroup_rows)
    across = ceil_div(columns, tiling.column_subgroups * STRIP)
    shape = map(np.int32, (tiling.column_subgroups, tiling.depth_subgroups))
    return Launch(program, "gemm", [*arguments, *shape], (down * work_group, across), (work_group, 1))
