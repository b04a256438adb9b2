"""The back ends of the tile layer (tile/tile.cl), and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.errors import DeviceError

MATRIX_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
BLOCK_2D_EXTENSION = "cl_intel_subgroup_2d_block_io"
_BLOCK_EXTENSIONS = {"cl_intel_subgroup_local_block_io", "cl_intel_subgroups_short", "cl_khr_fp16"}


@dataclass(frozen=True)
class Backend:
    name: str
    family: str  # the header under tile/ that lays out the tiles; tilings are chosen by it
    machine: str  # the header under tile/ that has its instructions
    lanes: int  # work-items that share one tile
    runs_on: Callable[[Capabilities], bool]
    for_f32: str | None = None  # matrix units take 16-bit operands: this back end stands in for f32
    sees_other_groups: bool = False  # whether a fence makes writes visible to running work-groups
    warpgroups: bool = False  # whether kernels for many rows may use tile/hopper.cl
    block_2d: bool = False  # whether kernels may use 2D block reads, on a device that has them

    @property
    def headers(self) -> tuple[str, str]:
        return f"tile/{self.machine}.cl", f"tile/{self.family}.cl"

    def for_operand(self, operand: str) -> "Backend":
        return BACKENDS[self.for_f32] if operand == "f32" and self.for_f32 else self

    def tiling_family(self, caps: Capabilities) -> str:
        """On a processor, one work-item is a whole core. Intel's back ends come in two widths."""
        if self.family in ("xmx", "subgroups_intel"):
            return f"{self.family}{self.lanes}"
        return "processor" if caps.is_cpu and self.family == "portable" else self.family

    def reads_2d(self, caps: Capabilities) -> bool:
        """On a processor, tile/global_blocks.cl emulates them."""
        return self.block_2d and (caps.is_cpu or BLOCK_2D_EXTENSION in caps.extensions)

    def defines(self, caps: Capabilities) -> Defines:
        unroll = caps.is_gpu and self.lanes > 1
        return {
            "LANES": self.lanes,
            "UNROLL_TILES": unroll,
            "CHECK_LANES": caps.is_cpu and self.lanes > 1,
            "BLOCK_2D": self.reads_2d(caps),
            "UNROLL_DEPTH": 16 if unroll and self.family in ("mma", "xmx") else 1,
        }

    def options(self, caps: Capabilities, large_registers: bool = False) -> tuple[str, ...]:
        options = (
            ["-cl-intel-256-GRF-per-thread"] if large_registers and self.machine == "xmx_builtin" else []
        )
        if self.machine == "machine_khronos":  # its functions are declared only from OpenCL C 2.0 on
            options.append("-cl-std=CL2.0" if caps.opencl_c == (2, 0) else "-cl-std=CL3.0")
        if caps.is_cpu and self.lanes > 1:  # only tests ask for this, and vectorising takes 15 s a kernel
            options.append("-cl-opt-disable")
        return tuple(options)


def _has_mma(caps: Capabilities) -> bool:
    return caps.nvidia_arch >= 80


def _is_hopper(caps: Capabilities) -> bool:
    return caps.nvidia_arch == 90


def _is_volta_or_turing(caps: Capabilities) -> bool:
    return 70 <= caps.nvidia_arch < 80


def _has_intel_subgroups(caps: Capabilities) -> bool:
    return {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= caps.extensions


def _has_block_reads(caps: Capabilities) -> bool:
    return _has_intel_subgroups(caps) and caps.extensions >= _BLOCK_EXTENSIONS and 16 in caps.subgroup_sizes


def _has_narrow_threads(caps: Capabilities) -> bool:
    """Their registers are eight floats wide, so 16 lanes would have only half as many."""
    return _has_block_reads(caps) and 8 in caps.subgroup_sizes


def _has_xmx(lanes: int) -> Callable[[Capabilities], bool]:
    """The matrix built-ins are defined at the device's smallest subgroup size only."""
    return lambda caps: (
        _has_block_reads(caps) and MATRIX_EXTENSION in caps.extensions and caps.smallest_subgroup == lanes
    )


def _has_2d_reads(caps: Capabilities) -> bool:
    return _has_xmx(16)(caps) and BLOCK_2D_EXTENSION in caps.extensions


def _has_khronos_subgroups(caps: Capabilities) -> bool:
    wide_enough = "cl_intel_required_subgroup_size" in caps.extensions or caps.simd_width in (16, 32, 64, 128)
    return "cl_khr_subgroup_shuffle" in caps.extensions and wide_enough


def _can_emulate(caps: Capabilities) -> bool:
    return caps.is_cpu and _has_block_reads(caps)


# In a GPU's order of preference. The emulations are for tests: nothing chooses them.
BACKENDS = {
    backend.name: backend
    for backend in [
        Backend("wgmma", "mma", "mma_ptx", 32, _is_hopper, "subgroups-nvidia", True, warpgroups=True),
        Backend("mma", "mma", "mma_ptx", 32, _has_mma, "subgroups-nvidia", sees_other_groups=True),
        Backend("subgroups-nvidia", "subgroups", "machine_nvidia", 16, _has_mma, sees_other_groups=True),
        Backend("subgroups-turing", "subgroups", "machine_turing", 16, _is_volta_or_turing),
        Backend("xmx16", "xmx", "xmx_builtin", 16, _has_xmx(16), "subgroups-intel", block_2d=True),
        Backend("xmx16-1d", "xmx", "xmx_builtin", 16, _has_2d_reads, "subgroups-intel"),
        Backend("xmx8", "xmx", "xmx_builtin", 8, _has_xmx(8), "subgroups-intel"),
        Backend(
            "subgroups-intel8",
            "subgroups_intel",
            "machine_intel_blocks",
            8,
            _has_narrow_threads,
            "subgroups-intel",
        ),
        Backend("subgroups-intel", "subgroups_intel", "machine_intel_blocks", 16, _has_block_reads),
        Backend("subgroups-khronos", "subgroups", "machine_khronos", 16, _has_khronos_subgroups),
        Backend("portable", "portable", "machine_standard", 1, lambda caps: True),
        Backend(
            "mma-emulated", "mma", "mma_emulated", 32, _can_emulate, "subgroups-intel", sees_other_groups=True
        ),
        Backend("xmx8-emulated", "xmx", "xmx_emulated", 8, _can_emulate, "subgroups-intel"),
        Backend("xmx16-emulated", "xmx", "xmx_emulated", 16, _can_emulate, "subgroups-intel", block_2d=True),
    ]
}


def usable_backends(caps: Capabilities) -> list[str]:
    return [name for name, backend in BACKENDS.items() if backend.runs_on(caps)]


def preferred_backends(caps: Capabilities) -> list[Backend]:
    """From the best down to the portable one. A processor prefers vectors to subgroups."""
    usable = usable_backends(caps) if caps.is_gpu else ["portable"]
    return [BACKENDS[name] for name in usable[: usable.index("portable") + 1]]


def choose_backend(caps: Capabilities, name: str | None = None) -> Backend:
    """The named back end, or the best one that the device can run."""
    if name is None:
        return preferred_backends(caps)[0]
    usable = usable_backends(caps)
    if name not in usable:
        raise DeviceError(f"{caps.name} has no back end {name!r}; it can run: {', '.join(usable)}")
    return BACKENDS[name]
