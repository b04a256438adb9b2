"""The GPU that the custom ops are written for, and attention's tiling on it."""

from dataclasses import dataclass

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.kernel import body_defines, part_floats
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.attention.tiling import choose_tiling, count_workers
from pagedcl.cl_kernels.device import Device, list_devices
from pagedcl.cl_kernels.device.backends import BACKENDS, Backend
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


@dataclass(frozen=True)
class Target:
    caps: Capabilities
    backend: Backend

    @classmethod
    def choose(cls, device: Device | str | None) -> "Target":
        """The device that is named, or else the default one if it is a GPU."""
        if device is None and not (list_devices() and get_device().caps.is_gpu):
            return cls(ANY_GPU, BACKENDS["portable"])
        device = get_device(device)
        return cls(device.caps, device.backend.for_operand("f32"))

    def attention(
        self, geometry: Geometry, scoring: Scoring, wide: bool, mask: str, sinks: bool
    ) -> tuple[Defines, dict[str, int]]:
        """The defines of an attention op and its reduction, and the first one's attributes."""
        tiling = choose_tiling(self.caps, self.backend, geometry, wide)
        work_group = tiling.subgroups * self.backend.lanes
        defines = {
            **self.backend.defines(self.caps),
            **body_defines(geometry, tiling, work_group, scoring.switches, mask),
            "KV_HEADS": geometry.kv_heads,
            "SINKS": sinks,
            "CAUSAL": scoring.causal,
            "WINDOW": scoring.window,
            "SCORE_FACTOR": scoring.score_factor,
            "UNIT": scoring.unit,
            "FOLD_REDUCTION": False,
            "FUSE_EXPONENT": False,
        }
        attributes = {
            "width": ceil_div(part_floats(geometry, tiling), work_group),
            "kv_heads": geometry.kv_heads,
            "tile_rows": tiling.rows,
            "work_group": work_group,
            "workers": count_workers(self.caps, work_group, tiling.local_bytes(geometry)),
        }
        return defines, attributes
