"""A table of each sequence's blocks that stays on the device, so that a step sends only what changed."""

from typing import Any

import numpy as np

from pagedcl.cl_kernels.arrays import check_range, integers, whole_number
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.errors import CapacityError, InputError


class BlockTable:
    """One row of block ids for each sequence. Changes reach the device at the next `commit`."""

    def __init__(self, max_rows: int, max_blocks_per_row: int, device: Device) -> None:
        self.max_rows = whole_number(max_rows, "max_rows", 1)
        self.max_blocks_per_row = whole_number(max_blocks_per_row, "max_blocks_per_row", 1)
        entries = self.max_rows * self.max_blocks_per_row
        if entries >= 2**31:
            raise CapacityError(f"a block table cannot have {entries:,} entries")
        self.device = device
        self.buffer = self.device.zeros(4 * entries, "the block table")
        self.generation = 0  # grows whenever plans made from the table go out of date
        self._blocks = np.zeros((self.max_rows, self.max_blocks_per_row), np.int32)
        self._lengths = np.zeros(self.max_rows, np.int32)
        self._largest = np.full(self.max_rows, -1, np.int32)
        self._changed_from: dict[int, int] = {}  # row -> its first entry that the device may lack

    def __getitem__(self, row: int) -> list[int]:
        return self._blocks[self._row(row), : self._lengths[row]].tolist()

    def append(self, row: int, blocks: Any) -> None:
        row, blocks = self._row(row), integers(blocks, "blocks")
        check_range(blocks, "blocks", 0, 2**31)
        start = int(self._lengths[row])
        if start + len(blocks) > self.max_blocks_per_row:
            raise CapacityError(
                f"row {row} cannot hold {start + len(blocks)} blocks, only {self.max_blocks_per_row}"
            )
        self._blocks[row, start : start + len(blocks)] = blocks
        self._lengths[row] += len(blocks)
        self._largest[row] = blocks.max(initial=self._largest[row])
        self._changed_from.setdefault(row, start)

    def clear(self, row: int) -> None:
        row = self._row(row)
        self._lengths[row], self._largest[row] = 0, -1
        self._changed_from.pop(row, None)
        self.generation += 1

    def move(self, source: int, target: int) -> None:
        """The target's blocks are replaced by the source's, and the source is left empty."""
        blocks, target = self[source], self._row(target)
        self.clear(source)
        self.clear(target)
        self.append(target, blocks)

    def swap(self, first: int, second: int) -> None:
        if self._row(first) != self._row(second):
            blocks = self[second]
            self.move(first, second)
            self.append(first, blocks)

    def commit(self) -> int:
        """Send the changed entries, without waiting for the device. Returns how many there were."""
        width = self.max_blocks_per_row
        spans = [
            range(row * width + start, row * width + self._lengths[row])
            for row, start in self._changed_from.items()
        ]
        changed = np.fromiter((index for span in spans for index in span), np.int32)
        if len(changed):

            def write(memory: np.ndarray) -> None:
                memory[0::2], memory[1::2] = changed, self._blocks.reshape(-1)[changed]

            changes = self.device.uploader.pool.allocate(8 * len(changed))
            self.device.uploader.send(changes, 2 * len(changed), write)
            program = self.device.build("attention/block_table.cl")
            replay(
                self.device.queue, [Launch(program, "apply_changes", [self.buffer, changes], changed.shape)]
            )
        self._changed_from.clear()
        return len(changed)

    def describe(self, rows: Any, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """For the planner: all entries, where these rows start, their lengths, and their largest block."""
        rows = np.arange(count, dtype=np.int32) if rows is None else integers(rows, "rows")
        if len(rows) != count:
            raise InputError(f"{count} sequences need as many rows of the block table, not {len(rows)}")
        check_range(rows, "rows", 0, self.max_rows)
        largest = int(self._largest[rows].max(initial=-1))
        return self._blocks.reshape(-1), rows * self.max_blocks_per_row, self._lengths[rows], largest

    def _row(self, row: int) -> int:
        return whole_number(row, "row", 0, self.max_rows - 1)
