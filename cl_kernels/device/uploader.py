"""Small copies to the device that do not wait for it: plans and block tables, at every step."""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np
import pyopencl as cl
import pyopencl.tools

_MAX_IN_FLIGHT = 8
_MIN_INTS = 1 << 14


class Uploader:
    """Copies go through pinned host memory, which is reused once its copy has run."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._in_flight: deque[tuple[cl.Event, np.ndarray]] = deque()
        self._lock = threading.Lock()
        # Safe to reuse at once, as the queue runs in order. A driver's allocation takes up to a millisecond.
        self.pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))

    def send(self, buffer: cl.Buffer, count: int, fill: Callable[[np.ndarray], None]) -> None:
        """Let `fill` write `count` int32 values, and copy them to the start of the buffer."""
        with self._lock:
            pinned = self._take(count)
            used = pinned[:count]
            fill(used)
            event = cl.enqueue_copy(self._queue, buffer, used, is_blocking=False)
            self._in_flight.append((event, pinned))

    def _take(self, count: int) -> np.ndarray:
        if self._in_flight:
            event, pinned = self._in_flight[0]
            done = event.command_execution_status == cl.command_execution_status.COMPLETE
            if done or len(self._in_flight) >= _MAX_IN_FLIGHT:
                event.wait()
                self._in_flight.popleft()
                if pinned.size >= count:
                    return pinned
        size = max(_MIN_INTS, 1 << count.bit_length())
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, 4 * size)
        return cl.enqueue_map_buffer(self._queue, buffer, cl.map_flags.WRITE, 0, (size,), np.int32)[0]
