"""PagedAttention as three custom ops: the cache update, the decode op and the prefill op.

A fourth checks the block table and divides the work, once for all layers of a kind. Inputs get fixed
capacities, so that lengths are only data.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import openvino as ov

from pagedcl.cl_kernels.arrays import whole_number
from pagedcl.cl_kernels.attention.digits import KeyDigits
from pagedcl.cl_kernels.attention.geometry import MAX_BLOCK_SIZE, MAX_POSITION, Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.custom_ops.kernels import LayerKernels
from pagedcl.custom_ops.layers import WRITTEN_TOGETHER, Layers, Program
from pagedcl.custom_ops.target import Precision
from pagedcl.errors import CapacityError, InputError, ModelError
from pagedcl.transformations import PagedAttention, gpu_ops
from pagedcl.transformations.graph import Shape, convert, kind_of, reshape
from pagedcl.transformations.key_magnitudes import key_magnitudes

MAX_SEQUENCES = 1024  # one work-item lists them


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

    @property
    def slots(self) -> int:
        return self.num_blocks * self.block_size


class PagedConverter:
    def __init__(
        self,
        layers: Layers,
        target: Target,
        precision: Precision,
        capacities: Capacities,
        context_limit: int | None,
    ) -> None:
        self.layers, self.target, self.precision, self.capacities = layers, target, precision, capacities
        self.max_keys = min(capacities.max_blocks * capacities.block_size, context_limit or MAX_POSITION)
        self.unquantised = 0  # layers whose cache is f16 although codes were asked for
        self._tables: dict[Hashable, ov.Output] = {}

    def convert(self, node: PagedAttention) -> ov.Output:
        layers, room, values = self.layers, self.capacities, node.attributes
        if not values["write_kv_cache"]:
            raise ModelError("it reads another layer's cache (write_kv_cache=false), as only OCL can")
        query, key, value, keys, cached_values, *block_table = node.input_values()[:9]
        heads, kv_heads = values["num_heads"], values["num_kv_heads"]
        k_size, v_size = values["k_head_size"], values["v_head_size"]
        geometry = self._geometry(node)
        slopes = node.alibi_slopes
        scoring = Scoring(
            None, geometry, True, values["scale"], values["sliding_window"], slopes, values["softcap"]
        )
        kernels = LayerKernels(self.target, geometry, scoring, slopes=slopes, sinks=node.sinks)
        teams = max(1, kernels.decode.workers // kv_heads)
        defines = self._table_defines(kernels, teams)
        caches = [self._cache(keys, geometry, k_size), self._cache(cached_values, geometry, v_size)]
        shared = [*caches, self._table(block_table, defines), block_table[2]]

        new = [
            self._port(key, (-1, 1, 1, kv_heads * k_size)),
            self._port(value, (-1, 1, 1, kv_heads * v_size)),
        ]
        pieces = round_up(kv_heads * sum(map(geometry.format.width, (k_size, v_size))), WRITTEN_TOGETHER)
        kept = layers.add(gpu_ops.PagedclWriteCache, [*new, *shared], _writer(kernels, defines), width=pieces)

        inputs = [self._port(query, (-1, heads, 1, k_size)), *shared, kept, kernels.per_head]
        parts = kernels.add_decode(
            layers, gpu_ops.PagedclPagedDecode, inputs, defines, teams=teams, max_sequences=room.max_sequences
        )
        # Each sequence may add a tile. Formulas have no min(a, b), but 2ab / (a + b) is near and no less.
        most = max(room.max_sequences, 2)  # while B is dynamic, the plugin may divide with -1 for it
        sequences = f"B*{2 * most}/(B+{most})"
        tiles = f"B*{geometry.group}/{kernels.prefill.tiling.rows}+{sequences}"
        out = kernels.add_prefill(layers, gpu_ops.PagedclPagedPrefill, [*inputs, parts], defines, tiles)
        return reshape(out, (-1, heads * v_size))

    def _geometry(self, node: PagedAttention) -> Geometry:
        """One scale for a key would lose the other channels beside an outlying one, such as a bias makes."""
        names = "num_heads", "num_kv_heads", "k_head_size", "v_head_size"
        heads, kv_heads, k_size, v_size = (node.attributes[name] for name in names)
        types = self.precision.ports, self.precision.cache_format
        geometry = Geometry(heads, kv_heads, k_size, v_size, *types, self.capacities.block_size)
        if geometry.format.quantised and KeyDigits.choose(geometry, key_magnitudes(node)):
            self.unquantised += 1
            return replace(geometry, format=replace(geometry.format, name="f16"))
        return geometry

    def _port(self, tensor: ov.Output, shape: Shape) -> ov.Output:
        return reshape(convert(tensor, self.precision.port_type), shape)

    def _cache(self, cache: ov.Output, geometry: Geometry, size: int) -> ov.Output:
        """Whatever it holds, it has the ports' type: the plugin would convert another, into a copy."""
        blocks = self.capacities.num_blocks + 1  # the last holds write_cache.cl's stamp
        rows, port_type = (blocks, geometry.kv_heads, self.capacities.block_size), self.precision.port_type
        row_bytes, caps = geometry.format.row_bytes(size), self.target.caps
        if (needed := math.prod(rows) * row_bytes) > caps.max_buffer:
            raise CapacityError(
                f"a cache of {blocks - 1:,} blocks needs {needed:,} bytes; "
                f"{caps.name} allows {caps.max_buffer:,} in one buffer"
            )
        return _fix_input(cache, port_type, (*rows, row_bytes // port_type.size))

    def _table_defines(self, kernels: LayerKernels, teams: int) -> Defines:
        """Those of table.cl."""
        sequences, slots, group = self.capacities.max_sequences, self.capacities.slots, kernels.geometry.group
        # The decode op's launch counts rows of padding too, and may have more of those than there are slots.
        decode_tiles = gpu_ops.decode_tiles(MAX_POSITION, sequences, group, kernels.decode.tiling.rows)
        prefill_tiles = gpu_ops.most_tiles(slots, sequences, group, kernels.prefill.tiling.rows)
        tasks = 2 * decode_tiles + teams + prefill_tiles
        return {
            **kernels.task_defines,
            "MAX_SEQUENCES": sequences,
            "SLOTS": slots,
            "MAX_DECODE_TILES": decode_tiles,
            "MAX_PREFILL_TILES": prefill_tiles,
            "TEAMS": teams,
            "TABLE_INTS": 8 + 12 * tasks + 8 * sequences + 2 * slots,
        }

    def _table(self, inputs: Sequence[ov.Output], defines: Defines) -> ov.Output:
        kind = (*inputs, *defines.values())
        if kind not in self._tables:
            room, sequences = self.capacities, self.capacities.max_sequences
            for tensor, length in zip(
                inputs, (sequences, sequences + 1, room.max_blocks, sequences + 1), strict=True
            ):
                _fix_input(tensor, ov.Type.i32, (length,))
            own = {
                "BLOCK_SIZE": room.block_size,
                "MAX_BLOCKS": room.max_blocks,
                "CONTEXT_LIMIT": self.max_keys,
                "KEYS_WORTH_A_PART": gpu_ops.KEYS_WORTH_A_PART,
            }
            self._tables[kind] = self.layers.add(
                gpu_ops.PagedclCheckTable,
                inputs,
                Program({**defines, **own}),
                width=int(defines["TABLE_INTS"]),
            )
        return self._tables[kind]


def _writer(kernels: LayerKernels, table_defines: Defines) -> Program:
    """Attention by squares has a cache layout of its own."""
    defines = {**kernels.geometry.defines(), **table_defines}
    if not kernels.decode.products:
        return Program(defines)
    on_xmx = kernels.decode.target.backend.family == "xmx"
    return Program(defines | {"ON_XMX": on_xmx}, ("attention/intel/cache_layout.cl",))


def _fix_input(tensor: ov.Output, element_type: ov.Type, shape: Shape) -> ov.Output:
    if kind_of(tensor) != "Parameter":
        raise ModelError("its caches and its block table must be inputs of the model")
    parameter = tensor.get_node()
    parameter.set_element_type(element_type)
    parameter.set_partial_shape(ov.PartialShape(list(shape)))
    parameter.validate_and_infer_types()
    return tensor
