"""Attention on dense tensors, as OpenVINO's ScaledDotProductAttention-13 defines it."""

from functools import lru_cache
from typing import Any

import numpy as np

from pagedcl.cl_kernels.arrays import (
    Array,
    Strided,
    as_array,
    check_context,
    checked_array,
    is_on_device,
    on_host,
    prepare_result,
    to_device,
    whole_number,
)
from pagedcl.cl_kernels.attention.geometry import MAX_POSITION, Geometry
from pagedcl.cl_kernels.attention.kernel import AttentionKernel, Operand, Operands, attention_kernels
from pagedcl.cl_kernels.attention.planner import Sequences
from pagedcl.cl_kernels.attention.schedules import Pass, Room, Schedules, schedule_passes
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES, float_type_name
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.errors import CapacityError, InputError


def sdpa(
    query: Array,
    key: Array,
    value: Array,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    out: Array = None,
    *,
    sliding_window: int = 0,
    alibi_slopes: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    device: Device,
    workers: int | None = None,
) -> Any:
    """softmax(scale * query . key + mask) . value, on [batch, heads, length, size]. See docs/attention.md.

    Keys and values may have fewer heads. A boolean mask is true where a key is seen. `causal` is aligned
    top left and, as in the operator, replaces the mask.
    """
    like = query
    query, key, value = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in tensors.items():
        if tensor.ndim != 4:
            raise InputError(f"{name} must be [batch, heads, length, size], not of shape {tensor.shape}")
    dtype = float_type_name(query.dtype, "the type of query")
    for name, tensor in tensors.items():
        checked_array(device, tensor, name, dtype, tensor.shape)
    batch, geometry = _measure(query.shape, key.shape, value.shape, dtype)
    rows = (batch, geometry.heads, query.shape[2])
    mask = _checked_mask(device, mask, (*rows, key.shape[2]))

    result, collect = prepare_result(device, out, dtype, (*rows, geometry.v_size), like)
    lse = None
    if return_lse:
        lse, collect_lse = prepare_result(device, None, "f32", rows, like)
    launches = bind_sdpa(
        device, to_device(device, query), to_device(device, key), to_device(device, value), result,
        mask=None if mask is None else to_device(device, mask), causal=causal, scale=scale, lse=lse,
        sliding_window=sliding_window, alibi_slopes=alibi_slopes, softcap=softcap, sinks=sinks,
        workers=workers,
    )  # fmt: skip
    replay(device.queue, launches)
    return (collect(), collect_lse()) if return_lse else collect()


def bind_sdpa(
    device: Device,
    query: Strided,
    key: Strided,
    value: Strided,
    out: Strided,
    *,
    mask: Strided | None = None,
    causal: bool = False,
    lse: Strided | None = None,
    workers: int | None = None,
    **scoring_options: Any,
) -> list[Launch]:
    """What `sdpa` enqueues, for replaying. The other options are its own: scale, sinks and so on."""
    batch, geometry = _measure(tuple(query.shape), tuple(key.shape), tuple(value.shape), query.dtype)
    scoring = Scoring(device, geometry, causal, **scoring_options)
    queries, keys = query.shape[2], key.shape[2]
    workers = None if workers is None else whole_number(workers, "workers", 1, 2**16)
    if not batch * queries:
        return []
    if causal:
        keys = min(keys, queries)
    if max(abs(key.strides[2]), abs(value.strides[2])) >= 2**31:
        raise CapacityError("one key or value cannot lie 2^31 elements after the last")
    operands = Operands(_operand(query), _operand(out), _operand(lse), _operand(key), _operand(value))
    if mask is not None and not causal:
        *strides, key_stride = _broadcast_strides(mask, 4)
        layout = Operand(mask.buffer, (mask.offset, *strides))
        operands = operands._replace(mask=layout, mask_type=mask.dtype, mask_key_stride=key_stride)
    kernels = attention_kernels(device, geometry)
    plan = _plan(kernels, scoring.causal, scoring.window, workers, batch, queries, keys)
    return plan.launches(scoring, operands)


@lru_cache(maxsize=4)  # a model's layers come one after another with the same lengths
def _plan(
    kernels: tuple[AttentionKernel, ...],
    causal: bool,
    window: int,
    workers: int | None,
    batch: int,
    queries: int,
    keys: int,
) -> Schedules:
    passes = [Pass(kernel, kernel.planner(causal, window, workers)) for kernel in kernels]
    index, ones = np.arange(batch), np.ones(batch, np.int64)
    schedules = schedule_passes(
        passes, Sequences(index, index, 0 * ones, 0 * ones, queries * ones, keys * ones)
    )
    plan = Schedules(kernels[0].device, passes, list(map(Room.of, schedules)))
    plan.fill(schedules)
    return plan


@lru_cache(maxsize=64)
def _measure(
    query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...], dtype: str
) -> tuple[int, Geometry]:
    shapes = f"query is {tuple(query)}, key {tuple(key)} and value {tuple(value)}"
    if query[3] != key[3]:
        raise InputError(f"query and key must have one head size: {shapes}")
    if key[2] != value[2]:
        raise InputError(f"key and value must have one length: {shapes}")
    try:
        (batch,) = np.broadcast_shapes(query[:1], key[:1], value[:1])
        (kv_heads,) = np.broadcast_shapes(key[1:2], value[1:2])
    except ValueError as error:
        raise InputError(f"the batch or head counts do not broadcast: {shapes}") from error
    heads = kv_heads if query[1] == 1 else query[1]
    geometry = Geometry(heads, kv_heads, key[3], value[3], dtype, PieceFormat(dtype, dtype))
    if max(query[2] * geometry.group, key[2]) > MAX_POSITION:
        raise CapacityError(f"the sequences are too long: {shapes}")
    return batch, geometry


def _checked_mask(device: Device, mask: Any, scores: tuple[int, ...]) -> Any:
    if mask is None:
        return None
    if is_on_device(mask):
        check_context(device, mask, "mask")
    else:
        mask = on_host(mask, "mask")
        if mask.dtype == np.float64:
            largest = np.finfo(np.float32).max
            mask = np.where(np.isinf(mask), mask, mask.clip(-largest, largest)).astype(np.float32)
    if mask.dtype != np.bool_ and mask.dtype not in FLOAT_TYPES.values():
        raise InputError(f"mask must be boolean or floating-point, not {mask.dtype}")
    trailing = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > 4 or any(extent not in (1, wanted) for extent, wanted in trailing):
        raise InputError(f"a mask of shape {mask.shape} does not broadcast to the scores' {scores}")
    return mask


def _operand(tensor: Strided | None) -> Operand:
    if tensor is None:
        return Operand()
    return Operand(tensor.buffer, (tensor.offset, *_broadcast_strides(tensor, len(tensor.shape))[:3]))


def _broadcast_strides(tensor: Strided, rank: int) -> list[int]:
    strides = [
        0 if extent == 1 else stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    return [0] * (rank - len(strides)) + strides
