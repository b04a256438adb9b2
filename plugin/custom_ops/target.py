"""The GPU that the custom ops are written for, and the types that they use on it."""

from typing import NamedTuple

import openvino as ov

from pagedcl.cl_kernels.attention.paged import KV_FORMATS
from pagedcl.cl_kernels.device import Device, Target, list_devices
from pagedcl.cl_kernels.device.backends import BACKENDS
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.selection import get_device
from pagedcl.errors import InputError

# What the files assume when they are written on a machine without a GPU.
ANY_GPU = Capabilities(
    name="a GPU of unknown make",
    driver="",
    is_gpu=True,
    is_cpu=False,
    compute_units=32,
    clock_mhz=0,
    max_work_group=256,
    local_memory=48 << 10,
    global_memory=2**32,
    max_buffer=2**31,
    shares_host_memory=False,
    extensions=frozenset(),
)


class Precision(NamedTuple):
    ports: str  # of the ops, and so of the whole model in the plugin
    products: str
    cache: str  # a name of PieceFormat's

    @property
    def port_type(self) -> ov.Type:
        return getattr(ov.Type, self.ports)

    @property
    def dense_format(self) -> PieceFormat:
        return PieceFormat(self.products, self.products)

    @property
    def cache_format(self) -> PieceFormat:
        return PieceFormat(self.cache, self.products)


def choose_target(device: Device | str | None) -> Target:
    """The device that is named, or else the default one if it is a GPU."""
    if device is None and not (list_devices() and get_device().caps.is_gpu):
        return Target(ANY_GPU, BACKENDS["portable"])
    return get_device(device)


def plugin_reads_f16(caps: Capabilities) -> bool:
    return "cl_khr_fp16" in caps.extensions


def choose_precision(caps: Capabilities, precision: str | None, kv_precision: str | None) -> Precision:
    """By default, as on OCL: f16 on a GPU. Nothing is assumed of an unknown one."""
    if precision is None:
        precision = "f16" if caps.is_gpu and caps is not ANY_GPU else "f32"
    if precision not in ("f16", "f32"):
        raise InputError(f"precision must be 'f16' or 'f32', not {precision!r}")
    caches = {precision: precision, "f16": "f16", **KV_FORMATS}
    if kv_precision not in (None, *caches):
        raise InputError(
            f"in {precision}, kv_precision must be one of {', '.join(caches)}, not {kv_precision!r}"
        )
    return Precision(
        precision if plugin_reads_f16(caps) else "f32", precision, caches[kv_precision or precision]
    )
