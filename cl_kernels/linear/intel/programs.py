"""The source of the programs for weights in strips."""

from functools import lru_cache

from pagedcl.cl_kernels.device import Source, Target
from pagedcl.cl_kernels.device.source import Defines, assemble
from pagedcl.cl_kernels.linear.intel.tiling import MAX_WORK_GROUP, StripTiling, needs_large_registers
from pagedcl.cl_kernels.linear.programs import Variant, kernel_files
from pagedcl.cl_kernels.pieces import PieceFormat

PREPARE_WORK_GROUP = 128

_cached = lru_cache(maxsize=512)


@_cached
def gemv_source(target: Target, variant: Variant, tiling: StripTiling, x_by_blocks: bool) -> Source:
    work_group = tiling.subgroups * target.backend.lanes
    defines = {
        "STEP": 64,
        "WORK_GROUP": work_group,
        "X_BY_BLOCKS": x_by_blocks,
        **_tiling_defines(target, tiling),
    }
    return _assemble(target, [_products(target), "gemv"], variant, defines, "gemv")


@_cached
def gemm_source(target: Target, variant: Variant, tiling: StripTiling, x_by_2d: bool) -> Source:
    """The shape of a work-group is left to the launch, so that most sizes of step share a program."""
    files = [_products(target), "x_2d" if x_by_2d else "x_tiles", "gemm"]
    defines = {"STEP": 32, "WORK_GROUP": MAX_WORK_GROUP, **_tiling_defines(target, tiling)}
    return _assemble(target, files, variant._replace(norm=False), defines, "strip_gemm")


@_cached
def prepare_source(target: Target, variant: Variant) -> Source:
    plain = variant._replace(group_size=0, gate=None, scaled_columns=False)
    return _assemble(target, ["prepare"], plain, {"WORK_GROUP": PREPARE_WORK_GROUP}, "prepare")


@_cached
def column_norms_source(target: Target, format: PieceFormat, group_size: int) -> Source:
    variant = Variant(format, group_size, "f32", "f32", "f32", aligned=True)
    return _assemble(target, ["column_norms"], variant, {"WORK_GROUP": 16})


def _products(target: Target) -> str:
    return "xmx" if target.backend.family == "xmx" else "fma"


def _tiling_defines(target: Target, tiling: StripTiling) -> Defines:
    return {
        "TILE_ROWS": min(tiling.subgroup_rows, 8),
        "ROW_TILES": max(tiling.subgroup_rows // 8, 1),
        "PREFETCH_STEPS": tiling.prefetch_steps,
        "LARGE_REGISTERS": needs_large_registers(target, tiling.subgroup_rows) and not target.caps.is_cpu,
    }


def _assemble(
    target: Target, files: list[str], variant: Variant, own: Defines, dense: str | None = None
) -> Source:
    """These kernels take a back end's instructions, but not its tiles."""
    backend, caps = target.backend, target.caps
    parts = [f"tile/{backend.machine}.cl", *(f"linear/intel/{file}.cl" for file in files)]
    parts += kernel_files(variant, dense)
    text = assemble(*parts, defines={**backend.defines(caps), **variant.defines(), **own})
    return Source(text, backend.options(caps, bool(own.get("LARGE_REGISTERS"))))
