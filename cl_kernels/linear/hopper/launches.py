"""Binding gemm.cl."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device, Source
from pagedcl.cl_kernels.launch import Argument, Launch
from pagedcl.cl_kernels.linear.hopper.tiling import COLUMNS, ROWS, WORK_GROUP, HopperTiling, choose_hopper
from pagedcl.cl_kernels.linear.programs import Variant, hopper_source
from pagedcl.cl_kernels.linear.tiling import LinearProblem

_MAP_BYTES = 128  # copy_engine.cl's RowMap


class _Scratch(NamedTuple):
    part_sums: cl.Buffer
    arrivals: cl.Buffer
    maps: cl.Buffer


# A device's launches run one after another, so its layers share these.
_scratches: WeakKeyDictionary[Device, _Scratch] = WeakKeyDictionary()


def source(
    device: Device, problem: LinearProblem, variant: Variant, tiling: HopperTiling, bulk: bool = False
) -> Source:
    return hopper_source(device, variant, ("BULK", bulk), *tiling.defines(device.caps, problem).items())


def gemm(device: Device, problem: LinearProblem, variant: Variant, arguments: list[Argument]) -> Launch:
    tiling, cores = device.tuning.choose(problem, choose_hopper(device.caps, problem)), device.caps.cores
    if device not in _scratches:
        sums = device.allocate(4 * cores * max(ROWS) * COLUMNS)
        _scratches[device] = _Scratch(sums, device.zeros(4 * cores), device.allocate(cores * _MAP_BYTES))
    scratch, bulk = _scratches[device], tiling.copies_in_bulk(device.caps, problem)
    parts = scratch[:2] if tiling.parts > 1 else (None, None)  # each buffer costs the host time
    arguments = [*arguments, *parts, np.uint32(tiling.parts), scratch.maps if bulk else None]
    program = device.compile(source(device, problem, variant, tiling, bulk))
    work_groups = min(tiling.blocks(problem) * tiling.parts, cores)
    return Launch(program, "gemm", arguments, (work_groups * WORK_GROUP,), (WORK_GROUP,))
