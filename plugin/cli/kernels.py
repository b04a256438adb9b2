"""Write the attention and GEMM kernels that an Intel GPU would build, as self-contained .cl files."""

import argparse
from pathlib import Path

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.targets import TARGETS, kernel_sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", required=True, choices=TARGETS, help="no matrix units, XMX of 8 lanes, or XMX of 16 lanes"
    )
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="made if it is missing"
    )
    for flag, default in {"k-head-size": 128, "v-head-size": 128, "heads": 32, "kv-heads": 8}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, metavar="N", help=f"default: {default}")
    parser.add_argument("--precision", choices=FLOAT_TYPES, default="f16", help="default: f16")


def run(arguments: argparse.Namespace) -> None:
    sizes = (arguments.heads, arguments.kv_heads, arguments.k_head_size, arguments.v_head_size)
    dtype = arguments.precision
    geometry = Geometry(*sizes, dtype, PieceFormat(dtype, dtype), block_size=16)
    sources = kernel_sources(TARGETS[arguments.target], geometry)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        path = arguments.output / f"{name}.cl"
        path.write_text(source.text, encoding="utf-8")
        print(path)
