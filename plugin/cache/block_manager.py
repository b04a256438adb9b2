"""Which blocks each sequence holds in each cache group: forks, windows and the prefix cache."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pagedcl.cache.block_pool import BlockPool
from pagedcl.cache.groups import most_blocks_held
from pagedcl.errors import CapacityError

NO_SLOT = -1  # a recurrent state of zeros
_NOT_CACHED = -1


@dataclass(eq=False)
class BlockList:
    """The blocks of one sequence. An empty one is a new sequence."""

    # [token // block_size, group], flat. Ids that a window has passed are stale, and are never read.
    blocks: array = field(default_factory=lambda: array("i"))
    length: int = 0  # tokens that have a slot
    windows_at: int = 0  # the position for which the blocks behind the windows were last given back
    published: int = 0  # how many leading blocks of each group were offered to the prefix cache
    # Only for a model with recurrent layers: see state_manager.py.
    slot: int = NO_SLOT  # holds their state after `length` tokens
    snapshot_at: tuple[int, ...] = ()  # the lengths at which a step should end, for a snapshot that lasts
    last_snapshot: bytes | None = None  # the digest of one that its next makes obsolete


class Chunk(NamedTuple):
    """The tokens of a sequence that one step computes. They have their slots."""

    sequence: BlockList
    start: int
    end: int
    copies: list[tuple[int, int]]  # (source, target) blocks, to copy before the tokens are written
    state: tuple[int, int] | None = None  # the (source, target) slots of recurrent layers


class BlockManager:
    """`windows` has each cache group's window, or 0. The groups draw on one pool of `num_blocks`."""

    def __init__(self, num_blocks: int, block_size: int, windows: Sequence[int] = (0,)) -> None:
        self.pool = BlockPool(num_blocks)
        self.slots = BlockPool(0)  # for recurrent state, which `StateManager` hands out
        self.block_size = block_size
        self.windows = windows
        self.groups = len(windows)
        self._has_windows = any(windows)

    def emptied(self) -> "BlockManager":
        """A new manager of the same cache."""
        return BlockManager(self.pool.num_blocks, self.block_size, self.windows)

    @property
    def capacity(self) -> float:
        """The most tokens that one sequence can put through the cache."""
        size, pool = self.block_size, self.pool.num_blocks
        lengths = range(size, (pool + 2) * size, size)
        fitting = bisect_right(lengths, pool, key=lambda length: most_blocks_held(self.windows, size, length))
        return math.inf if fitting > pool else fitting * size

    def blocks_needed(self, sequence: BlockList, tokens: int) -> int:
        """How many free blocks `append` would take."""
        return self.groups * self._needed_in_a_group(sequence, tokens)

    def blocks_kept(self, sequence: BlockList, tokens: int) -> int:
        """How many more blocks the sequence needs for these tokens, if they come a few at a time."""
        return sum(
            self._needed_in_a_group(sequence, min(tokens, window or tokens)) for window in self.windows
        )

    def room_for(self, sequence: BlockList) -> int:
        """The most tokens that `append` would accept."""
        blocks = (len(sequence.blocks) + self.pool.num_free) // self.groups - self.shares_last_block(sequence)
        return max(0, blocks * self.block_size - sequence.length)

    def lacks_slot(self, sequence: BlockList) -> bool:
        """Whether there is nowhere to write its next recurrent state."""
        return False

    def shares_last_block(self, sequence: BlockList) -> bool:
        """Whether its next token would go into a block that another sequence holds too."""
        return sequence.length % self.block_size > 0 and self.pool.is_shared(sequence.blocks[-1])

    def append(self, sequence: BlockList, tokens: int) -> Chunk:
        """Give slots to more tokens."""
        pool, blocks, copies = self.pool, sequence.blocks, []
        if needed := self.blocks_needed(sequence, tokens):
            if needed > pool.num_free:
                raise CapacityError(
                    f"{tokens} more tokens need {needed} cache blocks; {pool.num_free} are free"
                )
            for last in range(-self.groups, 0) if self.shares_last_block(sequence) else ():
                shared, blocks[last] = blocks[last], pool.allocate()
                pool.release([shared])
                copies.append((shared, blocks[last]))
            blocks.extend(pool.allocate() for _ in range(needed - len(copies)))
        sequence.length += tokens
        return Chunk(sequence, sequence.length - tokens, sequence.length, copies)

    def append_in_place(self, sequence: BlockList) -> Chunk | None:
        """A quicker `append` of one token, or None unless it fits in what the sequence has to itself."""
        length = sequence.length
        if not length % self.block_size or self.pool.is_shared(sequence.blocks[-1]):
            return None
        sequence.length = length + 1
        return Chunk(sequence, length, length + 1, [])

    def truncate(self, sequence: BlockList, length: int) -> None:
        """Give back the slots past `length`, which `publish` and `release_behind` must not have seen."""
        kept = self.groups * -(-length // self.block_size)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]
        sequence.length = length

    @contextmanager
    def undoing_on_error(self, sequences: Sequence[BlockList]) -> Iterator[None]:
        """Goes around steps. They write only past the old lengths, so what lies before those is intact."""
        lengths = [sequence.length for sequence in sequences]
        try:
            yield
        except BaseException:
            for sequence, length in zip(sequences, lengths, strict=True):
                self.truncate(sequence, length)
            raise

    def fork(self, sequence: BlockList) -> BlockList:
        """A second sequence with the same tokens, sharing every block."""
        self.pool.share(self._held(sequence))
        return replace(sequence, blocks=sequence.blocks[:])

    def release(self, sequence: BlockList) -> None:
        """Give back every block, leaving the sequence empty."""
        self.pool.release(reversed(self._held(sequence)))  # so that a prefix outlives its tail
        vars(sequence).update(vars(BlockList()))

    def release_behind(self, sequence: BlockList) -> None:
        """Give back the blocks that no later token can see."""
        if self._has_windows:
            before, now = self._first_seen(sequence.windows_at), self._first_seen(sequence.length)
            for group in range(self.groups) if before != now else ():
                start, end = before[group] * self.groups, now[group] * self.groups
                self.pool.release(sequence.blocks[start + group : end : self.groups])
            sequence.windows_at = sequence.length

    def publish(self, sequence: BlockList, digests: Sequence[bytes]) -> None:
        """Offer the sequence's full blocks to later calls of `match`, as far as it has digests for them."""
        if len(digests) > sequence.published:
            full = max(min(sequence.length // self.block_size, len(digests)), sequence.published)
            for group, first in enumerate(self._first_seen(sequence.windows_at)):
                for index in range(max(first, sequence.published), full):
                    self.pool.publish(sequence.blocks[index * self.groups + group], (digests[index], group))
            sequence.published = full

    def match(self, digests: Sequence[bytes], prompt_tokens: int = 0) -> BlockList:
        """A new sequence that holds the longest prefix of which all that its next token sees is cached.

        Later sequences are likely to repeat its first `prompt_tokens`.
        """
        find, count = self.pool.published.get, len(digests)
        tables = [[find((digest, group), _NOT_CACHED) for digest in digests] for group in range(self.groups)]
        # A shorter prefix that still has a missing block would see it too, so cut before the first.
        while gaps := [
            table.index(_NOT_CACHED, first)
            for table, first in zip(tables, self._first_seen(count * self.block_size), strict=True)
            if _NOT_CACHED in table[first:count]
        ]:
            count = min(gaps)
        blocks = np.maximum(np.array(tables, np.int32)[:, :count].T, 0)
        length = count * self.block_size
        return self.fork(BlockList(array("i", blocks.tobytes()), length, length, count))

    def _needed_in_a_group(self, sequence: BlockList, tokens: int) -> int:
        new = -(-(sequence.length + tokens) // self.block_size) - len(sequence.blocks) // self.groups
        return new + (tokens > 0 and self.shares_last_block(sequence))

    def _first_seen(self, position: int) -> list[int]:
        """For each group, the index of the first block that the token at this position reads."""
        return [max(position + 1 - window, 0) // self.block_size if window else 0 for window in self.windows]

    def _held(self, sequence: BlockList) -> Sequence[int]:
        if not sequence.windows_at or not self._has_windows:
            return sequence.blocks
        firsts, groups = self._first_seen(sequence.windows_at), self.groups
        return [block for at, block in enumerate(sequence.blocks) if at // groups >= firsts[at % groups]]
