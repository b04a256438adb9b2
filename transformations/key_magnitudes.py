"""How large each channel of a layer's keys will be, as far as biases and the weights of norms tell.

A quantised cache gives the outliers more codes. This only guides its precision, so it proves nothing.
"""

import math

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.graph import DYNAMIC, RESHAPES, integers, kind_of, part_of_axis, shape_of
from pagedcl.transformations.ops import Linear, PagedAttention, RMSNorm, RoPE

_SAME_ELEMENTS = ("Convert", "Negative", *RESHAPES)
_DEEPEST = 16  # nodes from the projection to attention


def key_magnitudes(node: PagedAttention) -> np.ndarray:
    """For [KV heads * K size]."""
    channels = node.attributes["num_kv_heads"] * node.attributes["k_head_size"]
    return np.resize(np.nan_to_num(_magnitudes(node.input_value(1), _DEEPEST)), channels)


def _magnitudes(value: ov.Output, depth: int) -> np.ndarray:
    """In the value's shape for one token. A product of weights counts as 1, as does anything unknown."""
    shape = tuple(1 if size == DYNAMIC else size for size in shape_of(value))
    if (constant := constant_value(value)) is not None:
        return np.abs(constant.astype(np.float32))
    try:
        found = _through(value, depth - 1) if depth else None
    except ValueError:  # shapes that are known too little to fit together
        found = None
    if found is None or found.size != math.prod(shape):
        return np.ones(shape, np.float32)
    return found.reshape(shape)


def _through(value: ov.Output, depth: int) -> np.ndarray | None:
    node, kind = value.get_node(), kind_of(value)

    def source(index: int = 0) -> np.ndarray:
        return _magnitudes(node.input_value(index), depth)

    if isinstance(node, Linear):
        return None if node.bias is None else 1 + np.abs(node.bias)
    if isinstance(node, RoPE):
        return _rotated(source(), node)
    if kind in _SAME_ELEMENTS:
        return source()
    if kind == "Transpose" and (order := integers(node.input_value(1))):
        return source().transpose(order)
    if kind == "Concat":
        parts, axis = [source(index) for index in range(node.get_input_size())], node.get_attributes()["axis"]
        return np.concatenate(parts, axis)
    if kind in ("Add", "Subtract"):
        return np.maximum(source(0), source(1))
    if kind == "Multiply":
        return source(0) * source(1)
    if isinstance(node, RMSNorm):
        return np.ones_like(source(0)) * source(1)
    for axis in (-1, -2):
        if len(shape_of(value)) >= -axis and (part := part_of_axis(value, axis)):
            return source().swapaxes(axis, -1)[..., part].swapaxes(axis, -1)
    return None


def _rotated(magnitudes: np.ndarray, rope: RoPE) -> np.ndarray:
    """Each channel of a pair gets the larger of the two."""
    heads = magnitudes.reshape(-1, rope.attributes["head_size"]).copy()
    rotary = shape_of(rope.input_value(1))[-1]
    channels = np.arange(rotary)
    partners = channels ^ 1 if rope.attributes["interleaved"] else (channels + rotary // 2) % rotary
    heads[:, channels] = np.maximum(heads[:, channels], heads[:, partners])
    return heads
