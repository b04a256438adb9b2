"""The layers that are counted, of Llama-3-8B's shape. Each is bound as a model binds it, in a dry run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.intel.counts import Turn
from pagedcl.cl_kernels.attention import PagedAttention
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cli.typical_model import GROUP_SIZE, HEAD_SIZE, HEADS, HIDDEN, KV_HEADS, MLP
from pagedcl.weight import Weight

TOKENS = 1024  # of a prompt, and in the cache
BITS = {"int4": 4, "int8": 8, "f16": 16, "nf4": 4, "mxfp4": 4, "fp8": 8}
# The type of the codes, and the size of a group.
CODES = {
    "int4": ("u4", GROUP_SIZE),
    "int8": ("u8", HIDDEN),
    "nf4": ("nf4", GROUP_SIZE),
    "mxfp4": ("f4e2m1", 32),
    "fp8": ("f8e4m3", HIDDEN),
}


class Case(NamedTuple):
    bind: Callable[[Device], list[Launch]]
    bits: int  # of a weight, or of a value in the cache
    streams_for: int = 0  # where memory should set the pace: the rows that each weight or key meets
    masks: bool = False

    def cycles_a_byte(self, turn: Turn) -> float:
        return turn.other_cycles / turn.streamed_bytes(self.streams_for, self.bits)


def linear(format: str, rows: int, device: Device) -> list[Launch]:
    """The MLP's first product, which has half of a layer's weights: a norm, then two matrices and a gate."""
    if format == "f16":
        weight = Weight(np.broadcast_to(np.float16(1), (MLP, HIDDEN)))
    else:
        codes = np.broadcast_to(np.uint8(1), (MLP, HIDDEN * BITS[format] // 8))
        code_type, group_size = CODES[format]
        weight = Weight(codes, code_type, np.ones((1, HIDDEN // group_size), np.float16))
    layer = Linear(device, [weight, weight], "f16", norm=(np.ones(HIDDEN, np.float32), 1e-5), gate="silu")
    buffer = device.allocate(16)
    return layer.bind(rows, Rows(buffer, "f32", HIDDEN), Rows(buffer, "f16", MLP), buffer)


def attention(cache: str | None, tokens: int, device: Device) -> list[Launch]:
    layer = PagedAttention(HEADS, KV_HEADS, HEAD_SIZE, HEAD_SIZE, kv_dtype=cache, device=device)
    blocks = np.arange((TOKENS + tokens) // 16 + 1)
    plan = layer.plan([TOKENS], [0, tokens], blocks, [0, len(blocks)])
    rows = Rows(device.allocate(16), "f16", HEADS * HEAD_SIZE)
    return layer.bind(plan, rows, None, None, layer.new_cache(len(blocks)), rows)


CASES = {
    **{
        f"{format} {'gemv' if rows <= 4 else 'gemm'} {rows}": Case(
            partial(linear, format, rows), bits, rows * (rows <= 16)
        )
        for format, bits in BITS.items()
        for rows in ((1, 2, 4, 16, TOKENS) if format == "int4" else (1, 4, 16, TOKENS))
    },
    "f16 attention decode": Case(partial(attention, None, 1), 16, HEADS // KV_HEADS, masks=True),
    "f16 attention prefill": Case(partial(attention, None, TOKENS), 16, masks=True),
    "int8 attention decode": Case(partial(attention, "i8", 1), 8, HEADS // KV_HEADS, masks=True),
    "int8 attention prefill": Case(partial(attention, "i8", TOKENS), 8, masks=True),
}
