"""Who holds which block of the KV cache. Bookkeeping only: the caller moves the data."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pagedcl.errors import CapacityError


@dataclass
class BlockList:
    """The blocks of one sequence, in order. An empty one is a new sequence."""

    blocks: list[int] = field(default_factory=list)
    length: int = 0  # tokens that have a slot
    dropped: int = 0  # leading blocks given back because the window passed them; their ids are stale
    published: int = 0  # leading blocks that the prefix cache knows
    prefix: int | str = 0  # the serial number of the content of those blocks; before the first, the salt


class PrefixKey(NamedTuple):
    """The content of a full block. A dict compares whole keys, so equal hashes alone never match."""

    parent: int | str  # the serial number of everything before it; never reused, unlike a block's id
    tokens: tuple[int, ...]


class BlockManager:
    """Reference-counted blocks with forks, copy-on-write and a prefix cache.

    A published block that nobody holds counts as free, and keeps its content until it is needed.
    """

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self._holders: list[int] = []
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached: dict[PrefixKey, tuple[int, int]] = {}  # to the block and its serial number
        self._keys: dict[int, PrefixKey] = {}
        self._serials = itertools.count(1)
        self.grow(num_blocks)

    @property
    def num_blocks(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def grow(self, num_blocks: int) -> None:
        """Enlarge the pool to `num_blocks`."""
        self._blank[:0] = reversed(range(self.num_blocks, num_blocks))
        self._holders += [0] * (num_blocks - self.num_blocks)

    def blocks_needed(self, sequence: BlockList, tokens: int) -> int:
        """How many free blocks `append` would take."""
        new = -(-(sequence.length + tokens) // self.block_size) - len(sequence.blocks)
        return new + (tokens > 0 and self._shares_open_block(sequence))

    def room_for(self, sequence: BlockList) -> int:
        """The most tokens that `append` would accept."""
        blocks = len(sequence.blocks) + self.num_free - self._shares_open_block(sequence)
        return max(0, blocks * self.block_size - sequence.length)

    def append(self, sequence: BlockList, tokens: int) -> list[tuple[int, int]]:
        """Give slots to more tokens. Returns the (source, target) blocks to copy before writing them."""
        needed = self.blocks_needed(sequence, tokens)
        if needed > self.num_free:
            raise CapacityError(f"{tokens} more tokens need {needed} cache blocks; {self.num_free} are free")
        copies = []
        if needed and self._shares_open_block(sequence):
            shared, sequence.blocks[-1] = sequence.blocks[-1], self._take()
            self._let_go(shared)
            copies.append((shared, sequence.blocks[-1]))
        sequence.blocks += [self._take() for _ in range(needed - len(copies))]
        sequence.length += tokens
        return copies

    def fork(self, sequence: BlockList) -> BlockList:
        """A second sequence with the same tokens, sharing every block."""
        for block in sequence.blocks[sequence.dropped :]:
            self._holders[block] += 1
        return replace(sequence, blocks=list(sequence.blocks))

    def release(self, sequence: BlockList) -> None:
        """Give back every block, leaving the sequence empty."""
        for block in reversed(sequence.blocks[sequence.dropped :]):  # so that a prefix outlives its tail
            self._let_go(block)
        vars(sequence).update(vars(BlockList()))

    def release_behind(self, sequence: BlockList, window: int) -> None:
        """Give back the blocks that no later token can see. The window counts the token itself."""
        while sequence.dropped < (sequence.length + 1 - window) // self.block_size:
            self._let_go(sequence.blocks[sequence.dropped])
            sequence.dropped += 1

    def publish(self, sequence: BlockList, tokens: Sequence[int]) -> None:
        """Offer the sequence's full blocks, which hold `tokens`, to later calls of `match`."""
        full = min(sequence.length, len(tokens)) // self.block_size
        while sequence.dropped <= sequence.published < full:
            key, block = self._next_key(sequence, tokens), sequence.blocks[sequence.published]
            if key not in self._cached:
                if block in self._keys:  # a fork published it under a prefix since evicted
                    return
                self._cached[key] = block, next(self._serials)
                self._keys[block] = key
            sequence.prefix = self._cached[key][1]
            sequence.published += 1

    def match(self, tokens: Sequence[int], salt: str | None = None) -> BlockList:
        """A new sequence that holds as many leading blocks of `tokens` as are cached."""
        sequence = BlockList(prefix=salt or 0)
        while found := self._cached.get(self._next_key(sequence, tokens)):
            block, sequence.prefix = found
            self._evictable.pop(block, None)
            self._holders[block] += 1
            sequence.blocks.append(block)
            sequence.published += 1
            sequence.length += self.block_size
        return sequence

    def _next_key(self, sequence: BlockList, tokens: Sequence[int]) -> PrefixKey:
        start = sequence.published * self.block_size
        return PrefixKey(sequence.prefix, tuple(tokens[start : start + self.block_size]))

    def _shares_open_block(self, sequence: BlockList) -> bool:
        return sequence.length % self.block_size > 0 and self._holders[sequence.blocks[-1]] > 1

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._cached[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def _let_go(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] > 0:
            return
        if block in self._keys:
            self._evictable[block] = None
        else:
            self._blank.append(block)
