"""Searching for faster tilings: from the built-in one, one parameter at a time, while that helps."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple, TypeAlias

import pyopencl as cl

from pagedcl.cl_kernels.attention.intel import tiling as squares
from pagedcl.cl_kernels.attention.tiling import AttentionProblem, Tiling
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.tuned import with_fields
from pagedcl.cl_kernels.experts.tiling import ExpertsProblem
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.cl_kernels.linear.hopper.tiling import HopperTiling, tilings_for
from pagedcl.cl_kernels.linear.intel.tiling import StripTiling, is_allowed
from pagedcl.cl_kernels.linear.tiling import GemmTiling, GemvTiling, LinearProblem
from pagedcl.cl_kernels.tuning.workloads import AttentionWorkload, ExpertsWorkload, LinearWorkload, Workload
from pagedcl.errors import CapacityError, DeviceError

Problem: TypeAlias = AttentionProblem | ExpertsProblem | LinearProblem
AnyTiling: TypeAlias = Tiling | GemmTiling | GemvTiling | HopperTiling | StripTiling

MARGIN = 1.03  # a smaller gain may be noise
_ROUNDS = 7
_SAMPLE_SECONDS = 0.005
_MAX_WORK_GROUP = 256
_DOUBLED = {
    Tiling: ("key_tiles", "key_groups", "row_groups", "row_tiles", "value_groups"),
    squares.SquareTiling: (
        "key_tiles",
        "key_groups",
        "row_groups",
        "row_tiles",
        "held_depth",
        "local_width",
        "prefetch_steps",
    ),
    GemmTiling: ("depth_tiles", "row_tiles", "column_tiles", "row_groups", "column_groups", "depth_groups"),
    GemvTiling: ("in_flight", "work_group", "held"),
    StripTiling: ("depth_subgroups", "subgroup_rows", "prefetch_steps", "column_subgroups", "row_subgroups"),
}


class Finding(NamedTuple):
    changes: dict[str, int]  # to the built-in tiling; none if it won
    speedup: float
    tried: int
    wrong: int  # tilings that failed to build, to run or to give the right result


def tune(device: Device, problem: Problem, deadline: float) -> Finding:
    """Search until `time.monotonic()` passes the deadline, and leave the winner in `device.tuning`.

    An earlier winner has to win again.
    """
    try:
        best, finding = _search(device, problem, device.tuning.take(problem), deadline)
    finally:
        device.tuning.take(problem)
    if finding.changes:
        device.tuning.winners[str(problem)] = asdict(best)
    return finding


def winner_works(device: Device, problem: Problem) -> bool:
    """Whether a tiling that was stored earlier still fits, builds and gives the right result."""
    built_in = device.tuning.asked[problem]
    tiling = device.tuning.choose(problem, built_in)
    if not getattr(tiling, "asynchronous", False) and not _fits(device, problem, tiling):
        return False
    with contextlib.suppress(CapacityError, DeviceError, cl.Error):
        return _checked_launches(_make_workload(device, problem)) is not None
    return False


def _search(
    device: Device, problem: Problem, earlier: dict[str, int], deadline: float
) -> tuple[AnyTiling, Finding]:
    workload = _make_workload(device, problem)
    baseline = best_launches = workload.bind()
    if not workload.is_right(baseline):
        raise DeviceError(f"the built-in tiling is wrong for {problem}; please report `pagedcl selftest`")
    best = built_in = device.tuning.asked[problem]
    waiting = list(_neighbours(device, problem, best))
    if _fits(device, problem, former := with_fields(built_in, earlier)) or former in waiting:
        waiting.insert(0, former)
    seen, wrong = {built_in}, 0
    while waiting := [tiling for tiling in waiting if tiling not in seen]:
        if len(seen) > 1 and time.monotonic() > deadline:
            break
        seen.add(tiling := waiting[0])
        device.tuning.winners[str(problem)] = asdict(tiling)
        launches = _checked_launches(workload)
        if launches is None:
            wrong += 1
        elif measure_speedup(device, best_launches, launches) > MARGIN:
            best, best_launches = tiling, launches
            waiting = list(_neighbours(device, problem, best))
    # The best of many may have been lucky, so it is measured afresh.
    speedup = measure_speedup(device, baseline, best_launches) if best != built_in else 1
    changes = _changes(built_in, best) if speedup > MARGIN else {}
    return best, Finding(changes, speedup if changes else 1, len(seen) - 1, wrong)


def measure_speedup(device: Device, old: list[Launch], new: list[Launch]) -> float:
    """The two take turns, so that a change of clock or load hits both. This is the second worst round."""
    _seconds(device, [*old, *new, *old, *new])
    repeats = min(math.ceil(_SAMPLE_SECONDS / _seconds(device, old)), 200)
    ratios: list[float] = []
    while len(ratios) < _ROUNDS:
        ratios.append(_seconds(device, old * repeats) / _seconds(device, new * repeats))
        if len(ratios) > 1 and statistics.median_high(ratios) < 1:
            break
    return sorted(ratios)[1]


def _seconds(device: Device, launches: list[Launch]) -> float:
    start = time.perf_counter()
    replay(device.queue, launches)
    device.queue.finish()
    return time.perf_counter() - start


def _make_workload(device: Device, problem: Problem) -> Workload:
    if isinstance(problem, AttentionProblem):
        return AttentionWorkload(device, problem)
    if isinstance(problem, ExpertsProblem):
        return ExpertsWorkload(device, problem)
    return LinearWorkload(device, problem)


def _checked_launches(workload: Workload) -> list[Launch] | None:
    with contextlib.suppress(CapacityError, DeviceError, cl.Error):
        if workload.is_right(launches := workload.bind()):
            return launches
    return None


def _changes(old: AnyTiling, new: AnyTiling) -> dict[str, int]:
    return {name: value for name, value in asdict(new).items() if value != getattr(old, name)}


def _neighbours(device: Device, problem: Problem, tiling: Any) -> Iterator[AnyTiling]:
    if getattr(tiling, "asynchronous", False):  # Hopper's attention has two shapes
        yield replace(tiling, key_tiles=4)
        return
    if isinstance(tiling, HopperTiling):
        yield from (
            each
            for each in _hopper_tilings(device, problem)
            if 0.5 <= each.block_rows / tiling.block_rows <= 2
        )
        return
    fields = asdict(tiling)
    options = [
        (name, value) for name in _DOUBLED[type(tiling)] for value in (2 * fields[name], fields[name] // 2)
    ]
    if "stages" in fields:
        options[2:2] = [("stages", tiling.stages + 1), ("stages", tiling.stages - 1)]
    changed = [replace(tiling, **{name: value}) for name, value in options if value]
    if "prefetch_steps" in fields:
        changed.append(replace(tiling, prefetch_steps=0 if tiling.prefetch_steps else 1))
    if "large_registers" in fields and device.backend.family == "xmx":
        changed.append(replace(tiling, large_registers=not tiling.large_registers))
    yield from (each for each in changed if _fits(device, problem, each))


def _hopper_tilings(device: Device, problem: Any) -> list[HopperTiling]:
    if isinstance(problem, ExpertsProblem):
        return [each for each in tilings_for(device.caps, problem.expert) if each.parts == 1]
    return list(tilings_for(device.caps, problem))


def _fits(device: Device, problem: Any, tiling: AnyTiling) -> bool:
    """Whether the kernel's text allows the tiling, and the device has room for it."""
    if isinstance(tiling, HopperTiling):
        return tiling in _hopper_tilings(device, problem)
    if isinstance(problem, ExpertsProblem):
        problem = problem.expert
    if isinstance(tiling, StripTiling):
        return is_allowed(device, problem, tiling)
    caps = device.caps
    most = min(caps.max_work_group, _MAX_WORK_GROUP)
    if isinstance(tiling, GemvTiling):
        sharers = (16 if problem.gated else 8) // tiling.held
        return 0 < sharers <= tiling.work_group <= most and tiling.in_flight <= 16
    if isinstance(tiling, GemmTiling) and device.backend.tiling_family(caps) == "processor":
        return tiling.subgroups == 1 and tiling.rows % 8 == 0 and tiling.processor_bytes <= caps.local_memory
    if isinstance(tiling, GemmTiling):
        format, size = problem.format, tiling.local_bytes(problem.format)
        allowed = tiling.depth_tiles % 2 == 0 and tiling.rows % 8 == 0
    else:  # a decode tiling's rows also decide which sequences it gets, so they stay
        format, size = problem.geometry.format, tiling.local_bytes(problem.geometry)
        allowed = problem.wide or tiling.rows == device.tuning.asked[problem].rows
        if isinstance(tiling, squares.SquareTiling):
            allowed &= squares.is_allowed(device, problem.geometry, tiling)
    lanes = device.backend.for_operand(format.operand).lanes
    return allowed and size <= caps.local_memory and tiling.subgroups * lanes <= most
