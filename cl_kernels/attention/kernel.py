"""One attention kernel, narrow or wide: its tiling, its planner, and its launches."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

import pyopencl as cl

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.planner import Planner
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.attention.tiling import (
    AttentionProblem,
    Tiling,
    choose_hopper_tiling,
    choose_tiling,
    count_workers,
)
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.cl_kernels.pieces import ceil_div, round_up

_SETTINGS = struct.Struct("25q5f9i")  # item.cl's Settings
_MAX_FOLDED_BYTES = 288 << 10  # of parts, for one work-group to reduce sooner than a launch would
_MAPS_BYTES = 384  # sdpa_opt_bulk.cl's Maps
_FIRST_MAPPING_DRIVER = 570  # older assemblers may count a map's strides in other units


class Operand(NamedTuple):
    """A buffer, and item.cl's Layout of the vectors in it."""

    buffer: cl.Buffer | None = None
    layout: tuple[int, ...] = (0, 0, 0, 0)


class Operands(NamedTuple):
    query: Operand
    out: Operand
    lse: Operand
    key: Operand
    value: Operand
    mask: Operand = Operand()
    mask_type: str = "none"
    mask_key_stride: int = 0


class Sections(NamedTuple):
    """Where a kernel finds its share of a plan: the end of item.cl's Settings."""

    begins: int
    items: int
    counters: int
    blocks: int
    team_size: int
    parts_per_member: int
    plan_lines: int


def body_defines(
    geometry: Geometry,
    tiling: Tiling,
    work_group: int,
    switches: tuple[tuple[str, bool], ...],
    mask_type: str,
) -> Defines:
    """What schedule.cl needs, whatever its entry point."""
    return {
        **geometry.defines(),
        **tiling.defines(),
        "LATE_CAP": False,
        **dict(switches),
        "GROUP": geometry.group,
        "WORK_GROUP": work_group,
        "MASK": mask_type,
        "ELEMENT_IS_OPERAND": geometry.dtype == geometry.format.operand,
    }


def part_floats(geometry: Geometry, tiling: Tiling) -> int:
    """results.cl's PART_FLOATS."""
    return round_up(tiling.rows * (round_up(geometry.v_size, 16) + 2), 32)


