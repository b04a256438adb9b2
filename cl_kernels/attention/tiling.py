"""How attention is divided among subgroups (see schedule.cl): preferred shapes, shrunk until they fit."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.device.backends import Backend
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.device.tuned import with_fields
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.errors import CapacityError


@dataclass(frozen=True)
class Tiling:
    tile_rows: int
    row_groups: int = 1
    row_tiles: int = 1
    key_groups: int = 1
    key_tiles: int = 1
    value_groups: int = 1
    stages: int = 1
    asynchronous: bool = False  # hopper/kernel.cl, in which four more subgroups do the copying
    large_registers: bool = False  # Intel's 256 a thread

    @property
    def rows(self) -> int:
        return self.row_groups * self.row_tiles * self.tile_rows

    @property
    def keys(self) -> int:
        """In one step."""
        return self.key_groups * self.key_tiles * 16

    @property
    def subgroups(self) -> int:
        return self.row_groups * self.key_groups * self.value_groups + 4 * self.asynchronous

    def local_bytes(self, geometry: Geometry) -> int:
        """At least the size of schedule.cl's Workspace."""
        k_bytes, v_bytes = (
            round_up(size, 64) * geometry.format.operand_bytes for size in (geometry.k_size, geometry.v_size)
        )
        key_bytes = geometry.bytes_per_key if geometry.block_size else k_bytes + v_bytes  # swizzled if dense
        inputs = self.stages * (self.keys * key_bytes + 128) + round_up(self.rows, 8) * k_bytes
        results = self.key_groups * self.rows * 4 * (round_up(geometry.v_size, 16) + 10)
        places = 8 * max(self.stages - 1, 1) * self.keys // min(geometry.block_size or 16, 16)
        return inputs + 1024 if self.asynchronous else max(inputs + places, results) + 256

    def query_stages(self, geometry: Geometry, caps: Capabilities) -> int:
        """Where there is room, hopper/producer.cl also holds the queries of the next item."""
        queries = self.rows * round_up(geometry.k_size, 64) * geometry.format.operand_bytes
        return 2 if self.local_bytes(geometry) + queries <= caps.local_memory else 1

    def defines(self) -> Defines:
        fields = {name.upper(): value for name, value in asdict(self).items()}
        return {**fields, "ROWS": self.rows, "KEYS": self.keys}


class AttentionProblem(NamedTuple):
    """What a tuned tiling holds for."""

    geometry: Geometry
    wide: bool
    in_squares: bool = False  # intel/schedule.cl's tilings and schedule.cl's say nothing of each other

    def __str__(self) -> str:
        each = self.geometry
        storage = f"blocks of {each.block_size}" if each.block_size else "dense"
        heads = f"{each.heads}/{each.kv_heads} heads of {each.k_size}/{each.v_size}{' latent' * each.v_in_k}"
        squares = ", in squares" * self.in_squares
        phase = "prefill" if self.wide else "decode"
        return f"{phase} attention, {heads}, {each.dtype} over {each.format.name}, {storage}{squares}"


# By family of back ends: the tiling for a token or two (narrow), and for many (wide).
PREFERRED = {
    "mma": (Tiling(16, key_groups=4, stages=2), Tiling(16, row_groups=4, row_tiles=2, key_tiles=4, stages=2)),
    "subgroups": (Tiling(8, key_groups=4), Tiling(8, row_groups=8, key_tiles=2)),
    "portable": (Tiling(1, key_groups=4), Tiling(1, row_groups=32)),
    "processor": (Tiling(4, key_tiles=2), Tiling(4, row_tiles=8, key_tiles=2)),
}
_OUTPUT_REGISTERS = {"mma": 128, "subgroups": 64}  # that a lane can spare for its results
# The same for Intel, with those registers beside each tiling: the most that Intel's compiler does not spill.
_INTEL = {
    "xmx8": (
        (Tiling(8, key_groups=4, large_registers=True), 64),
        (Tiling(8, row_groups=8, key_tiles=4, large_registers=True), 64),
    ),
    "xmx16": (
        (Tiling(8, key_groups=4), 32),
        (Tiling(8, row_groups=16, key_tiles=4, large_registers=True), 64),
    ),
    "subgroups_intel8": ((Tiling(2, key_groups=4), 16), (Tiling(2, row_groups=32, key_tiles=2), 32)),
    "subgroups_intel16": ((Tiling(2, key_groups=4), 8), (Tiling(2, row_groups=16, key_tiles=2), 16)),
}
MAX_NARROW_TILES = 4
MAX_WORK_GROUP = 256


def choose_tiling(caps: Capabilities, backend: Backend, geometry: Geometry, wide: bool) -> Tiling:
    family = backend.tiling_family(caps)
    if family in _INTEL:
        tiling = _choose_for_intel(family, backend.lanes, geometry, wide)
    else:
        tiling = PREFERRED[family][wide]
        if not wide:
            tiling = _cover_group(tiling, family, geometry)
    if family in _OUTPUT_REGISTERS:
        tiling = _fit_registers(tiling, backend.lanes, _OUTPUT_REGISTERS[family], geometry)
    while (
        tiling.subgroups * backend.lanes > min(caps.max_work_group, MAX_WORK_GROUP)
        and tiling.subgroups > tiling.value_groups
    ):
        tiling = _halve(tiling, "key_groups", "row_groups")
    return _fit_local_memory(tiling, caps, geometry)


