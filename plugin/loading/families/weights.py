"""Weights as graph constants that share their arrays' memory."""

from typing import TypeAlias

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.errors import InputError
from pagedcl.weight import Weight

StoredTensor: TypeAlias = np.ndarray | Weight  # floats of any rank, or a compressed matrix or stack

_FLOAT_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def weight_node(weight: StoredTensor, name: str) -> ov.Node:
    """The weight in f32, as a subgraph that decompresses it in f16. Its arrays must outlive the graph."""
    if isinstance(weight, np.ndarray):
        if not (dtype := _FLOAT_TYPES.get(weight.dtype.name)):
            raise InputError(f"{name} must be one of {', '.join(_FLOAT_TYPES)}, not {weight.dtype}")
        constant = _shared(weight, weight.shape, getattr(ov.Type, dtype), name)
        return constant if dtype == "f32" else ops.convert(constant, ov.Type.f32)
    code_type, by_group = getattr(ov.Type, str(weight.code_type)), (*weight.shape[:-1], weight.groups)
    leading = by_group if weight.groups > 1 else by_group[:-1]
    codes = _shared(weight.values, (*leading, weight.inputs // weight.groups), code_type, name)
    zero_points, scales = (
        ops.constant(np.broadcast_to(each, by_group).reshape(*leading, 1).astype(np.float16))
        for each in (weight.zero_points, weight.scales)
    )
    values = ops.multiply(ops.subtract(ops.convert(codes, ov.Type.f16), zero_points), scales)
    if weight.groups > 1:
        values = ops.reshape(values, np.array(weight.shape), special_zero=False)
    return ops.convert(values, ov.Type.f32)


def _shared(array: np.ndarray, shape: tuple[int, ...], element_type: ov.Type, name: str) -> ov.Node:
    tensor = ov.Tensor(array.reshape(-1).view(np.uint8), ov.Shape(shape), element_type)
    constant = ov.op.Constant(tensor, shared_memory=True)
    constant.set_friendly_name(name)
    return constant
