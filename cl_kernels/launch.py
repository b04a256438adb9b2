"""A kernel with its arguments set: made once, enqueued at every step."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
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
    """Owns its kernel object, so threads never race between setting arguments and enqueueing."""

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
        self.rebind(arguments)

    def rebind(self, arguments: Sequence[Argument]) -> None:
        """Set all the arguments anew. Launches already enqueued keep the old ones."""
        self.arguments = tuple(arguments)  # OpenCL does not keep a kernel's buffers alive
        if "kernel" in vars(self):
            _set_arguments(self.kernel, self.arguments)

    @cached_property
    def kernel(self) -> cl.Kernel:
        kernel = cl.Kernel(self.program, self.name)
        _set_arguments(kernel, self.arguments)
        return kernel

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self.kernel, self.global_size, self.local_size)


def replay(queue: cl.CommandQueue, launches: Iterable[Launch]) -> None:
    """Enqueue the launches in order, without waiting."""
    enqueue = cl.enqueue_nd_range_kernel
    for launch in launches:
        enqueue(queue, launch.kernel, launch.global_size, launch.local_size)


def run_once(queue: cl.CommandQueue, launches: Iterable[Launch]) -> None:
    """Enqueue launches that will not be replayed. Making a kernel object costs as much as 100 launches."""
    for launch in launches:
        with _sharing:
            kernel = _shared_kernel(launch.program, launch.name)
            _set_arguments(kernel, launch.arguments)
            cl.enqueue_nd_range_kernel(queue, kernel, launch.global_size, launch.local_size)


@cache
def _shared_kernel(program: cl.Program, name: str) -> cl.Kernel:
    return cl.Kernel(program, name)


def _set_arguments(kernel: cl.Kernel, arguments: Sequence[Argument]) -> None:
    for index, argument in enumerate(arguments):
        if isinstance(argument, (np.generic, np.ndarray, bytes)):
            kernel._set_arg_buf(index, argument)  # set_arg gets there by a C++ exception, 50 us later
        else:
            kernel.set_arg(index, argument)
