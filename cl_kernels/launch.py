"""A kernel with its arguments set: made once, enqueued at every step."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
import pyopencl as cl

Argument: TypeAlias = "cl.Buffer | np.generic | bytes | None"  # bytes are a struct, None a null pointer

_sharing = threading.Lock()


@dataclass(frozen=True)
class Rows:
    """A matrix in a buffer. Row r starts at element `offset + r * stride`, and is contiguous."""

    buffer: cl.Buffer
    dtype: str
    stride: int
    offset: int = 0


class Launch:
    """From its second run on, a launch has a kernel object of its own, whose arguments stay set.

    Making one costs as much as a hundred runs, so the first run borrows the program's.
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
        self._kernel: cl.Kernel | None = None
        self._has_run = False
        self.rebind(arguments)

    def rebind(self, arguments: Sequence[Argument]) -> None:
        """Set all the arguments anew. Launches already enqueued keep the old ones."""
        self.arguments = tuple(arguments)  # OpenCL does not keep a kernel's buffers alive
        if self._kernel is not None:
            _set_arguments(self._kernel, self.arguments)

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        if self._kernel is None:
            if not self._has_run:
                self._has_run = True
                return self._enqueue_shared(queue)
            self._kernel = cl.Kernel(self.program, self.name)
            _set_arguments(self._kernel, self.arguments)
        return cl.enqueue_nd_range_kernel(queue, self._kernel, self.global_size, self.local_size)

    def _enqueue_shared(self, queue: cl.CommandQueue) -> cl.Event:
        with _sharing:
            kernel = _shared_kernel(self.program, self.name)
            _set_arguments(kernel, self.arguments)
            return cl.enqueue_nd_range_kernel(queue, kernel, self.global_size, self.local_size)


def replay(queue: cl.CommandQueue, launches: Iterable[Launch]) -> None:
    """Enqueue the launches in order, without waiting."""
    for launch in launches:
        launch.enqueue(queue)


@cache
def _shared_kernel(program: cl.Program, name: str) -> cl.Kernel:
    return cl.Kernel(program, name)


def _set_arguments(kernel: cl.Kernel, arguments: Sequence[Argument]) -> None:
    for index, argument in enumerate(arguments):
        if isinstance(argument, (np.generic, np.ndarray, bytes)):
            kernel._set_arg_buf(index, argument)  # set_arg gets there by a C++ exception, 50 us later
        else:
            kernel.set_arg(index, argument)