class AttentionKernel:
    def __init__(self, device: Device, geometry: Geometry, wide: bool) -> None:
        self.device = device
        self.geometry = geometry
        self.wide = wide
        self.name = "paged_attention" if geometry.block_size else "sdpa_opt"
        backend = device.backend.for_operand(geometry.format.operand)
        hopper = choose_hopper_tiling(device.caps, geometry) if wide and backend.warpgroups else None
        built_in = hopper or choose_tiling(device.caps, backend, geometry, wide)
        self.tiling = device.tuning.choose(AttentionProblem(geometry, wide), built_in)
        self.work_group = self.tiling.subgroups * backend.lanes
        self.workers = count_workers(device.caps, self.work_group, self.tiling.local_bytes(geometry))
        # A processor's runtime shares any number of work-groups out, so teams can be whole.
        if device.caps.is_cpu and not wide:
            self.workers = math.lcm(self.workers, geometry.kv_heads)
        # One work-group on each core keeps the memory busy, if it has this many bytes on their way.
        streams = self.tiling.stages > 1 and self.tiling.keys * geometry.bytes_per_key >= 32 << 10
        self._enough_workers = device.caps.cores if streams else 0
        self.part_bytes = 4 * part_floats(geometry, self.tiling)
        # All heads cost the same, so one job is split among at most a head's share of the workers.
        split_bytes = ceil_div(self.workers, geometry.kv_heads) * geometry.group * geometry.v_size * 4
        self.folds_reduction = backend.sees_other_groups and not wide and split_bytes <= _MAX_FOLDED_BYTES
        self._reads_once = backend.warpgroups and not wide
        self._programs: dict[object, cl.Program] = {}

    def planner(self, causal: bool, window: int, workers: int | None = None) -> Planner:
        geometry, tiling = self.geometry, self.tiling
        return Planner(
            geometry.group, geometry.kv_heads, tiling.rows, tiling.keys, workers or self.workers,
            self.wide, causal, window, 0 if workers or self.wide else self._enough_workers,
        )  # fmt: skip

    def launches(
        self,
        scoring: Scoring,
        operands: Operands,
        plan: cl.Buffer,
        blocks: cl.Buffer,
        sections: Sections,
        workers: int,
        parts: cl.Buffer | None,
    ) -> list[Launch]:
        """The kernel, and then the reduction if there may be `parts`."""
        query, out, lse, key, value, mask, mask_type, mask_key_stride = operands
        late_cap = scoring.late_cap if self._fuses_exponent(mask_type) else None
        factors = late_cap or (scoring.score_factor, scoring.unit, 1, 0, 0)
        settings = _SETTINGS.pack(
            *query.layout, *out.layout, *lse.layout, *key.layout, *value.layout, *mask.layout,
            mask_key_stride, *factors, scoring.causal, scoring.window, *sections,
        )  # fmt: skip
        sizes = (self.geometry.k_size, self.geometry.v_size)
        aligned = math.gcd(8, *sizes, *query.layout, *out.layout, *key.layout, *value.layout) == 8
        bulk = aligned and self._copies_in_bulk(key, value)
        program = self._program((*scoring.switches, ("LATE_CAP", bool(late_cap))), mask_type, aligned, bulk)
        if bulk and not self.geometry.block_size:
            blocks = self._map_tensors(program, key, value)
        arguments = (
            plan, blocks, query.buffer, key.buffer, value.buffer, mask.buffer, scoring.slopes, scoring.sinks,
            out.buffer, lse.buffer, parts, settings,
        )  # fmt: skip
        launches = [Launch(program, self.name, arguments, (workers * self.work_group,), (self.work_group,))]
        if parts is not None and not self.folds_reduction:
            cells = self.tiling.rows * ceil_div(self.geometry.v_size, 8)
            launches.append(
                Launch(program, "reduce_parts", arguments, (round_up(cells, 64), workers), (64, 1))
            )
        return launches

    def _fuses_exponent(self, mask_type: str) -> bool:
        """softmax.cl's FUSE_EXPONENT, which a LATE_CAP needs too. An added mask may be too large for it."""
        return self.tiling.asynchronous and mask_type in ("none", "bool")

    def _copies_in_bulk(self, key: Operand, value: Operand) -> bool:
        """Whether Hopper's copy engine can fetch these keys and values."""
        geometry = self.geometry
        if not self.tiling.asynchronous:
            return False
        if geometry.block_size:
            return geometry.block_size >= 16
        return (
            self.device.caps.nvidia_driver >= _FIRST_MAPPING_DRIVER
            and geometry.k_size % 64 == geometry.v_size % 64 == 0
            # A map counts 16-byte pieces in 31 bits, and its rows go forwards.
            and all(each.buffer and each.buffer.size < 2**35 and each.layout[3] > 0 for each in (key, value))
        )

    def _map_tensors(self, program: cl.Program, key: Operand, value: Operand) -> cl.Buffer:
        maps = self.device.uploader.pool.allocate(_MAPS_BYTES)
        arguments = (maps, key.buffer, value.buffer, struct.pack("2q", key.layout[3], value.layout[3]))
        replay(self.device.queue, [Launch(program, "map_tensors", arguments, (32,), (32,))])
        return maps

    def _program(
        self, switches: tuple[tuple[str, bool], ...], mask_type: str, aligned: bool, bulk: bool
    ) -> cl.Program:
        variant = (switches, mask_type, aligned, bulk)
        if variant not in self._programs:
            geometry = self.geometry
            defines = {
                **body_defines(geometry, self.tiling, self.work_group, switches, mask_type),
                "ALIGNED": aligned,
                "FOLD_REDUCTION": self.folds_reduction,
                "FUSE_EXPONENT": self._fuses_exponent(mask_type),
                "READ_ONCE": self._reads_once,
            }
            files = [self.name, "workers"]
            if self.tiling.asynchronous:
                files = [f"{self.name}_bulk", "schedule_hopper"]
                defines |= {
                    "BULK": bulk,
                    "HAS_MASK": mask_type != "none",
                    "QUERY_STAGES": self.tiling.query_stages(geometry, self.device.caps),
                }
            self._programs[variant] = self.device.compile(
                self.device.tiled_source(
                    *(f"attention/{file}.cl" for file in files),
                    "attention/reduce_parts.cl",
                    operand=geometry.format.operand,
                    defines=defines,
                )
            )
        return self._programs[variant]


@lru_cache(maxsize=256)
def attention_kernels(device: Device, geometry: Geometry) -> tuple[AttentionKernel, AttentionKernel]:
    """The narrow and the wide kernel. Each is compiled when it is first launched."""
    return AttentionKernel(device, geometry, wide=False), AttentionKernel(device, geometry, wide=True)
