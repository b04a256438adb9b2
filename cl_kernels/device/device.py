"""An open device: its queue, its programs and its buffers."""

from functools import cache
from pathlib import Path

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device.backends import Backend
from pagedcl.cl_kernels.device.discovery import connect, list_devices
from pagedcl.cl_kernels.device.program_cache import ProgramCache, default_cache_dir
from pagedcl.cl_kernels.device.records import Record
from pagedcl.cl_kernels.device.source import Defines, assemble
from pagedcl.cl_kernels.device.target import Source, Target
from pagedcl.cl_kernels.device.uploader import Uploader
from pagedcl.errors import CapacityError


class Device(Target):
    """A device with one back end of the tile layer. All its work goes through one in-order queue.

    `get_device` makes these, after checking the back end.
    """

    def __init__(self, id: str, backend: Backend, cache_dir: Path) -> None:
        super().__init__(list_devices()[id], backend)
        self.id = id
        self.context, self.queue = connect(id)
        self.uploader = _uploader(id)
        self.programs = ProgramCache(self.context, self.caps, cache_dir)

    def __repr__(self) -> str:
        return f"<{self.id}: {self.caps.name}, {self.backend.name}>"

    def build(self, *parts: str, defines: Defines | None = None) -> cl.Program:
        """The program made of these `.cl` files or generated texts, built at most once."""
        return self.compile(Source(assemble(*parts, defines=defines)))

    def compile(self, source: Source) -> cl.Program:
        return self.programs.get(*source)

    def record(self, topic: str) -> Record:
        """What is remembered of this device and back end, whichever folder holds its programs."""
        return Record(default_cache_dir() / topic, self.caps, self.backend.name)

    def allocate(self, size: int, what: str = "a buffer") -> cl.Buffer:
        """`size` uninitialised bytes. `what` names them if the device has no room."""
        if size > self.caps.max_buffer:
            raise CapacityError(
                f"{what} needs {size:,} bytes; {self.caps.name} allows {self.caps.max_buffer:,} in one buffer"
            )
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 16))
            if self.caps.is_gpu:  # drivers allocate at first use: make them fail here, not in mid-step
                cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, 1)
        except cl.Error as error:
            raise CapacityError(f"{self.caps.name} has no room for {what} ({size:,} bytes)") from error
        return buffer

    def zeros(self, size: int, what: str = "a buffer") -> cl.Buffer:
        buffer = self.allocate(-(-size // 16) * 16, what)
        cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), 0, buffer.size)
        return buffer

    def upload(self, array: np.ndarray, what: str = "a tensor") -> cl.Buffer:
        buffer = self.allocate(array.nbytes, what)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: cl.Buffer, array: np.ndarray, offset: int = 0) -> None:
        """Copy to `offset` bytes into the buffer. The array is free to change once this returns."""
        if array.size:
            cl.enqueue_copy(self.queue, buffer, _bytes_of(np.ascontiguousarray(array)), dst_offset=offset)

    def download(
        self, buffer: cl.Buffer, shape: tuple[int, ...], dtype: np.typing.DTypeLike, offset: int = 0
    ) -> np.ndarray:
        """Wait for the queue, then read from `offset` bytes into the buffer."""
        array = np.empty(shape, dtype)
        if array.size:
            cl.enqueue_copy(self.queue, _bytes_of(array), buffer, src_offset=offset)
        return array


@cache
def _uploader(id: str) -> Uploader:
    return Uploader(connect(id)[1])


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)  # bfloat16 has no buffer protocol
