"""One attention kernel on a device, narrow or wide: its planner, its programs and its launches."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

import pyopencl as cl

from pagedcl.cl_kernels.attention.config import KernelConfig, Variant
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.heads import NO_HEADS, HeadsVariant
from pagedcl.cl_kernels.attention.planner import MIN_SHARE, Planner
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Argument, Launch, replay
from pagedcl.cl_kernels.pieces import ceil_div, round_up

_SETTINGS = struct.Struct("25q2f9i4x")  # item.cl's Settings
_MAPS_BYTES = 384  # hopper/sdpa_opt.cl's Maps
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
    heads: HeadsVariant | None = None  # that the narrow kernel is built for (own_heads.cl)
    head_arguments: tuple[Argument, ...] = NO_HEADS


class Sections(NamedTuple):
    """Where a kernel finds its share of a plan: the end of item.cl's Settings."""

    begins: int
    items: int
    counters: int
    blocks: int
    team_size: int
    parts_per_member: int
    plan_lines: int


def is_aligned(geometry: Geometry, operands: Operands) -> bool:
    """Whether all vectors consist of whole pieces."""
    layouts = (*operands.query.layout, *operands.out.layout, *operands.key.layout, *operands.value.layout)
    return math.gcd(8, geometry.k_size, geometry.v_size, *layouts) == 8


def tensor_arguments(
    scoring: Scoring,
    operands: Operands,
    plan: cl.Buffer,
    blocks: cl.Buffer,
    sections: Sections,
    parts: cl.Buffer | None,
) -> tuple[Argument, ...]:
    """item.cl's TENSOR_PARAMETERS."""
    query, out, lse, key, value, mask, mask_type, mask_key_stride, *_ = operands
    settings = _SETTINGS.pack(
        *query.layout, *out.layout, *lse.layout, *key.layout, *value.layout, *mask.layout, mask_key_stride,
        scoring.score_factor, scoring.unit, scoring.causal and mask_type != "new", scoring.window, *sections,
    )  # fmt: skip
    return (
        plan, blocks, query.buffer, key.buffer, value.buffer, mask.buffer, scoring.slopes, scoring.sinks,
        out.buffer, lse.buffer, parts, settings,
    )  # fmt: skip


class AttentionKernel(KernelConfig):
    def __init__(self, device: Device, geometry: Geometry, wide: bool) -> None:
        super().__init__(device, geometry, wide)
        self.device = device
        # A processor's runtime shares any number of work-groups out, so teams can be whole.
        if device.caps.is_cpu and not wide:
            self.workers = math.lcm(self.workers, geometry.kv_heads)
        # One work-group on each core keeps the memory busy, if it has this many bytes on their way.
        streams = (
            self.tiling.stages > 1
            and not self.products
            and self.tiling.keys * geometry.bytes_per_key >= 32 << 10
        )
        self._enough_workers = device.caps.cores if streams else 0
        # A step of intel/schedule.cl's decode is long, and one sequence must still reach every core.
        self._min_share = 2 if self.products and not wide else MIN_SHARE
        self._programs: dict[Variant, cl.Program] = {}

    def planner(self, causal: bool, window: int, workers: int | None = None) -> Planner:
        geometry, tiling = self.geometry, self.tiling
        return Planner(
            geometry.group, geometry.kv_heads, tiling.rows, tiling.keys, workers or self.workers,
            self.wide, causal, window, 0 if workers or self.wide else self._enough_workers, self._min_share,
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
        key, value, aligned = operands.key, operands.value, is_aligned(self.geometry, operands)
        bulk = aligned and self._copies_in_bulk(key, value)
        heads = None if self.wide else operands.heads
        program = self._program(Variant(scoring.switches, operands.mask_type, aligned, bulk, heads))
        if bulk and not self.geometry.block_size:
            blocks = self._map_tensors(program, key, value)
        arguments = tensor_arguments(scoring, operands, plan, blocks, sections, parts)
        with_heads = arguments + operands.head_arguments if heads else arguments
        launches = [Launch(program, self.name, with_heads, (workers * self.work_group,), (self.work_group,))]
        if parts is not None and not self.folds_reduction:
            cells = self.tiling.rows * ceil_div(self.geometry.v_size, 8)
            launches.append(
                Launch(program, "reduce_parts", arguments, (round_up(cells, 64), workers), (64, 1))
            )
        return launches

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

    def _program(self, variant: Variant) -> cl.Program:
        if variant not in self._programs:
            self._programs[variant] = self.device.compile(self.source(variant))
        return self._programs[variant]


@lru_cache(maxsize=256)
def attention_kernels(device: Device, geometry: Geometry) -> tuple[AttentionKernel, AttentionKernel]:
    """The narrow and the wide kernel. Each is compiled when it is first launched."""
    narrow, wide = AttentionKernel(device, geometry, wide=False), AttentionKernel(device, geometry, wide=True)
    # With more than a tile of heads, latent decode waits for its products and not for memory.
    needs_warpgroups = geometry.v_in_k and geometry.group > 16 and wide.tiling.asynchronous
    return wide if needs_warpgroups else narrow, wide
