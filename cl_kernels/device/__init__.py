"""OpenCL devices: their drivers, capabilities, back ends, programs and memory."""

from pagedcl.cl_kernels.device.drivers import register_cpu_runtime

register_cpu_runtime()  # the OpenCL library reads its list of drivers once

from pagedcl.cl_kernels.device.device import Device  # noqa: E402
from pagedcl.cl_kernels.device.discovery import list_devices  # noqa: E402
from pagedcl.cl_kernels.device.target import Source, Target  # noqa: E402

__all__ = ["Device", "Source", "Target", "list_devices"]
