"""The programs of a causal attention layer, paged and dense, for each size of step."""

from dataclasses import replace

from pagedcl.cl_kernels.attention.config import KernelConfig, Variant
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Source, Target
from pagedcl.cl_kernels.pieces import PieceFormat


def attention_sources(target: Target, paged: Geometry) -> dict[str, Source]:
    """For contiguous tensors, and without Hopper's bulk copies."""
    dense = replace(paged, format=PieceFormat(paged.dtype, paged.dtype), block_size=None)
    aligned = paged.k_size % 8 == paged.v_size % 8 == 0
    variant = Variant(Scoring(None, paged, causal=True).switches, aligned=aligned)
    sources = {}
    for geometry in (paged, dense):
        for phase in ("decode", "prefill"):
            config = KernelConfig(target, geometry, wide=phase == "prefill")
            sources[f"{config.name}_{phase}"] = config.source(variant)
    return sources
