"""Queries, keys and values as their projections left them. heads.cl norms, rotates and stores them."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import Strided
from pagedcl.cl_kernels.attention.cache import KVCache
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.layout import Layout
from pagedcl.cl_kernels.device import Device, Target
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.launch import Argument, Launch, Rows
from pagedcl.cl_kernels.pieces import round_up

_PLACES = struct.Struct("3qfi" * 3 + "4q")  # heads.cl's HeadPlaces
_WORK_GROUP = 128
_MOST_SHARERS = 16
NO_HEADS: tuple[Argument, ...] = (None,) * 11 + (bytes(_PLACES.size),)


class Projection(NamedTuple):
    """[tokens, heads, size], in whole pieces of eight."""

    heads: Strided
    norm: tuple[cl.Buffer, float] | None = None  # RMSNorm's weights for one head in f32, and its epsilon
    is_rotated: bool = False


_ABSENT = Projection(Strided(None, "f32", (0, 0, 0), (0, 0, 1)))


class Rotation(NamedTuple):
    """RoPE of the first `columns` of a head. The tables are f32 [tokens, columns], in whole pieces."""

    cos: Rows
    sin: Rows
    columns: int
    interleaved: bool = False

    @staticmethod
    def can_turn(columns: int, interleaved: bool) -> bool:
        """Whether the partners of a piece's columns are a piece too."""
        return columns % (8 if interleaved else 16) == 0


class HeadsVariant(NamedTuple):
    """What heads.cl is compiled for."""

    source: str
    normed: bool
    rotary: int
    interleaved: bool

    def defines(self, target: Target, geometry: Geometry) -> Defines:
        fields = {name.upper(): value for name, value in self._asdict().items()}
        return {**fields, "GROUP": geometry.group, "HEAD_SHARERS": _sharers(target, geometry)}


class NewHeads(NamedTuple):
    projections: Sequence[Projection]  # of one type: the query, then any key and value to store
    rotation: Rotation | None = None

    @property
    def variant(self) -> HeadsVariant:
        normed = any(each.norm for each in self.projections)
        columns, interleaved = self.rotation[2:] if self.rotation else (0, False)
        return HeadsVariant(self.projections[0].heads.dtype, normed, columns, interleaved)

    def arguments(self, queries: cl.Buffer, cache: KVCache) -> tuple[Argument, ...]:
        """heads.cl's HEAD_PARAMETERS."""
        sources, norms, places = [], [], []
        for heads, norm, is_rotated in [*self.projections, _ABSENT, _ABSENT][:3]:
            weights, epsilon = norm or (None, 0)
            sources.append(heads.buffer)
            norms.append(weights)
            places += [heads.offset, *heads.strides[:2], epsilon, is_rotated]
        cos, sin = self.rotation[:2] if self.rotation else [Rows(None, "f32", 0)] * 2
        packed = _PLACES.pack(*places, cos.offset, cos.stride, sin.offset, sin.stride)
        return *sources, *norms, cos.buffer, sin.buffer, queries, cache.keys, cache.values, packed

    def bind(self, queries: cl.Buffer, cache: KVCache, slots: cl.Buffer, tokens: int) -> Launch:
        """The launch that stores the keys and values, and leaves [tokens, heads, size] in `queries`."""
        device, geometry = cache.device, cache.geometry
        work_items = math.prod((tokens, geometry.kv_heads, geometry.group + 2, _sharers(device, geometry)))
        arguments = (*self.arguments(queries, cache), slots, np.int32(tokens))
        work_group = min(_WORK_GROUP, device.caps.max_work_group)
        program = _program(device, cache.layout, self.variant)
        return Launch(program, "prepare_heads", arguments, (round_up(work_items, work_group),), (work_group,))


def _sharers(target: Target, geometry: Geometry) -> int:
    """A processor's work-items run one after another, and would only repeat each other's sums."""
    return 1 if target.caps.is_cpu else min(geometry.k_size // 8, _MOST_SHARERS)


@lru_cache(maxsize=256)
def _program(device: Device, layout: Layout, variant: HeadsVariant) -> cl.Program:
    return layout.build(device, "attention/prepare_heads.cl", variant.defines(device, layout.geometry))
