"""Attention kernels: dense (`sdpa`) and paged, with their planner and KV cache."""

from pagedcl.cl_kernels.arrays import Strided
from pagedcl.cl_kernels.attention.block_table import BlockTable
from pagedcl.cl_kernels.attention.cache import KVCache, SwappedBlocks
from pagedcl.cl_kernels.attention.dense import bind_sdpa, sdpa
from pagedcl.cl_kernels.attention.merge import merge_states
from pagedcl.cl_kernels.attention.paged import PagedAttention
from pagedcl.cl_kernels.attention.plan import Plan

__all__ = [
    "BlockTable",
    "KVCache",
    "PagedAttention",
    "Plan",
    "Strided",
    "SwappedBlocks",
    "bind_sdpa",
    "merge_states",
    "sdpa",
]
