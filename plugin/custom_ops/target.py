"""The GPU that the custom ops are written for, and attention's op on it."""

from pagedcl.cl_kernels.attention.config import KernelConfig
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device, Target, list_devices
from pagedcl.cl_kernels.device.backends import BACKENDS
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.pieces import ceil_div
from pagedcl.cl_kernels.selection import get_device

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


def choose_target(device: Device | str | None) -> Target:
    """The device that is named, or else the default one if it is a GPU."""
    if device is None and not (list_devices() and get_device().caps.is_gpu):
        return Target(ANY_GPU, BACKENDS["portable"])
    device = get_device(device)
    return Target(device.caps, device.backend.for_operand("f32"))


def attention_op(
    target: Target, geometry: Geometry, scoring: Scoring, wide: bool, mask: str, sinks: bool
) -> tuple[Defines, dict[str, int]]:
    """The defines of an attention op and its reduction, and the first one's attributes."""
    config = KernelConfig(target, geometry, wide, may_fold_reduction=False)
    defines = {
        **config.defines(scoring.switches, mask),
        # The rest are parts.cl's: an op has no Settings.
        "KV_HEADS": geometry.kv_heads,
        "SINKS": sinks,
        "CAUSAL": scoring.causal,
        "WINDOW": scoring.window,
        "SCORE_FACTOR": scoring.score_factor,
        "UNIT": scoring.unit,
    }
    attributes = {
        "width": ceil_div(config.part_floats, config.work_group),
        "kv_heads": geometry.kv_heads,
        "tile_rows": config.tiling.rows,
        "work_group": config.work_group,
        "workers": config.workers,
    }
    return {**target.backend.defines(target.caps), **defines}, attributes
