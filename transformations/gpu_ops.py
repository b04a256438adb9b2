"""The ops that OpenVINO's GPU plugin binds to our kernels. extension/gpu_ops.cpp has their twins.

Each op is one launch, whose work sizes the plugin takes from the shape of its output. Shape inference runs
again for each new shape. Every tensor but the block table has four axes. cl_kernels/custom_ops/tasks.cl says
how a decode op and a prefill op divide a layer's attention.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import openvino as ov

from pagedcl.errors import ModelError
from pagedcl.transformations.graph import DYNAMIC, Shape, shape_of
from pagedcl.transformations.ops import VersionedOp, extension_of
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS

SHORT_TOKENS = 16  # a sequence with more new tokens than this is the prefill op's
MAX_PARTS = 32
KEYS_WORTH_A_PART = 256


class GpuOp(VersionedOp):
    """`variant` selects the kernel's defines in its `.cl` file. `width` is the last axis of the output.

    An op that has `port_bytes` takes floats of that size. Its output is i32, unless that is attention's.
    """

    DEFAULTS: ClassVar[dict[str, Any]] = {"format_version": 0, "variant": 0, "width": 0}

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        """The output's first three axes."""
        raise NotImplementedError

    def output_type(self) -> ov.Type:
        return ov.Type.i32

    def port_bytes(self) -> int | None:
        return self.attributes.get("port_bytes")

    def validate_and_infer_types(self) -> None:
        self.check_format()
        name = type(self).__name__
        if min(self.attributes.values()) < 1:
            raise ModelError(f"{name}'s attributes must be positive, not {self.attributes}")
        if (size := self.port_bytes()) not in (None, self.get_input_element_type(0).size):
            hint = "f16" if size == 2 else "f32"
            raise ModelError(f"{name} has {hint} ports: compile with INFERENCE_PRECISION_HINT {hint}")
        leading = self.leading_axes([shape_of(value) for value in self.input_values()])
        self.set_output_type(0, self.output_type(), ov.PartialShape([*leading, self.attributes["width"]]))


def _with(*attributes: str) -> dict[str, Any]:
    return GpuOp.DEFAULTS | dict.fromkeys(attributes, 0)


_DIVIDING = ("kv_heads", "tile_rows", "work_group", "workers")


class PagedclCheckTable(GpuOp):
    INPUTS = BLOCK_TABLE_INPUTS

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        return 1, 1, 1


class PagedclWriteCache(GpuOp):
    INPUTS = ("key", "value", "key_cache", "value_cache", "table", "block_indices")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        if not _agree(inputs[0][0], inputs[1][0]):
            raise ModelError(f"there are {inputs[0][0]} keys for {inputs[1][0]} values")
        return inputs[0][0], 1, 1


class PagedclPagedDecode(GpuOp):
    """The output is [the most parts that a step of its tokens can have, kv_heads, work_group, width]."""

    INPUTS = ("query", "key_cache", "value_cache", "table", "block_indices", "kept", "per_head")
    DEFAULTS = _with("port_bytes", "kv_heads", "tile_rows", "work_group", "teams", "max_sequences")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        values, (tokens, heads) = self.attributes, inputs[0][:2]
        _check_tokens(inputs)
        group = heads // values["kv_heads"]
        parts = decode_tiles(tokens, values["max_sequences"], group, values["tile_rows"]) + values["teams"]
        return DYNAMIC if tokens == DYNAMIC else parts, values["kv_heads"], values["work_group"]


class PagedclPagedPrefill(GpuOp):
    INPUTS = (*PagedclPagedDecode.INPUTS, "parts")
    DEFAULTS = _with("port_bytes")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0][:3]

    def output_type(self) -> ov.Type:
        return self.get_input_element_type(0)


class PagedclPackHalves(GpuOp):
    INPUTS = ("query", "key", "value")
    DEFAULTS = _with("port_bytes", "kv_heads")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        (batch, _, queries), keys = inputs[0][:3], inputs[1][2]
        _check_dense([*inputs, (1, 1, 1, 1)], self.attributes["kv_heads"])
        if DYNAMIC in (batch, queries, keys):
            return DYNAMIC, self.attributes["kv_heads"], DYNAMIC
        return batch, self.attributes["kv_heads"], keys if queries > SHORT_TOKENS else 1


class PagedclSdpaDecode(GpuOp):
    """The output is [tiles * kv_heads, parts of each, work_group, width]."""

    INPUTS = ("query", "key", "value", "mask", "per_head")
    DEFAULTS = _with("port_bytes", *_DIVIDING)

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        axes = _dense_parts(self.attributes, inputs)
        return (1, 1, axes[2]) if inputs[0][2] > SHORT_TOKENS else axes


