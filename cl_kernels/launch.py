"""A kernel with its arguments set: made once, enqueued at every step."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import pyopencl as cl

from pagedcl.cl_kernels.device.native import Argument, Kernel, make_kernel, pointer

_borrowing = threading.Lock()
_turns: dict[int, threading.RLock] = {}  # by queue


@dataclass(frozen=True)
class Rows:
    """A matrix in a buffer. Row r starts at element `offset + r * stride`, and is contiguous."""

    buffer: cl.Buffer
    dtype: str
    stride: int
    offset: int = 0


@dataclass
class Gate:
    """While it is shut, `replay` leaves its launches out: they would find nothing to do."""

    is_open: bool = True


_ALWAYS = Gate()


class Launch:
    """From its second run on, a launch has a kernel object of its own, whose arguments stay set.

    Making one costs as much as many runs, so the first run borrows the program's.
    """

    def __init__(
        self,
        program: cl.Program,
        name: str,
        arguments: Sequence[Argument],
        global_size: tuple[int, ...],
        local_size: tuple[int, ...] | None = None,
    ) -> None:
        self.gate = _ALWAYS
        self.name = name
        self.program = program
        self.global_size = global_size
        self.local_size = local_size
        self.arguments = tuple(arguments)  # OpenCL does not keep a kernel's buffers alive
        self._has_run = False
        self._kernel: Kernel | None = None

    def rebind(self, arguments: Sequence[Argument], global_size: tuple[int, ...] | None = None) -> None:
        """Set all the arguments anew. Launches already enqueued keep the old ones."""
        self.arguments = tuple(arguments)
        self.global_size = global_size or self.global_size
        if self._kernel is not None:
            self._prepare(self._kernel)

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        """With an event, for profiling. `replay` is faster."""
        return (self._kernel or self._make_own_kernel()).enqueue_with_event(queue)

    def make_ready(self) -> None:
        """Do now what the first two runs would."""
        if self._kernel is None:
            self._make_own_kernel()

    def _send(self, queue: cl.CommandQueue, handle: object) -> None:
        if self._has_run:
            self._make_own_kernel().enqueue(queue, handle)
            return
        with _borrowing:
            self._prepare(_kernel_to_borrow(self.program, self.name)).enqueue(queue, handle)
        self._has_run = True

    def _make_own_kernel(self) -> Kernel:
        self._kernel = self._prepare(make_kernel(self.program, self.name))
        return self._kernel

    def _prepare(self, kernel: Kernel) -> Kernel:
        kernel.set(self.arguments, self.global_size, self.local_size)
        return kernel


def replay(queue: cl.CommandQueue, launches: Iterable[Launch]) -> None:
    """Enqueue the launches in order, without waiting.

    No other thread's come between them, since it might use the same scratch memory.
    """
    handle = pointer(queue.int_ptr)
    with _turns.setdefault(queue.int_ptr, threading.RLock()):
        for launch in launches:
            if not launch.gate.is_open:
                continue
            if kernel := launch._kernel:  # nearly always, so this spares a call
                kernel.enqueue(queue, handle)
            else:
                launch._send(queue, handle)


_kernel_to_borrow = cache(make_kernel)
