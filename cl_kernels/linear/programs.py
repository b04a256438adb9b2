"""The source of a linear layer's programs. Sizes are arguments, so a model's layers share a few of them."""

import math
from functools import lru_cache
from typing import NamedTuple

from pagedcl.cl_kernels.device import Source, Target
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.linear.tiling import GemmTiling, GemvTiling
from pagedcl.cl_kernels.pieces import PieceFormat

_cached = lru_cache(maxsize=512)  # spares each layer of a model the assembling of the same text


class Variant(NamedTuple):
    """What layer.cl is compiled for."""

    format: PieceFormat
    group_size: int
    x: str
    out: str
    residual: str
    aligned: bool
    norm: bool = False
    gate: str | None = None
    scaled_rows: bool = False
    scaled_columns: bool = False

    def defines(self) -> Defines:
        return {
            **self.format.defines(),
            "X": self.x,
            "OUT": self.out,
            "RESIDUAL": self.residual,
            "ALIGNED": self.aligned,
            "GROUP_SIZE": self.group_size,
            "NORM": self.norm,
            "SCALED_ROWS": self.scaled_rows,
            "SCALED_COLUMNS": self.scaled_columns,
            "GATED": self.gate is not None,
            "GATE": self.gate or "none",
        }


@_cached
def gemv_source(target: Target, variant: Variant, tiling: GemvTiling) -> Source:
    return _assemble(target, "gemv", variant, tiling.defines())


@_cached
def codes_gemv_source(target: Target, variant: Variant, tiling: GemvTiling, width: int) -> Source:
    """This one holds x in local memory, so it is compiled for its width."""
    return _assemble(target, "gemv_codes", variant, {**tiling.defines(), "WIDTH": width})


@_cached
def prepare_source(target: Target, variant: Variant, work_group: int) -> Source:
    return _assemble(target, "prepare", variant._replace(scaled_columns=False), {"WORK_GROUP": work_group})


@_cached
def column_norms_source(target: Target, format: PieceFormat, group_size: int) -> Source:
    variant = Variant(format, group_size, "f32", "f32", "f32", aligned=True)
    return _assemble(target, "column_norms", variant, {"WORK_GROUP": 16})


@_cached
def gemm_source(target: Target, variant: Variant, tiling: GemmTiling) -> Source:
    defines = {
        **tiling.defines(),
        "WORK_GROUP": tiling.subgroups * target.backend.for_operand(variant.format.operand).lanes,
        "SCALE_DEPTH": math.gcd(variant.group_size, tiling.depth),
    }
    return _assemble(
        target, "gemm_hopper" if tiling.asynchronous else "gemm", variant._replace(norm=False), defines
    )


def _assemble(target: Target, file: str, variant: Variant, tiling: Defines) -> Source:
    defines = {**variant.defines(), "TILE_ROWS": 8, **tiling}
    return target.tiled_source(f"linear/{file}.cl", operand=variant.format.operand, defines=defines)
