"""What decides where a KV cache keeps each value. cache_layout.cl has the places."""

from typing import NamedTuple

import pyopencl as cl

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.intel.tiling import square_products
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.source import Defines


class Layout(NamedTuple):
    geometry: Geometry  # of the vectors as they are stored
    products: str | None  # that its squares are arranged for, if it has squares

    @classmethod
    def of(cls, device: Device, geometry: Geometry) -> "Layout":
        return cls(geometry, square_products(device, geometry))

    def build(self, device: Device, path: str, defines: Defines | None = None) -> cl.Program:
        """A program that finds the cache's pieces by cache_layout.cl's macros."""
        defines = {**self.geometry.defines(), **(defines or {})}
        if not self.products:
            return device.build(path, defines=defines)
        defines["ON_XMX"] = device.backend.family == "xmx"
        return device.build("attention/intel/cache_layout.cl", path, defines=defines)
