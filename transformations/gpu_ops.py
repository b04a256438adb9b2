"""The ops that OpenVINO's GPU plugin binds to our kernels. extension/gpu_ops.cpp has their twins.

Each op is one launch, whose work sizes the plugin takes from the shape of its output. So shape inference is
the planner here, and runs again for each new shape. Every tensor but the block table has four axes.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import openvino as ov

from pagedcl.errors import ModelError
from pagedcl.transformations.graph import DYNAMIC, Shape, shape_of
from pagedcl.transformations.ops import VersionedOp, extension_of
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS

MAX_PARTS = 32
KEYS_WORTH_A_PART = 256


class GpuOp(VersionedOp):
    """`variant` selects the kernel's defines in its `.cl` file. `width` is the last axis of the output."""

    DEFAULTS: ClassVar[dict[str, Any]] = {"format_version": 0, "variant": 0, "width": 0}
    OUTPUT_TYPE: ClassVar[ov.Type] = ov.Type.f32

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        """The output's first three axes."""
        raise NotImplementedError

    def validate_and_infer_types(self) -> None:
        self.check_format()
        name = type(self).__name__
        if min(self.attributes.values()) < 1:
            raise ModelError(f"{name}'s attributes must be positive, not {self.attributes}")
        if any(value.get_element_type() == ov.Type.f16 for value in self.input_values()):
            raise ModelError(f"{name} computes in f32: compile with INFERENCE_PRECISION_HINT f32")
        leading = self.leading_axes([shape_of(value) for value in self.input_values()])
        self.set_output_type(0, self.OUTPUT_TYPE, ov.PartialShape([*leading, self.attributes["width"]]))


class PagedclCheckTable(GpuOp):
    INPUTS = BLOCK_TABLE_INPUTS
    OUTPUT_TYPE = ov.Type.i32

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        return 1, 1, 1


class PagedclWriteCache(GpuOp):
    INPUTS = ("key", "value", "key_cache", "value_cache", "table", "block_indices")
    OUTPUT_TYPE = ov.Type.i32

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        if not _agree(inputs[0][0], inputs[1][0]):
            raise ModelError(f"there are {inputs[0][0]} keys for {inputs[1][0]} values")
        return inputs[0][0], 1, 1


class AttentionParts(GpuOp):
    """The output is [tiles * kv_heads, parts of each, work_group, width]: see custom_ops/parts.cl."""

    DEFAULTS: ClassVar[dict[str, Any]] = GpuOp.DEFAULTS | dict.fromkeys(
        ("kv_heads", "tile_rows", "work_group", "workers"), 0
    )

    def divide(self, tiles: int, keys: int) -> Shape:
        """As many parts as keep the device's workers busy."""
        jobs = tiles * self.attributes["kv_heads"]
        parts = min(self.attributes["workers"] // max(jobs, 1), -(-keys // KEYS_WORTH_A_PART), MAX_PARTS)
        return jobs, max(parts, 1), self.attributes["work_group"]

    def undivided(self) -> Shape:
        return DYNAMIC, DYNAMIC, self.attributes["work_group"]


class PagedclSdpaOpt(AttentionParts):
    INPUTS = ("query", "key", "value", "mask", "per_head")

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        query, key, value, mask = inputs[:4]
        (batch, heads, queries), keys = query[:3], key[2]
        outer = (batch, self.attributes["kv_heads"])
        broadcast = zip((*key[:2], *value[:2], *mask), (*outer, *outer, *query[:3], keys), strict=True)
        if not _agree(keys, value[2]) or not all(size == 1 or _agree(size, to) for size, to in broadcast):
            raise ModelError(f"query {query}, key {key}, value {value} and mask {mask} do not match")
        if DYNAMIC in (batch, queries, keys):
            return self.undivided()
        rows = queries * heads // self.attributes["kv_heads"]
        return self.divide(batch * -(-rows // self.attributes["tile_rows"]), keys)


class PagedclPagedAttention(AttentionParts):
    INPUTS = ("query", "key_cache", "value_cache", "table", "block_indices", "kept", "per_head")
    DEFAULTS: ClassVar[dict[str, Any]] = AttentionParts.DEFAULTS | {"max_sequences": 0, "max_keys": 0}

    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        tokens, heads = inputs[0][:2]
        if not _agree(tokens, inputs[5][0]):
            raise ModelError(f"there are {tokens} queries for {inputs[5][0]} keys")
        if tokens == DYNAMIC:
            return self.undivided()
        tile_rows, sequences = self.attributes["tile_rows"], min(tokens, self.attributes["max_sequences"])
        rows = tokens * heads // self.attributes["kv_heads"] + sequences * (tile_rows - 1)
        return self.divide(rows // tile_rows, self.attributes["max_keys"])


class Reduction(GpuOp):
    def leading_axes(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0][:3]


class PagedclSdpaReduce(Reduction):
    INPUTS = ("query", "parts", "per_head")


class PagedclPagedReduce(Reduction):
    INPUTS = ("query", "parts", "per_head", "table", "kept")


GPU_OPS: tuple[type[GpuOp], ...] = (
    PagedclSdpaOpt,
    PagedclSdpaReduce,
    PagedclCheckTable,
    PagedclWriteCache,
    PagedclPagedAttention,
    PagedclPagedReduce,
)


def register_gpu_ops(core: ov.Core) -> None:
    """Lets the core read what `pagedcl transform --custom-ops` saved."""
    for op in GPU_OPS:
        core.add_extension(extension_of(op))


def _agree(first: int, second: int) -> bool:
    return first == second or DYNAMIC in (first, second)
