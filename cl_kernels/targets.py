"""Intel's GPU generations as capabilities, for a dry run."""

from dataclasses import replace

from pagedcl.cl_kernels.device.backends import MATRIX_EXTENSION
from pagedcl.cl_kernels.device.capabilities import Capabilities

# Iris Xe. It stands for Meteor Lake too, which has the same subgroups and local memory, and no XMX.
_XE_LP = Capabilities(
    name="Xe-LP", driver="simulated", is_gpu=True, is_cpu=False, compute_units=96, clock_mhz=1300,
    max_work_group=512, local_memory=64 << 10, global_memory=12 << 30, max_buffer=1 << 30,
    shares_host_memory=True, subgroup_sizes=(8, 16, 32),
    extensions=frozenset({
        "cl_khr_fp16", "cl_khr_subgroup_shuffle", "cl_intel_subgroups", "cl_intel_subgroups_char",
        "cl_intel_subgroups_short", "cl_intel_subgroups_long", "cl_intel_required_subgroup_size",
        "cl_intel_subgroup_local_block_io",
    }),
)  # fmt: skip
# Arc A770. It stands for Arrow Lake-H too.
_XE_HPG = replace(
    _XE_LP, name="Xe-HPG", compute_units=512, clock_mhz=2100, max_work_group=1024, global_memory=16 << 30,
    max_buffer=4 << 30, shares_host_memory=False,
    extensions=_XE_LP.extensions | {MATRIX_EXTENSION, "cl_intel_bfloat16_conversions"},
)  # fmt: skip
# Data Center GPU Max 1100, with a driver from before the extensions that Xe2 adds below.
_XE_HPC = replace(
    _XE_HPG, name="Xe-HPC", compute_units=448, clock_mhz=1550, local_memory=128 << 10, subgroup_sizes=(16, 32)
)
# Arc B580. It stands for Lunar Lake too.
_XE2 = replace(
    _XE_HPC, name="Xe2", compute_units=160, clock_mhz=2850, global_memory=12 << 30,
    extensions=_XE_HPC.extensions | {
        "cl_intel_subgroup_2d_block_io", "cl_intel_subgroup_buffer_prefetch",
        "cl_intel_subgroup_extended_block_read", "cl_intel_split_work_group_barrier",
        "cl_khr_integer_dot_product", "cl_khr_subgroups",
    },
)  # fmt: skip
# Panther Lake with 12 Xe cores.
_XE3 = replace(
    _XE2, name="Xe3", compute_units=96, clock_mhz=2500, global_memory=16 << 30, shares_host_memory=True
)
TARGETS = {"xe-lp": _XE_LP, "xe-hpg": _XE_HPG, "xe-hpc": _XE_HPC, "xe2": _XE2, "xe3": _XE3}
