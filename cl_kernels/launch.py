"""A kernel with its arguments set: made once, enqueued at every step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyopencl as cl

Argument: TypeAlias = "cl.Buffer | np.generic | None"  # None is a null pointer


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
        self.kernel = cl.Kernel(program, name)
        self.global_size = global_size
        self.local_size = local_size
        self.rebind(arguments)

    def rebind(self, arguments: Sequence[Argument]) -> None:
        """Set all the arguments anew. Launches already enqueued keep the old ones."""
        for index, argument in enumerate(arguments):
            self.kernel.set_arg(index, argument)
        self.arguments = tuple(arguments)  # OpenCL does not keep a kernel's buffers alive

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self.kernel, self.global_size, self.local_size)


def replay(queue: cl.CommandQueue, launches: Iterable[Launch]) -> None:
    """Enqueue the launches in order, without waiting."""
    enqueue = cl.enqueue_nd_range_kernel
    for launch in launches:
        enqueue(queue, launch.kernel, launch.global_size, launch.local_size)
