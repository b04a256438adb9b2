"""The paged cache that the requests of a stateful model share."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from pagedcl.cache.block_manager import BlockList, BlockManager
from pagedcl.cl_kernels.device.watchdog import tokens_per_step
from pagedcl.cl_kernels.pieces import ceil_div
from pagedcl.lowering.trace import download
from pagedcl.runtime.executable import Executable, Timings
from pagedcl.runtime.paged_runner import PagedRunner

_MOST_TOKENS = 2048  # in one step on the device; a longer input takes several


class SharedCache:
    """Each row of a batch is a list of blocks. The cache grows with the rows that it holds."""

    def __init__(self, executable: Executable, context_limit: int | None) -> None:
        self.runner = PagedRunner(executable, context_limit)
        self.blocks = BlockManager(0, self.runner.block_size)
        self.abandoned: deque[list[BlockList]] = deque()  # the collector may run while the lock is held
        self._output_rows = [
            [size or 0 for size in (value.dims or ())[1:]] for value in executable.graph.outputs
        ]
        widest = max(map(math.prod, self._output_rows))
        fitting = max(1, executable.device.caps.max_buffer // (4 * widest or 1))
        in_time = tokens_per_step(executable.device, executable.precision)
        self.most_tokens = min(_MOST_TOKENS, in_time, 1 << fitting.bit_length() - 1)

    def new_rows(self, lengths: list[int]) -> list[BlockList]:
        """Rows with slots for this many tokens, which the caller is to write."""
        rows = [BlockList() for _ in lengths]
        self._reserve(sum(map(self.blocks.blocks_needed, rows, lengths)))
        for row, length in zip(rows, lengths, strict=True):
            self.blocks.append(row, length)
        return rows

    def fork_start(self, row: BlockList, length: int) -> BlockList:
        """A new row that shares the first `length` tokens of this one."""
        return self.blocks.fork(BlockList(row.blocks[: ceil_div(length, self.runner.block_size)], length))

    def extend(
        self, rows: list[BlockList], counts: list[int], values: list[np.ndarray], timings: Timings | None
    ) -> list[np.ndarray]:
        """Run `counts` more tokens for each row. Returns each output as [tokens, ...]."""
        runner = self.runner
        self._reserve(sum(map(self.blocks.blocks_needed, rows, counts)) + len(rows))
        pieces, done = [], 0
        for step in _steps(rows, counts, self.most_tokens):
            past_lens = [row.length for row, _ in step]
            if copies := [copy for row, count in step for copy in self.blocks.append(row, count)]:
                runner.copy_blocks(*zip(*copies, strict=True))
            begins = list(itertools.accumulate((count for _, count in step), initial=0))
            block_begins = list(itertools.accumulate((len(row.blocks) for row, _ in step), initial=0))
            tables = past_lens, begins, [block for row, _ in step for block in row.blocks], block_begins
            outputs = runner.run(
                [value[done : done + begins[-1]] for value in values], tables, timings=timings
            )
            pieces.append([download(runner.device, view, rows=begins[-1]) for view in outputs])
            done += begins[-1]
        if not pieces:
            return [np.zeros((0, *row), np.float32) for row in self._output_rows]
        return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*pieces, strict=True)]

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
        if self.blocks.num_free == self.blocks.num_blocks:
            self.runner.drop()
            self.blocks = BlockManager(0, self.runner.block_size)

    def _reserve(self, blocks: int) -> None:
        """Make sure that this many blocks are free."""
        while self.abandoned:
            self.release(self.abandoned.pop())
        self.runner.grow(self.blocks.num_blocks + blocks - self.blocks.num_free)
        self.blocks.grow(self.runner.num_blocks)


def _steps(rows: list[BlockList], counts: list[int], most: int) -> Iterator[list[tuple[BlockList, int]]]:
    """Divide the rows' new tokens, in order, into steps of at most `most`."""
    step: list[tuple[BlockList, int]] = []
    room = most
    for row, count in zip(rows, counts, strict=True):
        while count:
            step.append((row, taken := min(count, room)))
            count, room = count - taken, room - taken
            if not room:
                yield step
                step, room = [], most
    if step:
        yield step
