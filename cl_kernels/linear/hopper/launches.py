"""Binding gemm.cl."""

from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device, Source
from pagedcl.cl_kernels.launch import Argument, Launch
from pagedcl.cl_kernels.linear.hopper.tiling import COLUMNS, ROWS, WORK_GROUP, HopperTiling, choose_hopper
from pagedcl.cl_kernels.linear.programs import Variant, hopper_source
from pagedcl.cl_kernels.linear.tiling import LinearProblem

# A device's launches run one after another, so its layers share these.
_part_buffers: WeakKeyDictionary[Device, tuple[cl.Buffer, cl.Buffer]] = WeakKeyDictionary()


def source(device: Device, problem: LinearProblem, variant: Variant, tiling: HopperTiling) -> Source:
    return hopper_source(device, variant, *tiling.defines(device.caps, problem).items())


def gemm(device: Device, problem: LinearProblem, variant: Variant, arguments: list[Argument]) -> Launch:
    tiling, cores = device.tuning.choose(problem, choose_hopper(device.caps, problem)), device.caps.cores
    if device not in _part_buffers:
        _part_buffers[device] = device.allocate(4 * cores * max(ROWS) * COLUMNS), device.zeros(4 * cores)
    program = device.compile(source(device, problem, variant, tiling))
    buffers = _part_buffers[device] if tiling.parts > 1 else (None, None)  # each costs the host time
    arguments = [*arguments, *buffers, np.uint32(tiling.parts)]
    work_groups = min(tiling.blocks(problem) * tiling.parts, cores)
    return Launch(program, "gemm", arguments, (work_groups * WORK_GROUP,), (WORK_GROUP,))
