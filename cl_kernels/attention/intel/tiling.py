"""How attention is divided among the subgroups of Intel's GPUs (see schedule.cl and workspace.cl)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.tiling import MAX_NARROW_TILES, MAX_WORK_GROUP, Tiling
from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.pieces import ceil_div, round_up

_SQUARE_BYTES = 512
_ARGUMENT_BYTES = 640  # workers.cl's copy of them, and padding
_CORE_LOCAL_BYTES = 128 << 10  # also where one work-group may have only half
_DECODE_SUBGROUPS = 8
_MOST_GROUPS_A_CORE = 8  # more would only split a sequence into more parts
# In units of eight registers: what queries, scores and output may take of 32, and leave room for the loads.
_XMX_REGISTERS = 25


@dataclass(frozen=True)
class SquareTiling(Tiling):
    """With one stage, each subgroup fetches for itself. With two, they share that work in local memory."""

    on_xmx: bool = False
    held_depth: int = 0  # tiles of a subgroup's queries that stay in registers
    local_width: int = 0  # tiles of its output that stay in local memory
    merged_rows: int = 4  # of each subgroup, in a round of epilogue.cl
    prefetch_steps: int = 1  # of direct_loader.cl

    @property
    def is_staged(self) -> bool:
        return self.stages == 2

    def input_bytes(self, geometry: Geometry) -> int:
        depth, width = _tiles(geometry)
        staged = self.is_staged * 2 * self.key_tiles * (depth + width)
        # A tile of queries is 32 bytes a lane. With XMX a lane has a row; without, a row has two lanes.
        query_bytes = self.rows * 32 * (1 if self.on_xmx else 2) * (depth - self.held_depth)
        output_bytes = self.key_groups * self.value_groups * self.rows * 64 * self.local_width
        return staged * _SQUARE_BYTES + max(query_bytes, _SQUARE_BYTES) + max(output_bytes, 2 * _SQUARE_BYTES)

    def result_bytes(self, geometry: Geometry) -> int:
        return self.key_groups * self.row_groups * self.merged_rows * (4 * round_up(geometry.v_size, 16) + 8)

    def local_bytes(self, geometry: Geometry) -> int:
        return max(self.input_bytes(geometry), self.result_bytes(geometry)) + _ARGUMENT_BYTES


def square_products(target: Target, geometry: Geometry) -> str | None:
    """The header under tile/ that multiplies by squares, or None if attention takes the general schedule.

    That also decides the layout of the cache.
    """
    format = geometry.format
    if format.operand == "f32" or geometry.v_in_k:
        return None
    whole_squares = all(format.width(size) % 2 == 0 for size in geometry.stored_sizes)
    if geometry.block_size and (geometry.block_size < 16 or not whole_squares):
        return None
    return {"xmx": "squares_xmx", "subgroups_intel": "squares_shuffled"}.get(target.backend.family)


def choose_square_tiling(target: Target, geometry: Geometry, wide: bool) -> SquareTiling:
    """The first that leaves a core room for enough work-groups, or else the smallest."""
    lanes, xmx = target.backend.lanes, target.backend.family == "xmx"
    # The output takes half of the registers. Without XMX, 16 lanes may have half as many as 8.
    value_groups = ceil_div(geometry.v_size, 128 if xmx or lanes == 8 else 64)
    row_groups = max(1, min(MAX_WORK_GROUP, target.caps.max_work_group) // lanes // value_groups)
    largest = SquareTiling(
        lanes if xmx else lanes // 2, row_groups, value_groups=value_groups, large_registers=xmx, on_xmx=xmx
    )
    if not xmx:  # with more than four tiles of output in registers, the compiler spills
        own_width = round_up(ceil_div(geometry.v_size, 16 * value_groups), geometry.format.pack)
        largest = replace(largest, local_width=max(0, own_width - 4))
    room = min(target.caps.local_memory, _CORE_LOCAL_BYTES // (2 if wide else _MOST_GROUPS_A_CORE))
    for tiling in _prefill_tilings(geometry, largest) if wide else _decode_tilings(geometry, largest):
        # Without XMX, a round of the epilogue has no registers for the rows of a later one.
        while xmx and tiling.merged_rows > 1 and tiling.result_bytes(geometry) + _ARGUMENT_BYTES > room:
            tiling = replace(tiling, merged_rows=tiling.merged_rows // 2)
        if tiling.local_bytes(geometry) <= room and is_allowed(target, geometry, tiling):
            break
    return tiling


def count_square_workers(target: Target, geometry: Geometry, tiling: SquareTiling) -> int:
    """How many work-groups the device runs at once."""
    caps = target.caps
    if caps.is_cpu:
        return caps.compute_units
    threads = caps.compute_units // caps.cores * (4 if tiling.large_registers else 7)
    by_memory = _CORE_LOCAL_BYTES >> (tiling.local_bytes(geometry) - 1).bit_length()  # given in powers of 2
    return caps.cores * max(1, min(threads // tiling.subgroups, by_memory, _MOST_GROUPS_A_CORE))


def is_allowed(target: Target, geometry: Geometry, tiling: SquareTiling) -> bool:
    """Whether the kernel's text allows the tiling, and the device has room for it."""
    depth, width = _tiles(geometry)
    if tiling.is_staged:
        sharers = tiling.row_groups * tiling.value_groups
        loads = tiling.key_groups == 1 and sharers % (2 * tiling.key_tiles) == 0
    else:
        loads = tiling.stages == 1 and tiling.held_depth % geometry.format.pack == 0
    return (
        loads
        and 0 <= tiling.held_depth <= depth
        and tiling.local_width % geometry.format.pack == 0
        and tiling.local_width < ceil_div(width, tiling.value_groups)
        and tiling.local_bytes(geometry) <= target.caps.local_memory
        and tiling.subgroups * target.backend.lanes <= min(MAX_WORK_GROUP, target.caps.max_work_group)
    )


