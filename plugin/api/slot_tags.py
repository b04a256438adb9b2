"""Keeping the device's cache in step with the cache tensors that the caller of a paged model holds.

Keys and values stay on the device. For each token, the caller's tensors get a tag in their place: a random
number that names that write. So a block that the caller copies shows by its tags, and is copied on the
device too. Tags that the device's cache does not have are refused. A recurrent state is tagged likewise.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from pagedcl.cache.block_manager import NO_SLOT
from pagedcl.errors import InputError
from pagedcl.runtime.step import StepInputs, Values

Slots: TypeAlias = tuple[np.ndarray, np.ndarray]  # blocks, and offsets in them

_TAG_BYTES = 8


def tags_in(cache: np.ndarray, block_size: int) -> np.ndarray | None:
    """A view, [blocks, block size], of the first bytes of each token in a cache tensor, if it has room."""
    if not (cache.size and cache.flags.writeable and cache.flags.c_contiguous):
        return None
    by_head = cache.ndim == 4  # [blocks, heads, block size, size], or else [blocks, block size * width]
    token_bytes = cache.strides[1 if by_head else 0] // block_size
    if token_bytes < _TAG_BYTES:
        return None
    return np.ndarray(
        (len(cache), block_size), np.uint64, cache.view(np.uint8), 0, (cache.strides[0], token_bytes)
    )


class SlotTags:
    """The tag of each slot of one request's cache. `tensors` are views from `tags_in`."""

    _MISSING = (
        "this request does not hold the past tokens of block {}. Each request keeps its own keys and values "
        "on the device: it follows a copy of one of its blocks in all cache tensors, but not another "
        "request's tensors, or any other change to them"
    )

    def __init__(self, block_size: int, window: int) -> None:
        self._block_size, self._window = block_size, window
        self._on_device = np.zeros((0, block_size), np.uint64)  # 0 where nothing was written
        self._last_tensors: Sequence[np.ndarray] = ()
        self._random = np.random.default_rng()

    @contextmanager
    def following(self, step: StepInputs, tensors: Sequence[np.ndarray]) -> Iterator[list[tuple[int, int]]]:
        """Goes around a step. Gives the (source, target) blocks to copy first, or refuses the step."""
        read, written = self._slots(step)
        are_blank, copies = self._are_blank(read, tensors), self._copies(read, tensors)
        sources, targets = np.array(copies, int).reshape(-1, 2).T
        copied = self._on_device[sources]
        self._on_device[targets] = self._on_device[written] = 0  # unknown, should the step fail
        yield copies
        self._on_device[targets] = copied
        self._on_device[written] = self._random.integers(1, 2**64, len(written[0]), np.uint64)
        for slots in (read, written) if are_blank else (written,):
            for tensor in tensors:
                tensor[slots] = self._on_device[slots]
        self._last_tensors = tensors

    def check(self, step: StepInputs, tensors: Sequence[np.ndarray]) -> None:
        """Refuse what `following` would, and change nothing."""
        self._copies(self._slots(step)[0], tensors)

    def _are_blank(self, read: Slots, tensors: Sequence[np.ndarray]) -> bool:
        """New tensors without a tag only say how large the cache is."""
        are_new = not any(map(np.may_share_memory, tensors, self._last_tensors))
        return are_new and not any(tensor[read].any() for tensor in tensors)

    def _copies(self, read: Slots, tensors: Sequence[np.ndarray]) -> list[tuple[int, int]]:
        wanted = self._on_device[read] if self._are_blank(read, tensors) else _common_tags(tensors, read)
        (blocks, offsets), copies = read, []
        for target in np.unique(blocks[(wanted != self._on_device[read]) | (wanted == 0)]).tolist():
            inside = blocks == target
            sources = np.flatnonzero((self._on_device[:, offsets[inside]] == wanted[inside]).all(axis=1))
            if not len(sources) or not wanted[inside].all():
                raise InputError(self._MISSING.format(target))
            copies.append((int(sources[0]), target))
        return copies

    def _slots(self, step: StepInputs) -> tuple[Slots, Slots]:
        """Those that the step reads from earlier steps, and those that it writes."""
        past, new = np.asarray(step.past_lens, int), np.diff(step.subsequence_begins)
        first_read = np.maximum(past + 1 - self._window, 0) if self._window else np.zeros_like(past)
        read = self._slots_from(step, first_read, (past - first_read) * (new > 0))
        written = self._slots_from(step, past, new)
        if len(np.unique(written)) < len(written):
            raise InputError("two new tokens would be written to one slot: block_indices repeats a block")
        self._make_room(step.block_tables[0])
        earlier = read[~np.isin(read, written)]
        return np.divmod(earlier, self._block_size), np.divmod(written, self._block_size)

    def _make_room(self, blocks: Values) -> None:
        if (missing := int(np.max(blocks, initial=0)) + 1 - len(self._on_device)) > 0:
            self._on_device = np.pad(self._on_device, [(0, max(missing, len(self._on_device))), (0, 0)])

    def _slots_from(self, step: StepInputs, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The slots of `counts` tokens of each sequence, from its position in `starts`."""
        positions = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        index, offsets = np.divmod(positions, self._block_size)
        blocks = np.take(step.block_tables[0], np.repeat(step.block_table_begins[:-1], counts) + index)
        return blocks.astype(int) * self._block_size + offsets


class StateTags(SlotTags):
    """A state slot is like a block of one token, which every step of its sequence reads and writes."""

    _MISSING = (
        "this request does not hold a state in slot {}. Each request keeps its own states on the device: it "
        "follows a copy of one of its slots in all state tensors, if the source has not gone on since, but "
        "not another request's tensors, or any other change to them"
    )

    def __init__(self) -> None:
        super().__init__(block_size=1, window=0)

    def _slots(self, step: StepInputs) -> tuple[Slots, Slots]:
        sources, written = np.asarray(step.state_slots)[np.diff(step.subsequence_begins) > 0].T
        read = sources[sources != NO_SLOT]
        self._make_room(written)
        return (read, np.zeros_like(read)), (written, np.zeros_like(written))


def _common_tags(tensors: Sequence[np.ndarray], slots: Slots) -> np.ndarray:
    """0 where the tensors differ."""
    tags = np.stack([tensor[slots] for tensor in tensors])
    return np.where((tags == tags[0]).all(axis=0), tags[0], 0)
