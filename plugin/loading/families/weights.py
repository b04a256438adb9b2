"""Weights as graph constants that share their arrays' memory."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.cl_kernels.dtypes import float_type_name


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
