"""Language models in OpenVINO IR on any OpenCL device, with paged attention.

Names load on first use, so the kernel library works without openvino.
"""

import os
from importlib import import_module
from typing import Any

from pagedcl.errors import CapacityError, DeviceError, Error, InputError, ModelError

__version__ = "0.4.0"

# Importing openvino would report usage over the network.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_SUBPACKAGES = ("cl_kernels", "transformations")
_HOMES = {
    "BlockTable": "pagedcl.cl_kernels.library",
    "Core": "pagedcl.api.core",
    "Embedder": "pagedcl.engine",
    "LLM": "pagedcl.engine",
    "PagedAttention": "pagedcl.cl_kernels.library",
    "get_device": "pagedcl.cl_kernels.selection",
    "list_devices": "pagedcl.cl_kernels.device",
    "merge_states": "pagedcl.cl_kernels.library",
    "patch_openvino": "pagedcl.api.patch",
    "sdpa": "pagedcl.cl_kernels.library",
    "to_custom_gpu_ops": "pagedcl.custom_ops",
}

__all__ = ["CapacityError", "DeviceError", "Error", "InputError", "ModelError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"pagedcl.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'pagedcl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES, *_SUBPACKAGES])
