"""The kernel library: OpenCL C sources, and the host code that plans and launches them."""

from pagedcl.cl_kernels.drivers import prepare_environment

prepare_environment()  # pyopencl and the driver loader read it once, when they load

from pagedcl.cl_kernels.device import Device, get_device, list_devices  # noqa: E402
from pagedcl.cl_kernels.launch import Launch, Rows  # noqa: E402

__all__ = ["Device", "Launch", "Rows", "get_device", "list_devices"]
