"""Weights as graph constants that share their arrays' memory, and random ones for benchmarks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.cl_kernels.dtypes import float_type_name
from pagedcl.errors import InputError

_INT4_GROUP = 128


@dataclass(frozen=True)
class Quantized:
    """A matrix of `(code - zero point) * scale`, as optimum-intel compresses one."""

    bits: int
    shape: tuple[int, ...]
    codes: np.ndarray  # uint8; with 4 bits, two to a byte and the low nibble first
    zero_points: np.ndarray  # one for each group of a row, packed like the codes
    scales: np.ndarray  # float16 [rows, groups]


Weight: TypeAlias = np.ndarray | Quantized


def weight_node(weight: Weight, name: str) -> ov.Node:
    """The weight in f32, as a subgraph that decompresses it. Its arrays must outlive the graph."""
    if isinstance(weight, np.ndarray):
        dtype = float_type_name(weight.dtype, name)
        constant = _shared(weight, weight.shape, getattr(ov.Type, dtype), name)
        return constant if dtype == "f32" else ops.convert(constant, ov.Type.f32)
    rows, groups = weight.scales.shape
    code_type = ov.Type.u4 if weight.bits == 4 else ov.Type.u8
    leading = (rows, groups) if weight.bits == 4 else (rows,)
    codes = _shared(weight.codes, (*leading, weight.shape[1] // groups), code_type, name)
    zero_points = _shared(weight.zero_points, (*leading, 1), code_type, f"{name}/zero_point")
    scales = _shared(weight.scales, (*leading, 1), ov.Type.f16, f"{name}/scale")
    values = ops.multiply(
        ops.subtract(ops.convert(codes, ov.Type.f16), ops.convert(zero_points, ov.Type.f16)), scales
    )
    if weight.bits == 4:
        values = ops.reshape(values, np.array(weight.shape), special_zero=False)
    return ops.convert(values, ov.Type.f32)


def _shared(array: np.ndarray, shape: tuple[int, ...], element_type: ov.Type, name: str) -> ov.Node:
    tensor = ov.Tensor(array.reshape(-1).view(np.uint8), ov.Shape(shape), element_type)
    constant = ov.op.Constant(tensor, shared_memory=True)
    constant.set_friendly_name(name)
    return constant


def random_weights(shapes: Mapping[str, tuple[int, ...]], bits: int = 16, seed: int = 0) -> dict[str, Weight]:
    """f16, int8 or int4 weights that keep activations near 1.

    Matrices are overlapping slices of a few pools, so a model of any depth takes little time and memory.
    """
    if bits not in (4, 8, 16):
        raise InputError(f"weights have 4, 8 or 16 bits, not {bits!r}")
    random = np.random.default_rng(seed)
    pools: dict[tuple[int, float], np.ndarray] = {}

    def sliced(size: int, deviation: float = 0) -> np.ndarray:
        """Normal f16 values, or bytes if there is no deviation."""
        if (size, deviation) not in pools:
            period = min(size, 1_000_003)  # a prime, so that no two rows are alike
            pattern = (
                random.normal(0, deviation, period).astype(np.float16)
                if deviation
                else random.integers(0, 256, period, np.uint8)
            )
            pools[size, deviation] = np.tile(pattern, size // period + 2)
        start = 64 * random.integers(min(size, 1_000_000) // 64 + 1)
        return pools[size, deviation][start : start + size]

    def make(name: str, shape: tuple[int, ...]) -> Weight:
        if len(shape) == 1:
            return random.normal(0 if name.endswith("bias") else 1, 0.1, shape).astype(np.float16)
        rows, columns = shape
        if bits == 16:
            return sliced(rows * columns, columns**-0.5).reshape(shape)
        width = 8 if "embed" in name or "lm_head" in name else bits  # optimum-intel keeps these in int8
        groups = columns // math.gcd(columns, _INT4_GROUP) if width == 4 else 1
        scales = np.full((rows, groups), math.sqrt(12 / columns) / 2**width, np.float16)
        # Zero points fall on either side of the codes' mean, so that the weights have none.
        middles = np.array([0x78, 0x87] if width == 4 else [127, 128], np.uint8)
        zero_points = random.choice(middles, -(-rows * groups * width // 8))
        return Quantized(width, shape, sliced(rows * columns * width // 8), zero_points, scales)

    return {name: make(name, shape) for name, shape in shapes.items()}