def choose_hopper_tiling(caps: Capabilities, geometry: Geometry) -> Tiling | None:
    """The wide tiling for warpgroup products, if they can take these heads."""
    if geometry.format.name not in ("f16", "bf16") or geometry.format.name != geometry.dtype:
        return None
    if geometry.v_in_k:
        halves = Tiling(16, row_groups=4, key_tiles=4, value_groups=2, stages=2, asynchronous=True)
        return (
            halves if geometry.v_size == 512 and halves.local_bytes(geometry) <= caps.local_memory else None
        )
    if geometry.v_size > 256:
        return None
    for key_tiles in (8, 4) if geometry.v_size <= 128 else (4,):  # scores and output share the registers
        tiling = Tiling(16, row_groups=8, key_tiles=key_tiles, stages=2, asynchronous=True)
        deeper = replace(tiling, stages=3)
        if deeper.query_stages(geometry, caps) == 2:  # the next item's queries are worth more than a stage
            return deeper
        if tiling.local_bytes(geometry) <= caps.local_memory:
            return tiling
    return None


def count_workers(caps: Capabilities, work_group: int, local_bytes: int) -> int:
    """How many work-groups the device runs at once."""
    if caps.is_cpu:
        return caps.compute_units
    by_memory = max(1, caps.local_memory // (local_bytes + 1024))
    # Work-items that fit a core's registers: Intel gives each 512 bytes or less, NVIDIA up to 1,020.
    resident = 1024 if "cl_intel_subgroups" in caps.extensions else 256
    return caps.cores * min(by_memory, max(1, resident // max(work_group, 32)))


def _choose_for_intel(family: str, lanes: int, geometry: Geometry, wide: bool) -> Tiling:
    tiling, registers = _INTEL[family][wide]
    if not wide:  # the rows of one token's heads, so that their keys are read once
        tiles = min(ceil_div(geometry.group, tiling.tile_rows), MAX_NARROW_TILES)
        tiling = replace(tiling, row_groups=tiles)
    elif family == "xmx8" and not geometry.block_size:  # strided tensors take more registers to address
        tiling = replace(tiling, key_tiles=2)
    return _fit_registers(tiling, lanes, registers, geometry)


def _cover_group(tiling: Tiling, family: str, geometry: Geometry) -> Tiling:
    """Give a narrow tiling the rows of one token's heads, so that their keys are read once."""
    if family != "mma":  # matrix units cannot use fewer rows
        tiling = replace(tiling, tile_rows=min(tiling.tile_rows, 1 << (geometry.group - 1).bit_length()))
    tiles = min(ceil_div(geometry.group, tiling.tile_rows), max(MAX_NARROW_TILES, 16 // tiling.tile_rows))
    if family == "processor":
        return replace(tiling, row_tiles=tiles)
    key_groups = max(1, tiling.key_groups // tiles) if family != "portable" else tiling.key_groups
    key_tiles = tiling.key_tiles * tiling.key_groups // key_groups
    if family == "mma" and key_tiles == 1 and geometry.bytes_per_key <= 384:
        # These keep as many bytes in flight on each core.
        key_tiles, tiling = 2, replace(tiling, stages=2 if geometry.bytes_per_key <= 272 else 3)
    return replace(tiling, row_groups=tiles, key_groups=key_groups, key_tiles=min(key_tiles, 4))


def _fit_registers(tiling: Tiling, lanes: int, registers: int, geometry: Geometry) -> Tiling:
    one_row_tile = tiling.tile_rows * round_up(geometry.v_size, 16) // lanes
    if tiling.row_tiles * one_row_tile > registers:
        tiling = replace(tiling, row_groups=tiling.row_groups * tiling.row_tiles, row_tiles=1)
    return replace(tiling, value_groups=ceil_div(one_row_tile, registers))


def _fit_local_memory(tiling: Tiling, caps: Capabilities, geometry: Geometry) -> Tiling:
    while tiling.local_bytes(geometry) > caps.local_memory:
        if tiling.stages > 2:
            smaller = replace(tiling, stages=tiling.stages - 1)
        elif tiling.rows > 2 * tiling.keys:
            smaller = _halve(tiling, "row_tiles", "row_groups")
        else:
            smaller = _halve(tiling, "key_tiles", "key_groups", "stages", "row_tiles", "row_groups")
        if smaller == tiling:
            raise CapacityError(
                f"heads of {geometry.k_size} and {geometry.v_size} in {geometry.dtype} need "
                f"{tiling.local_bytes(geometry):,} bytes of local memory; "
                f"{caps.name} has {caps.local_memory:,}"
            )
        tiling = smaller
    return tiling


def _halve(tiling: Tiling, *fields: str) -> Tiling:
    """Halve the first of these fields that is above one."""
    for field in fields:
        if (value := getattr(tiling, field)) > 1:
            return with_fields(tiling, {field: ceil_div(value, 2)})
    return tiling
