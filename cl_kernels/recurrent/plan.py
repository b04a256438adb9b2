"""Which tokens and which state slots each sequence of a step has. plan.cl describes the table."""

from itertools import pairwise
from typing import Any

import numpy as np

from pagedcl.cl_kernels.arrays import check_range, integers, whole_number
from pagedcl.cl_kernels.device import Device
from pagedcl.errors import CapacityError, InputError

RUN = 16  # the tokens that one work-item convolves
_EMPTY = (0, 0, -1, -1)
# A mixed step has room for far more sequences than it usually brings, and an idle work-group is not free.
_CHUNKS_AT_ONCE = 32
_MOST_AT_ONCE = 1 << 15  # along one axis of a grid


class StatePlan:
    """A table on the device that all recurrent layers read. Launches that are bound to it follow `update`.

    With room for as many sequences as tokens, they are the ones that suit a decode step.
    """

    def __init__(self, device: Device, max_tokens: int, max_sequences: int) -> None:
        self.device = device
        self.max_tokens = whole_number(max_tokens, "max_tokens", 1)
        self.max_sequences = whole_number(max_sequences, "max_sequences", 1)
        self.is_decode = self.max_sequences >= self.max_tokens
        most_runs = (self.max_tokens - 1) // RUN
        self.entries = self.max_sequences + most_runs
        self.chunks_at_once = min(self.max_sequences, _MOST_AT_ONCE if self.is_decode else _CHUNKS_AT_ONCE)
        self.entries_at_once = min(self.chunks_at_once + (0 if self.is_decode else most_runs), _MOST_AT_ONCE)
        self.buffer = device.allocate(16 * self.entries, "the plan of the recurrent layers")
        self._num_slots = 2**31  # of the smallest cache that is bound
        self._slots_used = 0
        self._send([])

    def update(self, past_lens: Any, subsequence_begins: Any, slots: Any, sources: Any = None) -> None:
        """Describe the next step, without waiting for the device.

        Sequence i leaves its state in `slots[i]`. It starts from the state in `sources[i]`, by default the
        same slot, or from zeros if its past is 0. A sequence without tokens is left out.
        """
        past, begins = integers(past_lens, "past_lens"), integers(subsequence_begins, "subsequence_begins")
        targets = integers(slots, "slots")
        read = targets if sources is None else integers(sources, "sources")
        if not len(past) == len(targets) == len(read) == len(begins) - 1:
            raise InputError(
                f"{len(past)} sequences need as many slots and sources and one more of subsequence_begins, "
                f"not {len(targets)}, {len(read)} and {len(begins)}"
            )
        if len(past) > self.max_sequences or begins[-1] > self.max_tokens:
            raise CapacityError(
                f"{len(past):,} sequences with {begins[-1]:,} tokens do not fit a plan for "
                f"{self.max_sequences:,} with {self.max_tokens:,}"
            )
        check_range(past, "past_lens", 0, 2**31)
        check_range(targets, "slots", 0, self._num_slots)
        check_range(read[past > 0], "sources", 0, self._num_slots)
        spans = pairwise(begins.tolist())
        chunks = [
            (first, end - first, source if has_past else -1, target)
            for (first, end), has_past, source, target in zip(
                spans, past.tolist(), read.tolist(), targets.tolist(), strict=True
            )
            if end != first
        ]
        if begins[0] or any(count < 0 for _, count, _, _ in chunks):
            raise InputError("subsequence_begins must start at 0, and never go backwards")
        _check_slots_apart(chunks)
        self._slots_used = 1 + max((max(chunk[2:]) for chunk in chunks), default=-1)
        chunks.sort(key=lambda chunk: -chunk[1])  # the longest decides when the launch ends
        runs = [
            (first + at, count - at, -1, -1) for first, count, _, _ in chunks for at in range(RUN, count, RUN)
        ]
        self._send(chunks + runs)

    def limit_slots(self, num_slots: int) -> None:
        """A cache of this many slots is being bound, so no step may name a slot past them."""
        if self._slots_used > num_slots:
            raise InputError(f"the plan names slot {self._slots_used - 1}, but there are {num_slots} slots")
        self._num_slots = min(self._num_slots, num_slots)

    def _send(self, entries: list[tuple[int, int, int, int]]) -> None:
        def fill(words: np.ndarray) -> None:
            table = words.reshape(-1, 4)
            table[len(entries) :] = _EMPTY
            table[: len(entries)] = entries or _EMPTY

        self.device.uploader.send(self.buffer, 4 * self.entries, fill)


def _check_slots_apart(chunks: list[tuple[int, int, int, int]]) -> None:
    """The sequences of a step run in no order."""
    written = {target for _, _, _, target in chunks}
    if len(written) < len(chunks):
        raise InputError("the sequences of a step must have different slots")
    for _, _, source, target in chunks:
        if source != target and source in written:
            raise InputError(f"one sequence reads slot {source}, which another writes in the same step")
