"""Choosing tokens on the device. sampling/sample.cl says how."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows, replay
from pagedcl.cl_kernels.sampling.tables import Adjustments, SamplingParams, pack_rows

MAX_TOP = 20  # alternatives whose log-probabilities a row can report
_TOKENS_PER_ITEM = 8
_STEPS_IN_FLIGHT = 2
_DIGIT_BITS = 10
_MOST_LISTED = 8192  # depths near a row's cutoff; a row with more is searched whole, which is slower
_FIRST_TABLE_BYTES = 1 << 18
# Each is a program of its own, so that greedy steps build only the first.
_KERNELS = {
    "sampling/sample.cl": ("draw_parts", "choose", "feed"),
    "sampling/adjust.cl": ("penalize", "mask_parts"),
    "sampling/cutoff.cl": ("find_cutoff", "summarize_parts", "weigh_depths", "list_depths"),
    "sampling/log_probabilities.cl": ("log_probabilities",),
}


class UnreadToken(NamedTuple):
    """A token that the device has chosen, and that the next step needs before the host has read it."""

    place: int  # among the next step's ids
    row: int  # of the logits that it was chosen from


class _Work(NamedTuple):
    """All that decides a step's launches."""

    logits: Rows
    tables: cl.Buffer
    rows: int
    penalizes: bool
    masks: bool
    cuts: bool
    reports: bool  # log-probabilities


# The structs of the kernels.
_CHOICE = np.dtype(
    [
        ("token", "i4"),
        ("score", "f4"),
        ("log_probability", "f4"),
        ("top_tokens", "i4", MAX_TOP),
        ("top_log_probabilities", "f4", MAX_TOP),
    ]
)
_PAIR_BYTES = 8  # UnreadToken, Candidate, Summary and Cutoff
_SEARCH_BYTES = 24 + (4 << _DIGIT_BITS)


class Choices:
    """The result of a step that may still be running. Read it before two more steps are sampled."""

    def __init__(self, rows: np.ndarray, arrival: cl.Event) -> None:
        self._rows, self._arrival = rows, arrival

    def wait(self) -> np.ndarray:
        """One `Choice` of sampling/common.cl for each row, as a structured array."""
        self._arrival.wait()
        return self._rows


