"""The blocks of the cache: how many sequences hold each, and what the free ones still contain."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    """A published block that nobody holds counts as free, and keeps its content until it is needed.

    State slots have a pool of the same kind.
    """

    def __init__(self, num_blocks: int) -> None:
        self.published: dict[Hashable, int] = {}  # by content
        self._contents: dict[int, Hashable] = {}  # the reverse
        self._holders: list[int] = []
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.grow(num_blocks)

    @property
    def num_blocks(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return self.num_blocks - self.num_free

    def grow(self, num_blocks: int) -> None:
        self._blank[:0] = reversed(range(self.num_blocks, num_blocks))
        self._holders += [0] * (num_blocks - self.num_blocks)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self.published[self._contents.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are held or published."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] += 1

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def release(self, blocks: Iterable[int]) -> None:
        """The first of these is the first to be evicted."""
        holders = self._holders
        for block in blocks:
            holders[block] -= 1
            if holders[block]:
                continue
            if block in self._contents:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, content: Hashable) -> None:
        """Let a full block be found by its content, unless another with that content came first."""
        if self.published.setdefault(content, block) == block:
            self._contents[block] = content

    def withdraw(self, block: int) -> None:
        """Its only holder is about to overwrite the block."""
        if block in self._contents:
            del self.published[self._contents.pop(block)]

    def evict_first(self, content: Hashable) -> None:
        """This is the least useful of all that the free blocks contain."""
        if (block := self.published.get(content, -1)) in self._evictable:
            self._evictable.move_to_end(block, last=False)
