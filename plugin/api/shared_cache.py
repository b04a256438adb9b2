"""The paged cache that the requests of a stateful model share."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from pagedcl.cache.block_manager import BlockList, BlockManager
from pagedcl.cache.state_manager import StateManager
from pagedcl.cl_kernels.device.watchdog import token_cost, tokens_per_step
from pagedcl.runtime.executable import Executable, Timings
from pagedcl.runtime.paged_runner import PagedRunner
from pagedcl.runtime.step import StepInputs

_MOST_TOKENS = 2048  # in one step on the device; a longer input takes several


class SharedCache:
    """Each row of a batch is a list of blocks, and perhaps a state slot. The cache grows with its rows.

    A window frees nothing here, since the caller may read the whole state, or cut it short.
    """

    def __init__(self, executable: Executable, context_limit: int | None, masked: Collection[int]) -> None:
        self.runner = PagedRunner(executable, context_limit, masked=masked)
        self._has_state = bool(self.runner.states.nodes)
        self.blocks = self._new_manager()
        self.abandoned: deque[list[BlockList]] = deque()  # the collector may run while the lock is held
        widest = max(map(math.prod, self.runner.output_rows))
        fitting = max(1, executable.device.caps.max_buffer // (4 * widest or 1))
        self._in_time = tokens_per_step(executable.device, executable.precision)
        self.most_tokens = min(_MOST_TOKENS, self._in_time, 1 << fitting.bit_length() - 1)

    def new_rows(self, lengths: list[int]) -> list[BlockList]:
        """Rows with slots for this many tokens, and for any recurrent state, which the caller is to write."""
        rows = [BlockList() for _ in lengths]
        self._reserve(sum(map(self.blocks.blocks_needed, rows, lengths)), len(rows))
        for row, length in zip(rows, lengths, strict=True):
            self.blocks.append(row, length)
        return rows

    def extend(
        self,
        rows: list[BlockList],
        counts: list[int],
        tokens: Mapping[str, np.ndarray],
        sees_ahead: np.ndarray | None,
        timings: Timings | None,
    ) -> list[np.ndarray]:
        """Run `counts` more tokens for each row. Returns each output as [tokens, ...]."""
        runner = self.runner
        self._reserve(sum(map(self.blocks.blocks_needed, rows, counts)) + len(rows), len(rows))
        by_step, done = [], 0
        longest = max(row.length + count for row, count in zip(rows, counts, strict=True))
        most = min(self.most_tokens, -(-self._in_time // token_cost(longest)))
        for shares in _steps(rows, counts, _step_sizes(sum(counts), most, sees_ahead)):
            count = sum(share for _, share in shares)
            chunks = [self.blocks.append(row, share) for row, share in shares]
            values = {name: value[done : done + count] for name, value in tokens.items()}
            step = StepInputs.of(chunks, self.blocks.groups, values)
            if sees_ahead is not None and sees_ahead[done : done + count].any():
                step.sees_ahead = sees_ahead[done : done + count]
            outputs = runner.run(runner.prepare(step), timings)
            by_step.append(runner.download(outputs, count))
            done += count
            for row, _ in shares:
                self.blocks.release_behind(row)
        if not by_step:
            return [np.zeros((0, *row), np.float32) for row in runner.output_rows]
        return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*by_step, strict=True)]

    def slots(self, rows: Sequence[BlockList]) -> np.ndarray:
        """Where the tokens of these rows are in the cache."""
        size = self.runner.block_size
        by_row = [
            (np.array(row.blocks, int)[:, None] * size + np.arange(size)).ravel()[: row.length]
            for row in rows
        ]
        return np.concatenate(by_row)

    def release(self, rows: Sequence[BlockList]) -> None:
        for row in rows:
            self.blocks.release(row)

    def release_memory(self) -> None:
        self._reserve(0)
        if not self.blocks.pool.num_held and not self.blocks.slots.num_held:
            self.runner.resize_cache(0, 0)
            self.blocks = self._new_manager()

    def _new_manager(self) -> BlockManager:
        return (StateManager if self._has_state else BlockManager)(0, self.runner.block_size)

    def _reserve(self, blocks: int, slots: int = 0) -> None:
        """Make sure that this many blocks are free, and this many state slots if the model uses them."""
        while self.abandoned:
            self.release(self.abandoned.pop())
        pool, states = self.blocks.pool, self.blocks.slots
        # A row's next step writes to a second slot, so that an error can leave the first as it was.
        self.runner.grow_cache(
            pool.num_held + blocks, max(states.num_held, slots) + slots if self._has_state else 0
        )
        pool.grow(self.runner.cache.num_blocks)
        states.grow(self.runner.states.num_slots)


def _step_sizes(tokens: int, most: int, sees_ahead: np.ndarray | None) -> Iterator[int]:
    """Of at most `most` tokens. No step ends within an image, so a longer image is a step of its own."""
    while tokens:
        size = min(tokens, most)
        if sees_ahead is not None:
            ends = np.flatnonzero(sees_ahead[-tokens:] == 0) + 1
            size = int(ends[ends <= size].max(initial=ends[0]))
        yield size
        tokens -= size


def _steps(
    rows: list[BlockList], counts: list[int], sizes: Iterator[int]
) -> Iterator[list[tuple[BlockList, int]]]:
    """Divide the rows' new tokens, in order, into steps of these sizes."""
    step: list[tuple[BlockList, int]] = []
    room = 0
    for row, count in zip(rows, counts, strict=True):
        while count:
            room = room or next(sizes)
            step.append((row, taken := min(count, room)))
            count, room = count - taken, room - taken
            if not room:
                yield step
                step = []
