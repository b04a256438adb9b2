"""The state of recurrent layers: a slot for each sequence beside its blocks, and snapshots for reuse.

A step reads a sequence's state from one slot and may write it to another, so nothing is ever copied. Forks
share a slot until they go on. A snapshot is a slot that its sequence left behind at the end of a block.

A state cannot be wound back, so a cached prefix ends where there is a snapshot. These are kept:

    shortly before the end of a prompt   a chat's next turn repeats it, though perhaps not the answer
    at the last full block               the next turn does repeat the answer, or a preempted request resumes
    where a prompt parts from others     they share a system prompt or a document, or are the same
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pagedcl.cache.block_manager import NO_SLOT, BlockList, BlockManager, Chunk
from pagedcl.errors import CapacityError

_REWRITTEN_TOKENS = 8  # at the end of a prompt: templates open an answer with tags that its history lacks
_FEWEST_SHARED_BLOCKS = 2  # that are worth a step of their own


class StateManager(BlockManager):
    """A `BlockManager` for a model that has recurrent layers too."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        windows: Sequence[int] = (0,),
        num_slots: int = 0,
        snapshots: bool = False,
    ) -> None:
        super().__init__(num_blocks, block_size, windows)
        self.slots.grow(num_slots)
        self._snapshots = snapshots
        # The slot that each of these sequences has left, and its length there. The step has yet to read it,
        # so no other may write to it before `release_behind`.
        self._left: dict[BlockList, tuple[int, int]] = {}

    def emptied(self) -> "StateManager":
        sizes = self.pool.num_blocks, self.block_size, self.windows, self.slots.num_blocks
        return StateManager(*sizes, self._snapshots)

    def room_for(self, sequence: BlockList) -> int:
        if self.lacks_slot(sequence):
            return 0
        ends = [end - sequence.length for end in sequence.snapshot_at if end > sequence.length]
        return min([super().room_for(sequence), *ends])

    def lacks_slot(self, sequence: BlockList) -> bool:
        return not self.slots.num_free and (sequence.slot == NO_SLOT or self.slots.is_shared(sequence.slot))

    def append(self, sequence: BlockList, tokens: int) -> Chunk:
        if self.lacks_slot(sequence):
            raise CapacityError(f"all {self.slots.num_blocks} state slots are in use")
        chunk, slots, source = super().append(sequence, tokens), self.slots, sequence.slot
        if source == NO_SLOT:
            sequence.slot = slots.allocate()
        elif slots.is_shared(source) or (self._snapshots and chunk.start % self.block_size == 0):
            if sequence.last_snapshot and chunk.start % self.block_size == 0:
                slots.evict_first(sequence.last_snapshot)
            if slots.num_free:
                self._left[sequence] = source, chunk.start
                sequence.slot = slots.allocate()
            else:
                slots.withdraw(source)
        return Chunk(*chunk[:-1], (source, sequence.slot))

    def append_in_place(self, sequence: BlockList) -> Chunk | None:
        if sequence.slot == NO_SLOT or self.slots.is_shared(sequence.slot):
            return None
        chunk = super().append_in_place(sequence)
        return chunk and Chunk(*chunk[:-1], (sequence.slot, sequence.slot))

    def fork(self, sequence: BlockList) -> BlockList:
        self.slots.share(_slots_of([sequence]))
        return super().fork(sequence)

    def release(self, sequence: BlockList) -> None:
        self._release_left(sequence)
        self.slots.release(_slots_of([sequence]))
        super().release(sequence)

    def release_behind(self, sequence: BlockList) -> None:
        self._release_left(sequence)
        super().release_behind(sequence)

    def publish(self, sequence: BlockList, digests: Sequence[bytes]) -> None:
        super().publish(sequence, digests)
        slot, length = self._left.get(sequence, (NO_SLOT, 0))
        count, rest = divmod(length, self.block_size)
        if count and not rest and (digest := digests[count - 1]) not in self.slots.published:
            self.slots.publish(slot, digest)
            sequence.last_snapshot = None if length in sequence.snapshot_at else digest

    def match(self, digests: Sequence[bytes], prompt_tokens: int = 0) -> BlockList:
        snapshots, size = self.slots.published, self.block_size
        sequence = super().match(digests)
        shared = sequence.length
        while (count := sequence.length // size) and digests[count - 1] not in snapshots:
            self.release(sequence)
            count = next((each for each in range(count, 0, -1) if digests[each - 1] in snapshots), 0)
            sequence = super().match(digests[:count])
        if count:
            sequence.slot = snapshots[digests[count - 1]]
            self.slots.share([sequence.slot])
        sequence.snapshot_at = ((prompt_tokens - _REWRITTEN_TOKENS) // size * size,)
        if shared - sequence.length >= _FEWEST_SHARED_BLOCKS * size or shared == len(digests) * size:
            sequence.snapshot_at += (shared,)
        return sequence

    @contextmanager
    def undoing_on_error(self, sequences: Sequence[BlockList]) -> Iterator[None]:
        before, held = [sequence.slot for sequence in sequences], _slots_of(sequences)
        self.slots.share(held)  # so that steps write elsewhere
        try:
            with super().undoing_on_error(sequences):
                yield
        except BaseException:
            held = _slots_of(sequences)
            for sequence, slot in zip(sequences, before, strict=True):
                self._release_left(sequence)
                sequence.slot = slot
            raise
        finally:
            self.slots.release(held)

    def _release_left(self, sequence: BlockList) -> None:
        if sequence in self._left:
            self.slots.release(self._left.pop(sequence)[:1])


def _slots_of(sequences: Sequence[BlockList]) -> list[int]:
    return [sequence.slot for sequence in sequences if sequence.slot != NO_SLOT]
