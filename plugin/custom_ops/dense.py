"""ScaledDotProductAttention as two custom ops: sdpa_opt, and its reduction."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.custom_ops.layers import Layers
from pagedcl.custom_ops.target import attention_op
from pagedcl.errors import ModelError
from pagedcl.transformations import constant_value
from pagedcl.transformations.gpu_ops import PagedclSdpaOpt, PagedclSdpaReduce
from pagedcl.transformations.graph import DYNAMIC, constant, convert, scalar, shape_of

F32 = PieceFormat("f32", "f32")
_MAX_NARROW_QUERIES = 2


def convert_sdpa(node: ov.Node, layers: Layers) -> ov.Output:
    inputs, causal = node.input_values(), node.get_attributes()["causal"]
    query, key, value = (_four_axes(convert(tensor, ov.Type.f32)) for tensor in inputs[:3])
    geometry = _measure(query, key, value)
    mask, mask_type = constant([[[[0]]]], np.float32), "none"
    if len(inputs) > 3 and shape_of(inputs[3]) and not causal:  # a scalar stands for no mask
        mask_type = "bool" if inputs[3].get_element_type() == ov.Type.boolean else "f32"
        mask = _four_axes(convert(inputs[3], ov.Type.u8 if mask_type == "bool" else ov.Type.f32))
    scale = scalar(inputs[4]) if len(inputs) > 4 else None
    if len(inputs) > 4 and scale is None:
        query, scale = ops.multiply(query, convert(inputs[4], ov.Type.f32)).output(0), 1
    sinks = _sinks(inputs[5], geometry.heads) if len(inputs) > 5 else None

    wide = not 0 <= shape_of(query)[2] <= _MAX_NARROW_QUERIES
    scoring = Scoring(None, geometry, causal, scale)
    defines, attributes = attention_op(layers.target, geometry, scoring, wide, mask_type, sinks is not None)
    per_head = per_head_constant(geometry.heads, None, sinks)
    parts = layers.add(PagedclSdpaOpt, [query, key, value, mask, per_head], defines, **attributes)
    out = layers.add(PagedclSdpaReduce, [query, parts, per_head], defines, width=geometry.v_size)
    added = list(range(4 - len(shape_of(node.output(0)))))
    return ops.squeeze(out, constant(added)).output(0) if added else out


def per_head_constant(heads: int, slopes: np.ndarray | None, sinks: np.ndarray | None) -> ov.Output:
    rows = [np.zeros(heads) if values is None else values for values in (slopes, sinks)]
    return constant([[rows]], np.float32)


def _four_axes(tensor: ov.Output) -> ov.Output:
    rank = tensor.get_partial_shape().rank
    if rank.is_dynamic or rank.get_length() > 4:
        raise ModelError(f"its tensors must have at most four axes, and one is {tensor.get_partial_shape()}")
    missing = list(range(4 - rank.get_length()))
    return ops.unsqueeze(tensor, constant(missing)).output(0) if missing else tensor


def _measure(*query_key_value: ov.Output) -> Geometry:
    query, key, value = map(shape_of, query_key_value)
    if DYNAMIC in (query[1], query[3], key[3], value[3]):
        shapes = ", ".join(str(tensor.get_partial_shape()) for tensor in query_key_value)
        raise ModelError(f"its heads must have a static number and sizes, and its inputs are {shapes}")
    kv_heads = 1 if key[1] == value[1] == 1 else max(query[1], key[1], value[1])
    return Geometry(query[1], kv_heads, key[3], value[3], "f32", F32)


def _sinks(tensor: ov.Output, heads: int) -> np.ndarray:
    values = constant_value(tensor)
    if values is None or values.size not in (1, heads) or values.size not in (1, *values.shape[-3:-2]):
        raise ModelError("its sinks must be a constant with one value a head")
    return np.broadcast_to(values.astype(np.float32).ravel(), heads)
