"""A random step of paged attention whose new heads still need their norms and RoPE."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pagedcl.cl_kernels.arrays import Strided
from pagedcl.cl_kernels.attention.heads import NewHeads, Projection, Rotation
from pagedcl.cl_kernels.checks.paged_step import PagedStep
from pagedcl.cl_kernels.checks.reference import random_tensor
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.launch import Launch, Rows, replay

_EPSILON = 0.01
_GAP = 8  # unused columns before each head


class RawStep(PagedStep):
    """Of query, key and value, the first `normed` have a norm, and the first two `rotary` columns of RoPE."""

    def __init__(
        self,
        device: Device,
        lengths: Sequence[tuple[int, int]],
        *sizes: Any,
        normed: int = 0,
        rotary: int = 0,
        interleaved: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(device, lengths, *sizes, **options)
        rng, tokens, source = np.random.default_rng(1), len(self.new), "f32" if normed else self.dtype
        cos, sin = rng.uniform(-1, 1, (2, tokens, rotary)).astype(np.float32)
        projections, prepared = [], []
        shapes = [(self.heads, self.k_size), (self.kv_heads, self.k_size), (self.kv_heads, self.v_size)]
        for number, (heads, size) in enumerate(shapes):
            raw = random_tensor(rng, (tokens, heads, _GAP + size), source)
            strides = heads * (_GAP + size), _GAP + size, 1
            place = Strided(device.upload(raw), source, (tokens, heads, size), strides, _GAP)
            x, norm, is_rotated = raw[..., _GAP:].astype(np.float64), None, bool(rotary) and number < 2
            if number < normed:
                weights = rng.uniform(0.5, 1.5, size).astype(np.float32)
                x *= weights / np.sqrt(np.square(x).mean(-1, keepdims=True) + _EPSILON)
                norm = device.upload(weights), _EPSILON
            if is_rotated:
                turned = x[..., :rotary]
                turned[:] = turned * cos[:, None] + _partners(turned, interleaved) * sin[:, None]
            projections.append(Projection(place, norm, is_rotated))
            prepared.append(x.reshape(tokens, -1))
        self.query[:], self.keys[self.new], self.values[self.new] = prepared
        tables = (Rows(device.upload(table), "f32", rotary) for table in (cos, sin))
        rotation = Rotation(next(tables), next(tables), rotary, interleaved) if rotary else None
        self.new_heads = NewHeads(projections, rotation)

    def run_raw(self) -> tuple[np.ndarray, list[Launch]]:
        """The result as [tokens, heads, size], and what made it. The plan has room to spare, as a model's."""
        attention, device, tokens = self.attention, self.attention.device, len(self.new)
        room = tokens + 2
        plan = attention.reserve_plan(room, len(self.lengths) + 2, self.cache.num_blocks)
        out = Rows(device.allocate(4 * room * self.heads * self.v_size), self.dtype, self.heads * self.v_size)
        queries = device.allocate(4 * room * self.heads * self.k_size)
        launches = attention.bind_heads(self.plan(into=plan), self.new_heads, self.cache, out, queries)
        replay(device.queue, launches)
        return device.download(
            out.buffer, (tokens, self.heads, self.v_size), FLOAT_TYPES[self.dtype]
        ), launches


def _partners(x: np.ndarray, interleaved: bool) -> np.ndarray:
    if interleaved:
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)
