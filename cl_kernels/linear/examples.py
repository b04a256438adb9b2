"""The programs of a typical linear layer, for each weight format and size of step."""

from pagedcl.cl_kernels.device import Source, Target
from pagedcl.cl_kernels.linear.programs import Variant, gemm_source, gemv_source
from pagedcl.cl_kernels.linear.tiling import choose_gemm, choose_gemv
from pagedcl.cl_kernels.pieces import PieceFormat

_LAYER_COLUMNS, _WEIGHT_GROUP = 4096, 128
_GEMM_ROWS = {"batch": 16, "prefill": 2048}


def linear_sources(target: Target, dtype: str) -> dict[str, Source]:
    caps, sources = target.caps, {}
    for name in (dtype, "u8", "u4"):
        format = PieceFormat.choose(name, dtype)
        variant = Variant(format, _WEIGHT_GROUP * (name == "u4"), format.operand, dtype, dtype, aligned=True)
        sources[f"gemv_{name}"] = gemv_source(target, variant, choose_gemv(caps, format, 1, 1))
        backend = target.backend.for_operand(format.operand)
        for phase, rows in _GEMM_ROWS.items():
            tiling = choose_gemm(caps, backend, format, rows, _LAYER_COLUMNS)
            sources[f"gemm_{name}_{phase}"] = gemm_source(target, variant, tiling)
    return sources
