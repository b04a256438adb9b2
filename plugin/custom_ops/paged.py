"""PagedAttention as three custom ops: the cache update, paged_attention, and its reduction.

A fourth checks the block table for all layers. Inputs get fixed capacities, so that lengths are only data.
"""

import math
from dataclasses import dataclass

import openvino as ov

from pagedcl.cl_kernels.arrays import whole_number
from pagedcl.cl_kernels.attention.geometry import MAX_BLOCK_SIZE, MAX_POSITION, Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.custom_ops.dense import F32, per_head_constant
from pagedcl.custom_ops.layers import SMALL_GROUP, Layers
from pagedcl.custom_ops.target import attention_op
from pagedcl.errors import CapacityError, InputError, ModelError
from pagedcl.transformations import PagedAttention, gpu_ops
from pagedcl.transformations.graph import Shape, convert, kind_of, reshape, shape_of

MAX_SEQUENCES = 1024  # the kernels search them one by one


@dataclass(frozen=True)
class Capacities:
    num_blocks: int
    block_size: int
    max_sequences: int
    max_blocks: int  # in block_indices

    def __post_init__(self) -> None:
        size = whole_number(self.block_size, "block_size", 16, MAX_BLOCK_SIZE)  # whole cache tiles
        if size & (size - 1):
            raise InputError(f"block_size must be a power of two, not {size}")
        whole_number(self.num_blocks, "num_blocks", 1, MAX_POSITION // size)
        whole_number(self.max_blocks, "max_blocks", 1, MAX_POSITION // size)
        whole_number(self.max_sequences, "max_sequences", 1, MAX_SEQUENCES)


class PagedConverter:
    def __init__(self, layers: Layers, capacities: Capacities, context_limit: int | None) -> None:
        self.layers, self.capacities = layers, capacities
        self.max_keys = min(capacities.max_blocks * capacities.block_size, context_limit or MAX_POSITION)
        self._tables: dict[tuple[ov.Output, ...], ov.Output] = {}

    def convert(self, node: PagedAttention) -> ov.Output:
        layers, room, values = self.layers, self.capacities, node.attributes
        if not values["write_kv_cache"]:
            raise ModelError("it reads another layer's cache (write_kv_cache=false), as only OCL can")
        query, key, value, keys, cached_values, *block_table = node.input_values()[:9]
        heads, kv_heads = values["num_heads"], values["num_kv_heads"]
        k_size, v_size = values["k_head_size"], values["v_head_size"]
        geometry = Geometry(heads, kv_heads, k_size, v_size, "f32", F32, room.block_size)
        caches = [self._cache(keys, kv_heads, k_size), self._cache(cached_values, kv_heads, v_size)]
        table, blocks = self._table(tuple(block_table)), block_table[2]

        new = [_as_f32(key, (-1, 1, 1, kv_heads * k_size)), _as_f32(value, (-1, 1, 1, kv_heads * v_size))]
        shared = {**geometry.defines(), "MAX_SEQUENCES": room.max_sequences}
        pieces = round_up(kv_heads * (F32.width(k_size) + F32.width(v_size)), SMALL_GROUP)
        inputs = [*new, *caches, table, blocks]
        kept = layers.add(gpu_ops.PagedclWriteCache, inputs, shared, width=pieces)

        query = _as_f32(query, (-1, heads, 1, k_size))
        slopes, sinks = node.alibi_slopes, node.sinks
        scoring = Scoring(
            None, geometry, True, values["scale"], values["sliding_window"], slopes, values["softcap"]
        )
        wide = shape_of(query)[0] > room.max_sequences  # a dynamic model is tiled for decode
        defines, attributes = attention_op(layers.target, geometry, scoring, wide, "none", sinks is not None)
        defines = {**defines, **shared}
        attributes |= {"max_sequences": room.max_sequences, "max_keys": self.max_keys}
        per_head = per_head_constant(heads, slopes, sinks)
        inputs = [query, *caches, table, blocks, kept, per_head]
        parts = layers.add(gpu_ops.PagedclPagedAttention, inputs, defines, **attributes)
        inputs = [query, parts, per_head, table, kept]
        out = layers.add(gpu_ops.PagedclPagedReduce, inputs, defines, width=v_size)
        return reshape(out, (-1, heads * v_size))

    def _cache(self, cache: ov.Output, kv_heads: int, size: int) -> ov.Output:
        blocks = self.capacities.num_blocks + 1  # the last holds write_cache.cl's stamp
        shape = (blocks, kv_heads, self.capacities.block_size, round_up(size, 16))
        needed, caps = 4 * math.prod(shape), self.layers.target.caps
        if needed > caps.max_buffer:
            raise CapacityError(
                f"a cache of {blocks - 1:,} blocks needs {needed:,} bytes; "
                f"{caps.name} allows {caps.max_buffer:,} in one buffer"
            )
        return _fix_input(cache, ov.Type.f32, shape)

    def _table(self, inputs: tuple[ov.Output, ...]) -> ov.Output:
        if inputs not in self._tables:
            room, sequences = self.capacities, self.capacities.max_sequences
            for tensor, length in zip(
                inputs, (sequences, sequences + 1, room.max_blocks, sequences + 1), strict=True
            ):
                _fix_input(tensor, ov.Type.i32, (length,))
            defines = {name.upper(): size for name, size in vars(room).items()} | {
                "CONTEXT_LIMIT": self.max_keys
            }
            ints = 3 + 4 * sequences  # of table.cl's Table
            self._tables[inputs] = self.layers.add(gpu_ops.PagedclCheckTable, inputs, defines, width=ints)
        return self._tables[inputs]


def _as_f32(tensor: ov.Output, shape: Shape) -> ov.Output:
    return reshape(convert(tensor, ov.Type.f32), shape)


def _fix_input(tensor: ov.Output, element_type: ov.Type, shape: Shape) -> ov.Output:
    if kind_of(tensor) != "Parameter":
        raise ModelError("its caches and its block table must be inputs of the model")
    parameter = tensor.get_node()
    parameter.set_element_type(element_type)
    parameter.set_partial_shape(ov.PartialShape(list(shape)))
    parameter.validate_and_infer_types()
    return tensor
