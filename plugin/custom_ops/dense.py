"""ScaledDotProductAttention as custom ops. Where the number of queries is fixed, only those that it needs."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.custom_ops.kernels import LayerKernels, packs_halves
from pagedcl.custom_ops.layers import Layers, Program
from pagedcl.custom_ops.target import Precision
from pagedcl.errors import ModelError
from pagedcl.transformations import constant_value
from pagedcl.transformations.gpu_ops import (
    SHORT_TOKENS,
    PagedclPackHalves,
    PagedclSdpaDecode,
    PagedclSdpaPrefill,
)
from pagedcl.transformations.graph import DYNAMIC, constant, convert, scalar, shape_of


def convert_sdpa(node: ov.Node, layers: Layers, target: Target, precision: Precision) -> ov.Output:
    inputs, causal = node.input_values(), node.get_attributes()["causal"]
    scale = scalar(inputs[4]) if len(inputs) > 4 else None
    if len(inputs) > 4 and scale is None:
        inputs[0], scale = ops.multiply(inputs[0], inputs[4]).output(0), 1
    query, key, value = (_four_axes(convert(tensor, precision.port_type)) for tensor in inputs[:3])
    geometry = _measure(precision, query, key, value)
    mask, mask_type = _unused_port(), "none"
    if len(inputs) > 3 and shape_of(inputs[3]) and not causal:  # a scalar stands for no mask
        mask_type = "bool" if inputs[3].get_element_type() == ov.Type.boolean else precision.ports
        mask = _four_axes(convert(inputs[3], ov.Type.u8 if mask_type == "bool" else precision.port_type))
    sinks = _sinks(inputs[5], geometry.heads) if len(inputs) > 5 else None

    kernels = LayerKernels(target, geometry, Scoring(None, geometry, causal, scale), mask_type, sinks=sinks)
    tensors, queries = [query, key, value, mask, kernels.per_head], shape_of(query)[2]
    parts, halves = _unused_port(), _unused_port()
    if queries == DYNAMIC or queries <= SHORT_TOKENS:
        parts = kernels.add_decode(layers, PagedclSdpaDecode, tensors, {}, workers=kernels.decode.workers)
    if packs_halves(geometry) and (queries == DYNAMIC or queries > SHORT_TOKENS):
        halves = layers.add(
            PagedclPackHalves, tensors[:3], Program({**geometry.defines(), **kernels.task_defines}),
            width=(round_up(geometry.k_size, 8) + round_up(geometry.v_size, 8)) // 2,
            port_bytes=kernels.port_bytes, kv_heads=geometry.kv_heads,
        )  # fmt: skip
    rows = kernels.prefill.tiling.rows
    tiles = f"B*((Y*{geometry.group}+{rows - 1})/{rows})"
    tensors += [parts, halves]
    out = kernels.add_prefill(layers, PagedclSdpaPrefill, tensors, {}, tiles, kv_heads=geometry.kv_heads)
    added = list(range(4 - len(shape_of(node.output(0)))))
    return ops.squeeze(out, constant(added)).output(0) if added else out


def _unused_port() -> ov.Output:
    return constant([[[[0]]]], np.int32)


def _four_axes(tensor: ov.Output) -> ov.Output:
    rank = tensor.get_partial_shape().rank
    if rank.is_dynamic or rank.get_length() > 4:
        raise ModelError(f"its tensors must have at most four axes, and one is {tensor.get_partial_shape()}")
    missing = list(range(4 - rank.get_length()))
    return ops.unsqueeze(tensor, constant(missing)).output(0) if missing else tensor


def _measure(precision: Precision, *query_key_value: ov.Output) -> Geometry:
    query, key, value = map(shape_of, query_key_value)
    if DYNAMIC in (query[1], query[3], key[3], value[3]):
        shapes = ", ".join(str(tensor.get_partial_shape()) for tensor in query_key_value)
        raise ModelError(f"its heads must have a static number and sizes, and its inputs are {shapes}")
    kv_heads = 1 if key[1] == value[1] == 1 else max(query[1], key[1], value[1])
    return Geometry(query[1], kv_heads, key[3], value[3], precision.ports, precision.dense_format)


def _sinks(tensor: ov.Output, heads: int) -> np.ndarray:
    values = constant_value(tensor)
    if values is None or values.size not in (1, heads) or values.size not in (1, *values.shape[-3:-2]):
        raise ModelError("its sinks must be a constant with one value a head")
    return np.broadcast_to(values.astype(np.float32).ravel(), heads)
