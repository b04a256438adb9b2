"""A device that works in the caller's own context and queue, so that the caller's buffers need no copy."""

from pathlib import Path

import pyopencl as cl

from pagedcl.cl_kernels.device.device import Device
from pagedcl.cl_kernels.device.program_cache import ProgramCache
from pagedcl.cl_kernels.device.uploader import Uploader


class DeviceOnQueue(Device):
    """Has the back end and the tilings that were chosen for the same device in our own context."""

    def __init__(self, ours: Device, queue: cl.CommandQueue, cache_dir: Path) -> None:
        super().__init__(ours.id, ours.backend, cache_dir)
        self.tuning = ours.tuning
        self.context, self.queue = queue.context, queue
        self.uploader = Uploader(queue)
        self.programs = ProgramCache(self.context, self.caps, cache_dir)
