"""Choosing tokens on the device. sampling/sample.cl says how."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows, replay

MAX_TOP = 20  # alternatives whose log-probabilities a row can report
_TOKENS_PER_ITEM = 8
_STEPS_IN_FLIGHT = 2
_FILTERS = ("penalize", "find_cutoff", "log_probabilities")  # slow to compile, so a program of their own


class SamplingParams(NamedTuple):
    """How to choose from one row. The default is greedy."""

    seed: int = 0
    draw: int = 0  # how many tokens the sequence has drawn before
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition: float = 1
    presence: float = 0
    frequency: float = 0
    seen_begin: int = 0  # the part of `seen` that is penalised in this row
    seen_end: int = 0
    unread_row: int = -1  # where the last step chose a token that `seen` does not count yet
    top_count: int = -1  # of log-probabilities; -1 for not even the chosen token's


class UnreadToken(NamedTuple):
    """A token that the device has chosen, and that the next step needs before the host has read it."""

    place: int  # among the next step's ids
    row: int  # of the logits that it was chosen from


# The structs of sampling/common.cl.
_PARAMS = np.dtype(
    [("seed", "u8")]
    + [
        (name, "f4" if SamplingParams.__annotations__[name] is float else "i4")
        for name in SamplingParams._fields[1:]
    ]
)
_CHOICE = np.dtype(
    [
        ("token", "i4"),
        ("score", "f4"),
        ("log_probability", "f4"),
        ("top_tokens", "i4", MAX_TOP),
        ("top_log_probabilities", "f4", MAX_TOP),
    ]
)
_PAIR_BYTES = 8  # Seen, UnreadToken, Candidate and Cutoff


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
        self._vocabulary = vocabulary
        self._group = min(256, 1 << device.caps.max_work_group.bit_length() - 1)
        part = self._group * _TOKENS_PER_ITEM
        self._parts_per_row = -(-vocabulary // part)
        self._defines = {"GROUP": self._group, "PART": part, "MAX_TOP": MAX_TOP}
        self._params = device.allocate(max_rows * _PARAMS.itemsize)
        self._seen = device.allocate(4096 * _PAIR_BYTES)
        self._unread = device.allocate(max_rows * _PAIR_BYTES)
        self._cutoffs = device.allocate(max_rows * _PAIR_BYTES)
        self._parts = device.allocate(max_rows * self._parts_per_row * _PAIR_BYTES)
        self._choices = device.zeros(max_rows * _CHOICE.itemsize)
        self._host_buffers = deque(self._pinned(max_rows) for _ in range(_STEPS_IN_FLIGHT))
        self._uploaded_params: Sequence[SamplingParams] = ()
        self._uploaded_unread: Sequence[UnreadToken] = ()
        self._launches: dict[str, Launch] = {}

    def sample(
        self, logits: Rows, row_params: Sequence[SamplingParams], seen: np.ndarray | None = None
    ) -> Choices:
        """Choose from the first `len(row_params)` rows of f32 logits, which penalties overwrite.

        `seen` is int32 [entries, 2]: a token, and how often it was generated (0 if only the prompt has it).
        """
        queue, rows = self._device.queue, len(row_params)
        if row_params != self._uploaded_params:  # greedy steps repeat them
            self._uploaded_params = ()
            self._upload(self._params, np.array(row_params, _PARAMS))
            self._uploaded_params = list(row_params)
        source = logits.buffer, np.int64(logits.offset), np.int64(logits.stride), np.int32(self._vocabulary)
        if seen is not None:
            if seen.nbytes > self._seen.size:
                self._seen = self._device.allocate(2 * seen.nbytes, "the tokens to penalise")
            self._upload(self._seen, seen)
            self._run("penalize", (*source, self._params, self._seen, self._choices), rows)
        if any(params.top_k > 0 or params.top_p < 1 or params.min_p > 0 for params in row_params):
            self._run("find_cutoff", (*source, self._params, self._cutoffs), rows)
        self._run(
            "draw_parts", (*source, self._params, self._cutoffs, self._parts), rows, self._parts_per_row
        )
        self._run("choose", (self._parts, np.int32(self._parts_per_row), self._choices), rows)
        if any(params.top_count >= 0 for params in row_params):
            self._run("log_probabilities", (*source, self._params, self._choices), rows)

        self._host_buffers.rotate()
        host_buffer = self._host_buffers[0][: rows * _CHOICE.itemsize]
        arrival = cl.enqueue_copy(queue, host_buffer, self._choices, is_blocking=False)
        queue.flush()
        return Choices(host_buffer.view(_CHOICE), arrival)

    def feed(self, token_ids: cl.Buffer, unread: Sequence[UnreadToken]) -> None:
        """Put tokens that the last `sample` chose among these int32 ids."""
        if unread != self._uploaded_unread:  # decode steps repeat them
            self._uploaded_unread = ()
            self._upload(self._unread, np.array(unread, np.int32))
            self._uploaded_unread = list(unread)
        arguments = token_ids, self._unread, np.int32(len(unread)), self._choices
        self._run("feed", arguments, 1, -(-len(unread) // self._group))

    def _run(self, name: str, arguments: tuple, rows: int, groups_per_row: int = 1) -> None:
        grid = groups_per_row * self._group, rows
        if name not in self._launches:
            source = "sampling/filters.cl" if name in _FILTERS else "sampling/sample.cl"
            program = self._device.build(source, defines=self._defines)
            self._launches[name] = Launch(program, name, arguments, grid, (self._group, 1))
        launch = self._launches[name]
        if (launch.arguments, launch.global_size) != (arguments, grid):
            launch.rebind(arguments, grid)
        replay(self._device.queue, [launch])

    def _upload(self, buffer: cl.Buffer, array: np.ndarray) -> None:
        words = array.reshape(-1).view(np.int32)
        self._device.uploader.send(buffer, len(words), lambda pinned: np.copyto(pinned, words))

    def _pinned(self, rows: int) -> np.ndarray:
        """Host memory that the driver allocated: a read into any other may wait for the queue."""
        size = rows * _CHOICE.itemsize
        buffer = cl.Buffer(self._device.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._device.queue, buffer, access, 0, (size,), np.uint8)[0]