class Sampler:
    """Chooses a token from each of up to `max_rows` rows of logits, without waiting for them."""

    def __init__(self, device: Device, vocabulary: int, max_rows: int) -> None:
        self._device = device
        self._vocabulary, self._max_rows = vocabulary, max_rows
        self._group = min(256, 1 << device.caps.max_work_group.bit_length() - 1)
        part = self._group * _TOKENS_PER_ITEM
        self._parts_per_row = -(-vocabulary // part)
        self._defines = {"GROUP": self._group, "PART": part, "MAX_TOP": MAX_TOP, "DIGIT_BITS": _DIGIT_BITS}
        self._tables = device.allocate(_FIRST_TABLE_BYTES)
        self._unread = device.allocate(max_rows * _PAIR_BYTES)
        self._cutoffs = device.allocate(max_rows * _PAIR_BYTES)
        self._parts = device.allocate(max_rows * self._parts_per_row * _PAIR_BYTES)
        self._choices = device.zeros(max_rows * _CHOICE.itemsize)
        self._host_buffers = deque(self._pinned(max_rows) for _ in range(_STEPS_IN_FLIGHT))
        self._uploaded_params: Sequence[SamplingParams] = ()
        self._uploaded_unread: Sequence[UnreadToken] = ()
        self._launches: dict[str, Launch] = {}
        self._bound: list[Launch] = []
        self._bound_work: _Work | None = None

    def sample(
        self,
        logits: Rows,
        row_params: Sequence[SamplingParams],
        adjustments: Mapping[int, Adjustments] | None = None,
    ) -> Choices:
        """Choose from the first `len(row_params)` rows of f32 logits. `adjustments`, by row, overwrite them.

        Nothing is uploaded before this call, so a mask can be made while the device computes the logits.
        """
        if not row_params:
            return Choices(np.empty(0, _CHOICE), cl.enqueue_marker(self._device.queue))
        adjustments = adjustments or {}
        self._upload_tables(row_params, adjustments)
        queue, rows = self._device.queue, len(row_params)
        work = _Work(
            logits,
            self._tables,
            rows,
            penalizes=any(each.seen is not None or each.bias is not None for each in adjustments.values()),
            masks=any(each.mask is not None for each in adjustments.values()),
            cuts=any(params.top_k > 0 or params.top_p < 1 or params.min_p > 0 for params in row_params),
            reports=any(params.top_count >= 0 for params in row_params),
        )
        if work != self._bound_work:  # decode steps repeat it
            self._bound_work = None
            self._bound, self._bound_work = list(self._bind(work)), work
        replay(queue, self._bound)

        self._host_buffers.rotate()
        host_buffer = self._host_buffers[0][: rows * _CHOICE.itemsize]
        arrival = cl.enqueue_copy(queue, host_buffer, self._choices, is_blocking=False)
        queue.flush()
        return Choices(host_buffer.view(_CHOICE), arrival)

    def feed(self, token_ids: cl.Buffer, unread: Sequence[UnreadToken]) -> None:
        """Put tokens that the last `sample` chose among these int32 ids."""
        if unread != self._uploaded_unread:  # decode steps repeat them
            self._uploaded_unread = ()
            self._upload(self._unread, np.array(unread, np.int32).reshape(-1))
            self._uploaded_unread = list(unread)
        arguments = token_ids, self._unread, np.int32(len(unread)), self._choices
        replay(self._device.queue, [self._launch("feed", arguments, 1, -(-len(unread) // self._group))])

    def programs(self) -> dict[str, cl.Program]:
        """All that it can need, each by the name of its main kernel."""
        return {names[0]: self._device.build(file, defines=self._defines) for file, names in _KERNELS.items()}

    def rehearse(self) -> None:
        """Run every kernel, which leaves a driver nothing to do at first use. The last choices are lost."""
        logits = Rows(self._device.zeros(4 * self._vocabulary), "f32", self._vocabulary)
        adjustments = Adjustments(seen=np.zeros((1, 2), np.int32), mask=np.ones(1, np.int32))
        self.sample(logits, [SamplingParams(temperature=1, top_k=1, top_count=0)], {0: adjustments})
        self.feed(logits.buffer, [UnreadToken(0, 0)])
        for launch in self._launches.values():
            launch.make_ready()
        self._device.queue.finish()

    @cached_property
    def _cutoff_memory(self) -> tuple[cl.Buffer, cl.Buffer, np.int32]:
        """cutoff.cl's searches, its lists, and the room in each list."""
        room, allocate = min(self._vocabulary, _MOST_LISTED), self._device.allocate
        return allocate(self._max_rows * _SEARCH_BYTES), allocate(self._max_rows * 4 * room), np.int32(room)

    def _bind(self, work: _Work) -> Iterator[Launch]:
        logits, rows, parts = work.logits, work.rows, self._parts_per_row
        vocabulary = np.int32(self._vocabulary)
        source = logits.buffer, np.int64(logits.offset), np.int64(logits.stride), vocabulary, work.tables
        if work.penalizes:
            yield self._launch("penalize", source, rows)
        if work.masks:
            yield self._launch("mask_parts", source, rows, parts)
        if work.cuts:
            searches, lists, room = self._cutoff_memory
            yield self._launch("summarize_parts", (*source, self._parts, searches), rows, parts)
            yield self._launch("weigh_depths", (*source, self._parts, searches), rows, parts)
            yield self._launch("list_depths", (*source, searches, lists, room), rows, parts)
            yield self._launch("find_cutoff", (*source, searches, lists, room, self._cutoffs), rows)
        yield self._launch("draw_parts", (*source, self._cutoffs, self._parts), rows, parts)
        yield self._launch("choose", (self._parts, np.int32(parts), self._choices), rows)
        if work.reports:
            yield self._launch("log_probabilities", (*source, self._choices), rows)

    def _launch(self, name: str, arguments: tuple, rows: int, groups_per_row: int = 1) -> Launch:
        grid = groups_per_row * self._group, rows
        if name not in self._launches:
            file = next(file for file, names in _KERNELS.items() if name in names)
            program = self._device.build(file, defines=self._defines)
            self._launches[name] = Launch(program, name, arguments, grid, (self._group, 1))
        launch = self._launches[name]
        if (launch.arguments, launch.global_size) != (arguments, grid):
            launch.rebind(arguments, grid)
        return launch

    def _upload_tables(
        self, row_params: Sequence[SamplingParams], adjustments: Mapping[int, Adjustments]
    ) -> None:
        if adjustments or row_params != self._uploaded_params:  # greedy steps repeat them
            self._uploaded_params = ()
            tables = np.frombuffer(pack_rows(row_params, adjustments), np.int32)
            if tables.nbytes > self._tables.size:
                self._tables = self._device.allocate(2 * tables.nbytes, "the penalties and masks of a step")
            self._upload(self._tables, tables)
            self._uploaded_params = () if adjustments else list(row_params)

    def _upload(self, buffer: cl.Buffer, words: np.ndarray) -> None:
        self._device.uploader.send(buffer, len(words), lambda pinned: np.copyto(pinned, words))

    def _pinned(self, rows: int) -> np.ndarray:
        """Host memory that the driver allocated: a read into any other may wait for the queue."""
        size = rows * _CHOICE.itemsize
        buffer = cl.Buffer(self._device.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._device.queue, buffer, access, 0, (size,), np.uint8)[0]
