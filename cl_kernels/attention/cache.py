"""One layer's KV cache on the device. cache_layout.cl has its layout, which callers never see."""

import struct
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import (
    Array,
    check_range,
    checked_tokens,
    integers,
    is_on_device,
    on_host,
    to_device,
    whole_number,
)
from pagedcl.cl_kernels.attention.digits import KeyDigits
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.layout import Layout
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.launch import Argument, Launch, Rows, replay
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.errors import CapacityError, InputError

_WORK_GROUP = 64
_SAMPLED_KEYS = 256
_alive: "weakref.WeakSet[KVCache]" = weakref.WeakSet()


@dataclass(frozen=True)
class SwappedBlocks:
    """Blocks in host memory, as `KVCache.swap_out` gives them and `swap_in` takes them."""

    layout: Layout
    count: int
    contents: tuple[np.ndarray, ...]
    copies: tuple[cl.Event, ...]  # the contents are there once these are complete
    digits: KeyDigits | None = None


class KVCache:
    """Everything here runs on the device's queue, in order with attention.

    If it `watches_keys` and is quantised, the first keys that it is given decide its `digits`.
    """

    def __init__(
        self,
        device: Device,
        geometry: Geometry,
        num_blocks: int,
        digits: KeyDigits | None = None,
        watches_keys: bool = False,
    ) -> None:
        self.device = device
        self.geometry = geometry
        self.block_size = geometry.block_size or 1
        self.num_blocks = whole_number(num_blocks, "num_blocks", 0, 2**63)
        self.num_slots = self.num_blocks * self.block_size
        self.is_undecided = watches_keys and KeyDigits.may_serve(geometry)
        self._lay_out(digits)
        _alive.add(self)

    @property
    def program(self) -> cl.Program:
        """That writes, reads and copies it."""
        return _program(self.device, self.layout)

    def serves(self, device: Device, geometry: Geometry) -> bool:
        same_layout = device is self.device or Layout.of(device, self.layout.geometry) == self.layout
        return same_layout and geometry == self.geometry and device.queue == self.device.queue

    def look_at(self, key: Any, value: Any, slots: np.ndarray) -> None:
        """Before checked tokens are written. Zeros and NaN, as in a trial run, decide nothing."""
        if not self.is_undecided:
            return
        written = np.flatnonzero(slots >= 0)
        tensors = [self._on_host(each) for each in (key, value)]
        if not any(_has_numbers(each, written) for each in tensors):
            return
        sample = tensors[0][written[:: ceil_div(len(written), _SAMPLED_KEYS)]].astype(np.float64)
        magnitudes = np.sqrt(np.square(np.nan_to_num(sample, posinf=0, neginf=0)).mean(axis=0))
        self._decide(KeyDigits.choose(self.geometry, magnitudes))

    def write(self, key: Array, value: Array, slot_mapping: Any) -> None:
        """Store token i at slot `block * block_size + offset`, or skip it if its slot is -1."""
        slots = integers(slot_mapping, "slot_mapping")
        check_range(slots, "slot_mapping", -1, self.num_slots)
        key, value = self.checked_tokens(key, value, len(slots))
        self.look_at(key, value, slots)
        if len(slots):
            launch = self.bind_write(*self.upload_tokens(key, value), self.device.upload(slots), len(slots))
            replay(self.device.queue, [launch])

    def read(self, slot_mapping: Any) -> tuple[np.ndarray, np.ndarray]:
        """The keys and values at these slots, as attention sees them."""
        geometry, device = self.layout.geometry, self.device
        slots = integers(slot_mapping, "slot_mapping")
        check_range(slots, "slot_mapping", 0, self.num_slots)
        dtype = FLOAT_TYPES[geometry.dtype]
        shapes = [(len(slots), geometry.kv_heads * size) for size in geometry.stored_sizes]
        buffers = [device.allocate(rows * width * dtype.itemsize) for rows, width in shapes]
        arguments = [
            self.keys,
            self.values,
            buffers[0],
            buffers[-1],
            device.upload(slots),
            np.int32(len(slots)),
        ]
        replay(device.queue, [self._launch("read_cache", arguments, len(slots))])
        arrays = [
            device.download(buffer, shape, dtype) for buffer, shape in zip(buffers, shapes, strict=True)
        ]
        if geometry.v_in_k:
            latent = arrays[0].reshape(len(slots), geometry.kv_heads, geometry.k_size)[
                :, :, : geometry.v_size
            ]
            return arrays[0], latent.reshape(len(slots), geometry.kv_heads * geometry.v_size)
        return self.digits.join(arrays[0]) if self.digits else arrays[0], arrays[1]

    def copy_blocks(self, sources: Any, targets: Any) -> None:
        """Each target gets what its source held before the call."""
        sources, targets = self._blocks(sources, "sources"), self._blocks(targets, "targets", len(sources))
        if np.isin(sources, targets).any():
            self._gather(sources)._copy_to(self, np.arange(len(sources)), targets)
        else:
            self._copy_to(self, sources, targets)

    def swap_out(self, blocks: Any) -> SwappedBlocks:
        """Copy blocks to the host, without waiting. They may be overwritten right away."""
        gathered = self._gather(self._blocks(blocks, "blocks"))
        contents = tuple(np.empty(size, np.uint8) for size in gathered._sizes)
        copies = tuple(
            cl.enqueue_copy(self.device.queue, content, buffer, is_blocking=False)
            for content, buffer in zip(contents, gathered._buffers, strict=True)
        )
        return SwappedBlocks(self.layout, gathered.num_blocks, contents, copies, self.digits)

    def swap_in(self, swapped: SwappedBlocks, blocks: Any) -> None:
        if not isinstance(swapped, SwappedBlocks) or not self._can_hold(swapped):
            raise InputError(
                "swap_in needs what swap_out returned, from a cache of the same sizes, types and back end"
            )
        blocks = self._blocks(blocks, "blocks", swapped.count)
        gathered = KVCache(self.device, self.geometry, swapped.count, swapped.digits)
        for content, buffer, copy in zip(swapped.contents, gathered._buffers, swapped.copies, strict=True):
            copy.wait()
            self.device.write(buffer, content)
        if self.is_undecided and swapped.count:
            self._decide(swapped.digits)
        if swapped.digits == self.digits:
            gathered._copy_to(self, np.arange(swapped.count), blocks)
        else:  # they come from a cache that met other keys first, and are quantised again
            slots = blocks[:, None] * self.block_size + np.arange(self.block_size)
            self.write(*gathered.read(np.arange(slots.size)), slots.ravel())

    def resized(self, num_blocks: int) -> "KVCache":
        """A new cache with the contents of the blocks that both have."""
        other = KVCache(self.device, self.geometry, num_blocks, self.digits, self.is_undecided)
        for source, target in zip(self._buffers, other._buffers, strict=True):
            cl.enqueue_copy(self.device.queue, target, source, byte_count=min(source.size, target.size))
        return other

    def checked_tokens(self, key: Array, value: Array, tokens: int) -> tuple[Any, Any]:
        device, geometry, dtype = self.device, self.geometry, self.geometry.dtype
        key = checked_tokens(device, key, "key", dtype, (tokens, geometry.kv_heads, geometry.k_size))
        if not geometry.v_in_k:
            value = checked_tokens(
                device, value, "value", dtype, (tokens, geometry.kv_heads, geometry.v_size)
            )
        elif value is not None:
            raise InputError("value must be None: a latent cache takes its values from the keys")
        return key, value

    def upload_tokens(self, key: Any, value: Any) -> tuple[Rows, Rows]:
        keys = to_device(self.device, key).as_rows()
        return keys, keys if value is None else to_device(self.device, value).as_rows()

    def bind_write(self, key: Rows, value: Rows, slots: cl.Buffer, tokens: int) -> Launch:
        places = struct.pack("4q", key.stride, value.stride, key.offset, value.offset)
        arguments = [self.keys, self.values, key.buffer, value.buffer, places, slots, np.int32(tokens)]
        if not self.digits:
            return self._launch("write_cache", arguments, tokens)
        program = _program(self.device, self.layout, self.digits)
        return self._launch("write_digits", [*arguments, self._columns], tokens, program)

    def bind_widening(self, query: Rows, widened: cl.Buffer, slots: cl.Buffer, tokens: int) -> Launch:
        """Makes the queries that go with keys in digits."""
        place, stored = struct.pack("2q", query.stride, query.offset), self.layout.geometry
        arguments = [widened, query.buffer, place, slots, np.int32(tokens), self._columns]
        program = _program(self.device, self.layout, self.digits)
        return _launch(program, "widen_queries", arguments, tokens * stored.heads * stored.k_size)

    def _can_hold(self, swapped: SwappedBlocks) -> bool:
        plain = swapped.digits.plain if swapped.digits else swapped.layout.geometry
        return plain == self.geometry and swapped.layout == Layout.of(self.device, swapped.layout.geometry)

    def _decide(self, digits: KeyDigits | None) -> None:
        if digits:
            self._lay_out(digits)
        self.is_undecided = False

    def _lay_out(self, digits: KeyDigits | None) -> None:
        """Takes new buffers, of zeros."""
        device, stored = self.device, digits.stored if digits else self.geometry
        rows = round_up(max(self.num_slots, 1), 16) * stored.kv_heads
        sizes = [rows * stored.format.row_bytes(size) for size in stored.stored_sizes]
        self._check_room(sum(sizes))
        buffers = [device.allocate(size, f"a KV cache of {self.num_blocks:,} blocks") for size in sizes]
        for buffer in buffers:
            cl.enqueue_fill_buffer(device.queue, buffer, np.uint32(0), 0, buffer.size)
        self._columns = device.upload(digits.table()) if digits else None
        self._sizes, self._buffers, self.nbytes = sizes, buffers, sum(sizes)
        self.keys, self.values = buffers[0], buffers[-1]
        self.digits, self.layout = digits, Layout.of(device, stored)

    def _check_room(self, nbytes: int) -> None:
        """Drivers allocate lazily, and a processor's would swap: count what the caches hold already."""
        caps = self.device.caps
        others = (cache for cache in list(_alive) if cache is not self)
        held = sum(cache.nbytes for cache in others if cache.device.id == self.device.id)
        if nbytes + held > caps.global_memory:
            raise CapacityError(
                f"a KV cache of {self.num_blocks:,} blocks needs {nbytes:,} bytes; {caps.name} has "
                f"{caps.global_memory:,}, and other caches hold {held:,}"
            )
        if self.num_slots > 2**31:
            raise CapacityError(f"a KV cache can have 2^31 slots, not {self.num_slots:,}")

    def _on_host(self, tokens: Any) -> np.ndarray:
        lacks_queue = is_on_device(tokens) and tokens.queue is None
        return on_host(tokens.with_queue(self.device.queue) if lacks_queue else tokens, "the tokens")

    def _blocks(self, blocks: Any, name: str, distinct: int | None = None) -> np.ndarray:
        blocks = integers(blocks, name)
        check_range(blocks, name, 0, self.num_blocks)
        if distinct is not None and not len(blocks) == len(np.unique(blocks)) == distinct:
            raise InputError(f"{name} must be {distinct} different blocks")
        return blocks

    def _gather(self, blocks: np.ndarray) -> "KVCache":
        gathered = KVCache(self.device, self.geometry, len(blocks), self.digits)
        self._copy_to(gathered, blocks, np.arange(len(blocks)))
        return gathered

    def _copy_to(self, other: "KVCache", sources: np.ndarray, targets: np.ndarray) -> None:
        if not len(sources):
            return

        def write(memory: np.ndarray) -> None:
            memory[0::2], memory[1::2] = sources, targets

        pairs = self.device.uploader.pool.allocate(8 * len(sources))
        self.device.uploader.send(pairs, 2 * len(sources), write)
        arguments = [self.keys, self.values, other.keys, other.values, pairs, np.int32(len(sources))]
        replay(self.device.queue, [self._launch("copy_blocks", arguments, len(sources) * self.block_size)])

    def _launch(
        self, name: str, arguments: list[Argument], tokens: int, program: cl.Program | None = None
    ) -> Launch:
        """A work-item for each piece of these tokens."""
        stored = self.layout.geometry
        pieces = tokens * stored.kv_heads * sum(stored.format.width(size) for size in stored.stored_sizes)
        return _launch(program or self.program, name, arguments, pieces)


def _has_numbers(tensor: np.ndarray, rows: np.ndarray) -> bool:
    parts = (tensor[rows[first : first + _SAMPLED_KEYS]] for first in range(0, len(rows), _SAMPLED_KEYS))
    return any((np.isfinite(part) & (part != 0)).any() for part in parts)


def _launch(program: cl.Program, name: str, arguments: list[Argument], work_items: int) -> Launch:
    return Launch(program, name, arguments, (round_up(max(work_items, 1), _WORK_GROUP),), (_WORK_GROUP,))


@lru_cache(maxsize=256)
def _program(device: Device, layout: Layout, digits: KeyDigits | None = None) -> cl.Program:
    if digits:
        return layout.build(device, "attention/digits.cl", digits.defines())
    return layout.build(device, "attention/cache.cl")
