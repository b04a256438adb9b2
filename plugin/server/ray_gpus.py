"""Which OpenCL device is the GPU that Ray reserved for a replica."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.errors import DeviceError


class _Vendor(NamedTuple):
    variable: str  # where Ray names a replica's GPUs
    hides: bool  # whether the OpenCL driver then hides the others
    makes: Callable[[Capabilities], bool]


_VENDORS = [
    _Vendor("HIP_VISIBLE_DEVICES", False, lambda caps: "cl_amd_device_attribute_query" in caps.extensions),
    _Vendor("ZE_AFFINITY_MASK", True, lambda caps: caps.is_intel_gpu),
    _Vendor("CUDA_VISIBLE_DEVICES", True, lambda caps: bool(caps.nvidia_arch)),
]


def reserved_device(reserved: Sequence[int | str], devices: Mapping[str, Capabilities]) -> str:
    """The id of the first of the GPUs with these numbers. No two numbers lead to one GPU."""
    numbers = sorted(map(str, reserved))
    gpus = [id for id, caps in devices.items() if caps.is_gpu]
    for variable, hides, makes in _VENDORS:
        made = [id for id in gpus if makes(devices[id])]
        if made and sorted(os.environ.get(variable, "").split(",")) == numbers:
            if hides and len(made) <= len(numbers):
                return made[0]
            gpus = made
            break
    # Two drivers may offer one GPU.
    gpus = [id for id in gpus if devices[id].driver == devices[gpus[0]].driver]
    if not numbers[0].isdecimal() or int(numbers[0]) >= len(gpus):
        found = ", ".join(f"{id} ({devices[id].name})" for id in gpus) or "no GPU"
        raise DeviceError(
            f"Ray reserved its GPU {numbers[0]} for this replica, but OpenCL has {found} here. Install the "
            "GPU's OpenCL driver, or correct Ray's --num-gpus. With gpus=0, replicas need no GPU."
        )
    return gpus[int(numbers[0])]


def require_counted(devices: Mapping[str, Capabilities]) -> None:
    """For a cluster that Ray is to start on this machine, where replicas would wait for a GPU for ever."""
    gpus = [caps for caps in devices.values() if caps.is_gpu]
    if gpus and all(caps.is_intel_gpu for caps in gpus) and not find_spec("dpctl"):
        raise DeviceError(
            f"Ray counts Intel GPUs only through dpctl, so it will not find {gpus[0].name}. Install dpctl, "
            f"or run `ray start --head --num-gpus={len(gpus)}` and set RAY_ADDRESS=auto. To use another "
            "cluster, set RAY_ADDRESS or call ray.init first."
        )
