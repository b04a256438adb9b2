"""What a device can do, as plain data: every choice of kernel is made from this, never from a name."""

import re
from dataclasses import dataclass

import pyopencl as cl

from pagedcl.cl_kernels.device.native import subgroup_sizes

# NVIDIA reports 48 KB, yet a kernel's static arrays may use all that the multiprocessor has.
_NVIDIA_LOCAL_KB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_USUAL_CLOCK_MHZ = 2000


@dataclass(frozen=True)
class Capabilities:
    name: str
    driver: str
    is_gpu: bool
    is_cpu: bool
    compute_units: int
    clock_mhz: int  # 0 from some drivers
    max_work_group: int
    local_memory: int
    global_memory: int
    max_buffer: int
    shares_host_memory: bool
    extensions: frozenset[str]
    opencl_c: tuple[int, int] = (1, 2)
    simd_width: int = 0  # the multiple that work-groups should be of; 0 if the driver does not say
    nvidia_arch: int = 0  # compute capability, as in sm_90; 0 for other vendors
    subgroup_sizes: tuple[int, ...] = ()  # that a kernel may require, on Intel's devices

    @classmethod
    def query(cls, device: cl.Device) -> "Capabilities":
        extensions = frozenset(device.extensions.split())
        nvidia_arch = 0
        if "cl_nv_device_attribute_query" in extensions:
            nvidia_arch = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        major, minor = re.findall(r"\d+", device.opencl_c_version)[:2]
        return cls(
            name=device.name.strip(),
            driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
            # Oclgrind claims every type at once.
            is_gpu=bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU,
            is_cpu=bool(device.type & cl.device_type.CPU) and not device.type & cl.device_type.GPU,
            compute_units=device.max_compute_units,
            clock_mhz=device.max_clock_frequency,
            max_work_group=device.max_work_group_size,
            local_memory=max(device.local_mem_size, 1024 * _NVIDIA_LOCAL_KB.get(nvidia_arch, 0)),
            global_memory=device.global_mem_size,
            max_buffer=device.max_mem_alloc_size,
            shares_host_memory=bool(device.host_unified_memory),
            extensions=extensions,
            opencl_c=(int(major), int(minor)),
            simd_width=_simd_width(device),
            nvidia_arch=nvidia_arch,
            subgroup_sizes=subgroup_sizes(device) if "cl_intel_required_subgroup_size" in extensions else (),
        )

    @property
    def is_intel_gpu(self) -> bool:
        return self.is_gpu and "cl_intel_subgroups" in self.extensions

    @property
    def has_tensor_maps(self) -> bool:
        """For Hopper's copy engine. Assemblers before driver 570 may count a map's strides in other units."""
        version = re.search(r"(\d+)\.\d+", self.driver)
        return bool(self.nvidia_arch and version and int(version[1]) >= 570)

    @property
    def smallest_subgroup(self) -> int:
        return min(self.subgroup_sizes, default=0)

    @property
    def cores(self) -> int:
        """Units with a local memory of their own. Intel's GPUs count each of a core's vector engines."""
        if not self.is_intel_gpu:
            return self.compute_units
        return max(1, self.compute_units // (8 if self.smallest_subgroup == 16 else 16))

    @property
    def likely_clock_mhz(self) -> int:
        return self.clock_mhz or _USUAL_CLOCK_MHZ

    @property
    def speed_rank(self) -> tuple[bool, bool, int, bool]:
        """Orders devices from slowest to fastest, as far as queries can tell."""
        clock = self.likely_clock_mhz if self.is_gpu else 1  # runtimes disagree about one processor's clock
        return (
            self.is_gpu,
            not self.shares_host_memory,
            self.cores * clock,
            "cl_intel_subgroups" in self.extensions,
        )


def _simd_width(device: cl.Device) -> int:
    try:
        return device.preferred_work_group_size_multiple
    except (cl.Error, AttributeError):  # before OpenCL 3.0
        return 0
