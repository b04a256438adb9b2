"""Intel's GPU generations as capabilities, and the kernels that they would build. No device is needed."""

from dataclasses import replace

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.kernel import AttentionKernel, Operand, Operands, Sections
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device, Source
from pagedcl.cl_kernels.device.backends import MATRIX_EXTENSION, choose_backend
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.tuned import Tuning
from pagedcl.cl_kernels.linear.examples import linear_sources
from pagedcl.cl_kernels.pieces import PieceFormat

_XE_LP = Capabilities(
    name="Xe-LP", driver="simulated", is_gpu=True, is_cpu=False, compute_units=96, clock_mhz=1300,
    max_work_group=512, local_memory=64 << 10, global_memory=12 << 30, max_buffer=1 << 30,
    shares_host_memory=True, subgroup_sizes=(8, 16, 32),
    extensions=frozenset({
        "cl_khr_fp16", "cl_khr_subgroup_shuffle", "cl_intel_subgroups", "cl_intel_subgroups_short",
        "cl_intel_required_subgroup_size", "cl_intel_subgroup_local_block_io",
    }),
)  # fmt: skip
_XE_HPG = replace(
    _XE_LP, name="Xe-HPG", compute_units=512, clock_mhz=2100, max_work_group=1024, global_memory=16 << 30,
    max_buffer=4 << 30, shares_host_memory=False, extensions=_XE_LP.extensions | {MATRIX_EXTENSION},
)  # fmt: skip
_XE_HPC = replace(
    _XE_HPG, name="Xe-HPC", compute_units=448, clock_mhz=1550, local_memory=128 << 10, subgroup_sizes=(16, 32)
)
TARGETS = {"xe-lp": _XE_LP, "xe-hpg": _XE_HPG, "xe-hpc": _XE_HPC}


class _Transcriber(Device):
    """Gives the text of each program where a device would build it."""

    def __init__(self, caps: Capabilities) -> None:
        self.id, self.caps, self.backend, self.tuning = caps.name, caps, choose_backend(caps), Tuning()

    def compile(self, source: Source) -> str:
        return source.text


def kernel_sources(caps: Capabilities, paged: Geometry) -> dict[str, str]:
    """Self-contained programs by name: attention for these heads, and linear layers of each weight format."""
    device, dtype, sources = _Transcriber(caps), paged.dtype, {}
    none = Operand()
    no_buffers, no_plan = Operands(none, none, none, none, none), Sections(*[1] * len(Sections._fields))
    for geometry in (paged, replace(paged, format=PieceFormat(dtype, dtype), block_size=None)):
        scoring = Scoring(device, geometry, causal=True)
        for phase in ("decode", "prefill"):
            kernel = AttentionKernel(device, geometry, wide=phase == "prefill")
            (launch,) = kernel.launches(scoring, no_buffers, None, None, no_plan, 1, None)
            sources[f"{kernel.name}_{phase}"] = launch.program
    return sources | {name: source.text for name, source in linear_sources(device, dtype).items()}
