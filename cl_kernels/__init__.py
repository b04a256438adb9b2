"""The kernel library: OpenCL C sources, and the host code that plans and launches them."""

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows

__all__ = ["Device", "Launch", "Rows"]
