"""Steps of a paged model over one KV cache, replayed from launches bound for buckets of sizes."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import check_range
from pagedcl.cl_kernels.attention import KVCache, PagedAttention, Plan
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.errors import CapacityError, ModelError
from pagedcl.lowering.elements import is_float
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.nodes import Node
from pagedcl.lowering.tensors import Storage, View
from pagedcl.lowering.trace import BindAttention
from pagedcl.runtime.executable import Executable, Program, Timings, check_lookups
from pagedcl.transformations import LOGIT_ROWS, PADDED_POSITIONS, TOKEN_POSITIONS
from pagedcl.transformations.graph import port_name
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS

Integers: TypeAlias = Sequence[int] | np.ndarray
Feed: TypeAlias = Callable[[cl.Buffer, int], None]

BLOCK_SIZE = 16
POSITIONS = ("position_ids", TOKEN_POSITIONS, PADDED_POSITIONS)

_MOST_BINDINGS = 64


class Bucket(NamedTuple):
    """Upper bounds on a step. With as many sequences as tokens, each sequence has exactly one."""

    tokens: int
    sequences: int
    blocks: int
    logit_rows: int

    @classmethod
    def of(cls, tokens: int, sequences: int, decoding: bool, blocks: int, logit_rows: int) -> "Bucket":
        blocks = _power_of_two(max(blocks, 1 << 16))  # room for block ids costs next to nothing
        if decoding:
            return cls(_rounded(tokens), _rounded(tokens), blocks, _rounded(logit_rows))
        # Mixed steps vary in every way at once, so all but their tokens are rounded coarsely.
        room = _rounded(max(tokens, sequences + 1))
        rows = next(4**power for power in itertools.count() if 4**power >= logit_rows)
        return cls(
            room, min(room - 1, _power_of_two(max(sequences, 256))), blocks, min(rows, max(room, logit_rows))
        )


class TokenInput(NamedTuple):
    name: str
    position: int
    dtype: str
    row: tuple[int, ...]  # the shape for one token


@dataclass
class _Binding:
    words: int
    buffer: cl.Buffer  # all the inputs, as 32-bit words, so that a step is one upload
    inputs: dict[int, View]
    plans: dict[Hashable, tuple[PagedAttention, Plan]]
    program: Program | None = None


class PagedRunner:
    """Padding a step to its bucket is harmless: outside attention, the rows of a paged model never meet."""

    def __init__(
        self, executable: Executable, context_limit: int | None, block_size: int = BLOCK_SIZE
    ) -> None:
        self.executable = executable
        self.device = executable.device
        self.block_size = block_size
        self.inputs = _token_inputs(executable)
        self._nodes = sorted(
            (n for n in executable.graph.nodes if n.type == "PagedAttention"), key=_layer_number
        )
        self.layers = [self._attention(node) for node in self._nodes]
        self.caches: list[KVCache] = []
        self.num_blocks = 0
        self._bindings: OrderedDict[Bucket, _Binding] = OrderedDict()
        # By an input's position, what its values must stay under: the rows of a table, or the context.
        self.limits = executable.graph.table_sizes()
        for name, position, *_ in self.inputs:
            if context_limit and name in POSITIONS:
                self.limits[position] = min(context_limit, self.limits.get(position, context_limit))

    def check(self, values: Sequence[np.ndarray]) -> None:
        """Refuse values of `inputs` that are past their limits, or past the device's 32 bits."""
        for each, value in zip(self.inputs, values, strict=True):
            check_lookups(value, each.name, self.limits.get(each.position))
            if value.dtype.kind in "iu":
                check_range(value, each.name, -(2**31), 2**31)

    def resize(self, num_blocks: int) -> None:
        """Change the number of blocks, keeping their content. Only one layer is held twice at a time."""
        self._bindings.clear()
        if not self.caches:
            self.caches = [layer.new_cache(num_blocks) for layer in self.layers]
        for number, cache in enumerate(self.caches):
            if cache.num_blocks != num_blocks:
                self.caches[number] = cache.resized(num_blocks)
        self.num_blocks = num_blocks

    def grow(self, num_blocks: int) -> None:
        """Have at least this many blocks. Growing binds every launch again, so it doubles if it can."""
        if num_blocks > self.num_blocks:
            try:
                self.resize(max(num_blocks, 2 * self.num_blocks, 32))
            except CapacityError:
                self.resize(num_blocks)

    def drop(self) -> None:
        """Free the cache and all that is bound to it."""
        self._bindings.clear()
        self.caches, self.num_blocks = [], 0

    def copy_blocks(self, sources: Integers, targets: Integers) -> None:
        for cache in self.caches:
            cache.copy_blocks(sources, targets)

    def run(
        self,
        values: Sequence[Integers],
        tables: Sequence[Integers],
        logit_rows: int = 0,
        feed: Feed | None = None,
        timings: Timings | None = None,
    ) -> list[View]:
        """Enqueue a step, given a value for each of `inputs` and BLOCK_TABLE_INPUTS. Outputs have extra rows.

        `feed` is told where the first input lies on the device, and may change it before the model runs.
        """
        begins = tables[1]
        tokens, sequences = int(begins[-1]), len(begins) - 1
        decoding = tokens == sequences and len(set(begins)) == len(begins)
        binding = self._binding(Bucket.of(tokens, sequences, decoding, len(tables[2]), logit_rows))
        for attention, plan in binding.plans.values():
            attention.plan(*tables, into=plan)

        def fill(words: np.ndarray) -> None:
            words[:] = 0
            for view, value in zip(binding.inputs.values(), values, strict=True):
                flat = value.ravel() if isinstance(value, np.ndarray) else value
                target = words.view(np.float32) if view.storage.element == "f32" else words
                target[view.offset : int(view.offset) + len(flat)] = flat

        self.device.uploader.send(binding.buffer, binding.words, fill)
        if feed:
            feed(binding.buffer, 0)
        program = self._program(binding, timings)
        self.executable.run(program, timings)
        return program.outputs

    def launches(self, bucket: Bucket) -> list[Launch]:
        return self._program(self._binding(bucket), None).launches

    def scratch_bytes(self, bucket: Bucket) -> int:
        paging: dict[Node, BindAttention] = dict.fromkeys(self._nodes, lambda *rows: [])
        return self.executable.scratch_bytes(self._lay_out(bucket).inputs, paging)

    def _binding(self, bucket: Bucket) -> _Binding:
        if bucket in self._bindings:
            self._bindings.move_to_end(bucket)
            return self._bindings[bucket]
        binding = self._lay_out(bucket)
        for layer in self.layers:
            if layer.plan_key not in binding.plans:
                plan = layer.reserve_plan(bucket.tokens, bucket.sequences, bucket.blocks)
                binding.plans[layer.plan_key] = layer, plan
        self._bindings[bucket] = binding
        if len(self._bindings) > _MOST_BINDINGS:
            self._bindings.popitem(last=False)
        return binding

    def _lay_out(self, bucket: Bucket) -> _Binding:
        tokens, rows = Length(bucket.tokens), Length(bucket.logit_rows)
        inputs, words = {}, 0
        for name, position, dtype, row in self.inputs:
            shape = (rows if name == LOGIT_ROWS else tokens, *row)
            storage = Storage("f32" if is_float(dtype) else "i32", words + math.prod(shape))
            inputs[position] = View(storage, shape, dtype, offset=Length(words))
            words = -(-int(storage.size) // 32) * 32
        buffer = self.device.zeros(4 * words, "the inputs of a step")
        for view in inputs.values():
            view.storage.buffer = buffer
        return _Binding(words, buffer, inputs, {})

    def _program(self, binding: _Binding, timings: Timings | None) -> Program:
        def binder(layer: PagedAttention, cache: KVCache) -> BindAttention:
            def bind(query: Rows, key: Rows, value: Rows, out: Rows) -> list[Launch]:
                return layer.bind(binding.plans[layer.plan_key][1], query, key, value, cache, out)

            return bind

        if binding.program is None or not binding.program.replayable:
            paging = dict(zip(self._nodes, map(binder, self.layers, self.caches), strict=True))
            binding.program = self.executable.bind(binding.inputs, paging=paging, timings=timings)
        return binding.program

    def _attention(self, node: Node) -> PagedAttention:
        attributes = node.attributes
        sizes = ("num_heads", "num_kv_heads", "k_head_size", "v_head_size", "scale", "sliding_window")
        return PagedAttention(
            **{name: attributes[name] for name in sizes},
            block_size=self.block_size,
            dtype=self.executable.precision,
            kv_dtype=self.executable.kv_dtype,
            softcap=attributes["softcap"] or None,
            alibi_slopes=node.op.alibi_slopes,
            sinks=node.op.sinks,
            device=self.device,
        )


def _token_inputs(executable: Executable) -> list[TokenInput]:
    """The inputs that the graph reads, token ids first."""
    graph, found = executable.graph, []
    used = {value for node in graph.nodes for value in node.inputs} | set(graph.outputs)
    for position, (port, value) in enumerate(zip(executable.model.inputs, graph.inputs, strict=True)):
        if value in used:
            if not value.dims or None in value.dims[1:] or port_name(port) in BLOCK_TABLE_INPUTS:
                raise ModelError(
                    f"the input {port_name(port)!r} of a paged model must have a row for each token"
                )
            found.append(
                TokenInput(port_name(port), position, value.dtype, tuple(d or 0 for d in value.dims[1:]))
            )
    return sorted(found, key=lambda each: each.name != "input_ids")


def _layer_number(node: Node) -> int:
    suffix = port_name(node.op.input_value(3)).rpartition(".")[2]  # of key_cache.N
    return int(suffix) if suffix.isdecimal() else 0


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _rounded(count: int) -> int:
    """1, 2, 4, ..., 32, 48, 64, 80, ...: four buckets in each doubling, so little work goes to padding."""
    step = min(_power_of_two(count), max(16, _power_of_two(count) // 8))
    return max(1, -(-count // step)) * step
