"""Our attention kernels as custom ops of OpenVINO's own GPU plugin. See docs/custom-ops.md."""

from pagedcl.custom_ops.convert import to_custom_gpu_ops
from pagedcl.custom_ops.request import PagedRequest
from pagedcl.transformations.gpu_ops import register_gpu_ops

__all__ = ["PagedRequest", "register_gpu_ops", "to_custom_gpu_ops"]
