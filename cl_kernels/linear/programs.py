"""The source of a linear layer's programs. Sizes are arguments, so a model's layers share a few of them."""

import math
from functools import lru_cache
from typing import NamedTuple

from pagedcl.cl_kernels.device import Source, Target
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.linear.tiling import GemmTiling, GemvTiling
from pagedcl.cl_kernels.pieces import PieceFormat

_cached = lru_cache(maxsize=512)  # spares each layer of a model the assembling of the same text


class ClampedGate(NamedTuple):
    """g * sigmoid(alpha * g) * (clip(up, -limit, limit) + offset), where g = min(gate, limit)."""

    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0


class Variant(NamedTuple):
    """What layer.cl is compiled for."""

    format: PieceFormat
    group_size: int
    x: str
    out: str
    residual: str
    aligned: bool
    norm: bool = False
    gate: str | ClampedGate | None = None
    scaled_rows: bool = False
    scaled_columns: bool = False
    kernel_file: str | None = None  # that takes the place of dense/'s

    def defines(self) -> Defines:
        clamped = isinstance(self.gate, ClampedGate)
        clamp = self.gate if isinstance(self.gate, ClampedGate) else ClampedGate()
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
            "GATE": "clamped" if clamped else str(self.gate or "none"),
            "CLAMPED": clamped,
            **{f"GATE_{name.upper()}": float(value) for name, value in clamp._asdict().items()},
        }


@_cached
def gemv_source(target: Target, variant: Variant, tiling: GemvTiling) -> Source:
    return _assemble(target, "gemv", variant, tiling.defines(), "gemv")


@_cached
def codes_gemv_source(target: Target, variant: Variant, tiling: GemvTiling, width: int) -> Source:
    """This one holds x in local memory, so it is compiled for its width."""
    defines = {**tiling.defines(), "WIDTH": width, "TABLE_COPIES": tiling.table_copies}
    return _assemble(target, "gemv_codes", variant, defines, "gemv")


@_cached
def prepare_source(target: Target, variant: Variant, work_group: int) -> Source:
    """It reads no weights, so layers of all formats share it."""
    operands = PieceFormat(variant.format.operand, variant.format.operand)
    plain = variant._replace(format=operands, group_size=0, gate=None, scaled_columns=False)
    return _assemble(target, "prepare", plain, {"WORK_GROUP": work_group}, "prepare")


@_cached
def column_norms_source(target: Target, format: PieceFormat, group_size: int) -> Source:
    variant = Variant(format, group_size, "f32", "f32", "f32", aligned=True)
    return _assemble(target, "column_norms", variant, {"WORK_GROUP": 16})


@_cached
def gemm_source(target: Target, variant: Variant, tiling: GemmTiling) -> Source:
    defines = {
        **tiling.defines(),
        "WORK_GROUP": tiling.subgroups * target.backend.for_operand(variant.format.operand).lanes,
        "SCALE_DEPTH": math.gcd(variant.format.scale_span(variant.group_size), tiling.depth),
        "TABLE_COPIES": tiling.table_copies if variant.format.operand == "f16" else 1,
    }
    file = "gemm_processor" if _is_processor(target) else "gemm"
    return _assemble(target, file, variant._replace(norm=False), defines, "gemm")


@_cached
def hopper_source(target: Target, variant: Variant, *tiling: tuple[str, bool | int | float | str]) -> Source:
    return _assemble(target, "hopper/gemm", variant._replace(norm=False), dict(tiling), "hopper_gemm")


def kernel_files(variant: Variant, dense: str | None) -> list[str]:
    """The file with the kernel, after one that only has a work-group's function."""
    return [variant.kernel_file or f"linear/dense/{dense}.cl"] if dense else []


def _is_processor(target: Target) -> bool:
    return target.backend.tiling_family(target.caps) == "processor"


def _assemble(
    target: Target, file: str, variant: Variant, tiling: Defines, dense: str | None = None
) -> Source:
    in_vector = variant.format.name == "table4" and _is_processor(target)
    defaults = {"TILE_ROWS": 8, "TABLE_COPIES": 1, "TABLE_IN_VECTOR": in_vector}
    defines = {**variant.defines(), **defaults, **tiling}
    files = [f"linear/{file}.cl", *kernel_files(variant, dense)]
    return target.tiled_source(*files, operand=variant.format.operand, defines=defines)
