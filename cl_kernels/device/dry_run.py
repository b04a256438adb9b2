"""A device that is not here. Launches are bound on it as on any other, to see what it would build."""

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device.backends import Backend, choose_backend
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.device import Device
from pagedcl.cl_kernels.device.discovery import find_device
from pagedcl.cl_kernels.device.native import UnbuiltProgram
from pagedcl.cl_kernels.device.program_cache import default_cache_dir
from pagedcl.cl_kernels.device.target import Source

_LARGEST_BUFFER = 1 << 16


class DryRun(Device):
    """Has the given capabilities and the built-in tilings. It builds, runs and stores nothing.

    Its queue and its stand-in buffers come from any device that is here.
    """

    def __init__(self, caps: Capabilities, backend: Backend | None = None) -> None:
        super().__init__(find_device("OCL"), backend or choose_backend(caps), default_cache_dir())
        self.caps = caps
        self.asked_for: dict[Source, UnbuiltProgram] = {}
        """Every program so far, in order."""

    def compile(self, source: Source) -> UnbuiltProgram:
        return self.asked_for.setdefault(source, UnbuiltProgram(source))

    def allocate(self, size: int, what: str = "a buffer") -> cl.Buffer:
        return super().allocate(min(size, _LARGEST_BUFFER), what)

    def write(self, buffer: cl.Buffer, array: np.ndarray, offset: int = 0) -> None:
        """The array is not read."""

    def download(
        self, buffer: cl.Buffer, shape: tuple[int, ...], dtype: np.typing.DTypeLike, offset: int = 0
    ) -> np.ndarray:
        """All ones: whatever is measured on the device is of an ordinary size."""
        return np.ones(shape, dtype)
