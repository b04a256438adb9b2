"""A kernel with its arguments set: made once, enqueued at every step."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl import invoker

Argument: TypeAlias = "cl.Buffer | np.generic | bytes | None"  # bytes are a struct, None a null pointer

_borrowing = threading.Lock()
_turns: dict[int, threading.RLock] = {}  # by queue

# pyopencl asks for an event with every launch, which keeps an NVIDIA GPU idle for 2 to 3 us. So `replay`
# calls the library that pyopencl is linked to, where the system lets us find it through pyopencl.
_enqueue_without_event = getattr(ctypes.CDLL(cl._cl.__file__), "clEnqueueNDRangeKernel", None)


def _share_invokers() -> None:
    """With its disk cache off, pyopencl generates a Python module for each kernel object, and keeps them all.

    Each takes longer than the last, until a step of a new size stalls for seconds. So we reuse them.
    """
    name = "_generate_enqueue_and_set_args_module"
    if generate := getattr(invoker, name, None):
        once = cache(generate)
        # The fourth argument is None for our kernels. For pyopencl's own, it may not be hashable.
        setattr(invoker, name, lambda *key: (once if key[3] is None else generate)(*key))


_share_invokers()


@dataclass(frozen=True)
class Rows:
    """A matrix in a buffer. Row r starts at element `offset + r * stride`, and is contiguous."""

    buffer: cl.Buffer
    dtype: str
    stride: int
    offset: int = 0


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
        self.name = name
        self.program = program
        self.global_size = global_size
        self.local_size = local_size
        self.arguments = tuple(arguments)  # OpenCL does not keep a kernel's buffers alive
        self._has_run = False
        self._kernel: cl.Kernel | None = None
        self._call: tuple = ()

    def rebind(self, arguments: Sequence[Argument], global_size: tuple[int, ...] | None = None) -> None:
        """Set all the arguments anew. Launches already enqueued keep the old ones."""
        self.arguments = tuple(arguments)
        self.global_size = global_size or self.global_size
        if self._kernel is not None:
            self._call = self._prepare(self._kernel)

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        """With an event, for profiling. `replay` is faster."""
        return cl.enqueue_nd_range_kernel(queue, self._own_kernel(), self.global_size, self.local_size)

    def _send(self, queue: cl.CommandQueue, handle: ctypes.c_void_p) -> None:
        if self._has_run:
            kernel = self._own_kernel()
            self._send_as(kernel, self._call, queue, handle)
            return
        with _borrowing:
            kernel = _shared_kernel(self.program, self.name)
            self._send_as(kernel, self._prepare(kernel), queue, handle)
        self._has_run = True

    def _send_as(
        self, kernel: cl.Kernel, call: tuple, queue: cl.CommandQueue, handle: ctypes.c_void_p
    ) -> None:
        # After a refusal, pyopencl tries again and raises the driver's error.
        if not _enqueue_without_event or _enqueue_without_event(handle, *call):
            cl.enqueue_nd_range_kernel(queue, kernel, self.global_size, self.local_size)

    def _own_kernel(self) -> cl.Kernel:
        if self._kernel is None:
            kernel = cl.Kernel(self.program, self.name)
            self._call, self._kernel = self._prepare(kernel), kernel
        return self._kernel

    def _prepare(self, kernel: cl.Kernel) -> tuple:
        """Set the kernel's arguments, and give those of clEnqueueNDRangeKernel after the queue."""
        for index, argument in enumerate(self.arguments):
            if isinstance(argument, (bytes, np.generic, np.ndarray)):
                kernel._set_arg_buf(index, argument)  # set_arg gets there by a C++ exception, 50 us later
            else:
                kernel.set_arg(index, argument)
        grid = (len(self.global_size), None, _sizes(self.global_size), _sizes(self.local_size))
        return (ctypes.c_void_p(kernel.int_ptr), *grid, 0, None, None)


def replay(queue: cl.CommandQueue, launches: Iterable[Launch]) -> None:
    """Enqueue the launches in order, without waiting.

    No other thread's come between them, since it might use the same scratch memory.
    """
    handle = ctypes.c_void_p(queue.int_ptr)
    with _turns.setdefault(queue.int_ptr, threading.RLock()):
        for launch in launches:
            launch._send(queue, handle)


@cache
def _shared_kernel(program: cl.Program, name: str) -> cl.Kernel:
    return cl.Kernel(program, name)


@lru_cache(maxsize=1024)
def _sizes(sizes: tuple[int, ...] | None) -> Any:
    return None if sizes is None else (ctypes.c_size_t * len(sizes))(*sizes)