class PagedclSdpaPrefill(GpuOp):
    INPUTS = (*PagedclSdpaDecode.INPUTS, "parts", "halves")
    DEFAULTS = _with("port_bytes", "kv_heads")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        _check_dense(inputs, self.attributes["kv_heads"])
        return inputs[0][:3]

    def output_type(self) -> ov.Type:
        return self.get_input_element_type(0)


class EarlierOp(GpuOp):
    """In models that versions up to 0.2 wrote: attention in parts, then a reduction, all in f32.

    Their kernels are in the files that were written with them.
    """

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0][:3]

    def output_type(self) -> ov.Type:
        return ov.Type.f32

    def port_bytes(self) -> int:
        return 4


class PagedclSdpaOpt(EarlierOp):
    INPUTS = PagedclSdpaDecode.INPUTS
    DEFAULTS = _with(*_DIVIDING)

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        return _dense_parts(self.attributes, inputs)


class PagedclSdpaReduce(EarlierOp):
    INPUTS = ("query", "parts", "per_head")


class PagedclPagedAttention(EarlierOp):
    INPUTS = PagedclPagedDecode.INPUTS
    DEFAULTS = _with(*_DIVIDING, "max_sequences", "max_keys")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        values, (tokens, heads) = self.attributes, inputs[0][:2]
        _check_tokens(inputs)
        group, sequences = heads // values["kv_heads"], min(tokens, values["max_sequences"])
        tiles = most_tiles(tokens, sequences, group, values["tile_rows"])
        return _divide(values, DYNAMIC if tokens == DYNAMIC else tiles, values["max_keys"])


class PagedclPagedReduce(EarlierOp):
    INPUTS = ("query", "parts", "per_head", "table", "kept")


GPU_OPS: tuple[type[GpuOp], ...] = (
    PagedclCheckTable,
    PagedclWriteCache,
    PagedclPagedDecode,
    PagedclPagedPrefill,
    PagedclPackHalves,
    PagedclSdpaDecode,
    PagedclSdpaPrefill,
    PagedclSdpaOpt,
    PagedclSdpaReduce,
    PagedclPagedAttention,
    PagedclPagedReduce,
)


def register_gpu_ops(core: ov.Core) -> None:
    """Lets the core read what `pagedcl transform --custom-ops` saved."""
    for op in GPU_OPS:
        core.add_extension(extension_of(op))


def most_tiles(tokens: int, sequences: int, group: int, tile_rows: int) -> int:
    """However the sequences share the tokens: each may end in a tile of one row."""
    return (tokens * group + sequences * (tile_rows - 1)) // tile_rows


def decode_tiles(tokens: int, max_sequences: int, group: int, tile_rows: int) -> int:
    """The most that the short sequences of a step can have."""
    return most_tiles(min(tokens, max_sequences * SHORT_TOKENS), min(tokens, max_sequences), group, tile_rows)


def _dense_parts(attributes: dict[str, int], inputs: Sequence[Shape]) -> Shape:
    _check_dense(inputs, attributes["kv_heads"])
    (batch, heads, queries), keys = inputs[0][:3], inputs[1][2]
    tiles = batch * -(-(queries * heads // attributes["kv_heads"]) // attributes["tile_rows"])
    return _divide(attributes, DYNAMIC if DYNAMIC in (batch, queries, keys) else tiles, keys)


def _divide(attributes: dict[str, int], tiles: int, keys: int) -> Shape:
    """Each tile of each KV head, in as many parts as keep the device's workers busy."""
    if tiles == DYNAMIC:
        return DYNAMIC, DYNAMIC, attributes["work_group"]
    jobs = tiles * attributes["kv_heads"]
    parts = min(attributes["workers"] // max(jobs, 1), -(-keys // KEYS_WORTH_A_PART), MAX_PARTS)
    return jobs, max(parts, 1), attributes["work_group"]


def _check_tokens(inputs: Sequence[Shape]) -> None:
    if not _agree(inputs[0][0], inputs[5][0]):
        raise ModelError(f"there are {inputs[0][0]} queries for {inputs[5][0]} keys")


def _check_dense(inputs: Sequence[Shape], kv_heads: int) -> None:
    query, key, value, mask = inputs[:4]
    outer, keys = (query[0], kv_heads), key[2]
    broadcast = zip((*key[:2], *value[:2], *mask), (*outer, *outer, *query[:3], keys), strict=True)
    if not _agree(keys, value[2]) or not all(size == 1 or _agree(size, to) for size, to in broadcast):
        raise ModelError(f"query {query}, key {key}, value {value} and mask {mask} do not match")


def _agree(first: int, second: int) -> bool:
    return first == second or DYNAMIC in (first, second)