def _decode_tilings(geometry: Geometry, largest: SquareTiling) -> Iterator[SquareTiling]:
    """They have the rows of one token's heads, so that their keys are read once."""
    row_groups = min(ceil_div(geometry.group, largest.tile_rows), MAX_NARROW_TILES, largest.row_groups)
    key_groups = max(1, min(largest.row_groups, _DECODE_SUBGROUPS // largest.value_groups) // row_groups)
    held_depth = min(_tiles(geometry)[0], 4) * largest.on_xmx
    for each in (key_groups, max(1, key_groups - 1)):
        yield replace(largest, row_groups=row_groups, key_groups=each, held_depth=held_depth)


def _prefill_tilings(geometry: Geometry, largest: SquareTiling) -> Iterator[SquareTiling]:
    """From the best to the smallest.

    With XMX, codes are decoded and dense tensors gathered once for the work-group. Arc A stages a plain cache
    too: it has no 64-bit sums, so an address in global memory costs it more than the load.
    """
    narrower = [replace(largest, row_groups=each) for each in range(largest.row_groups, 0, -1)]
    if not largest.on_xmx:
        yield from narrower
        return
    longer = [replace(largest, key_tiles=each) for each in ((4, 2) if geometry.v_size <= 64 else (2,))]
    staged = geometry.format.quantised or not geometry.block_size or largest.tile_rows == 8
    for stages in (2, 1) if staged else (1,):
        for each in (*longer, *narrower):
            if (held := _room_for_queries(geometry, replace(each, stages=stages))) >= 0:
                yield replace(each, stages=stages, held_depth=held)


def _room_for_queries(geometry: Geometry, tiling: SquareTiling) -> int:
    """How many tiles of them XMX's registers hold, counted in units of eight. A tile of sums takes two."""
    depth, width = _tiles(geometry)
    output = 2 * ceil_div(width, tiling.value_groups)
    weights = tiling.key_tiles
    # The halves of squares that a subgroup fetches for staging come when the scores have shrunk to weights.
    shares = max(1, tiling.subgroups // (2 * tiling.key_tiles))
    fetched = tiling.is_staged * ceil_div(
        8 * (ceil_div(depth, shares) + ceil_div(width, shares)), tiling.tile_rows
    )
    held = min(depth, _XMX_REGISTERS - output - weights - max(weights, fetched))
    return held if tiling.is_staged else held - held % geometry.format.pack


def _tiles(geometry: Geometry) -> tuple[int, int]:
    """Of a key and of a value, padded to the squares that they are fetched in."""
    pack = geometry.format.pack
    return round_up(ceil_div(geometry.k_size, 16), pack), round_up(ceil_div(geometry.v_size, 16), pack)
