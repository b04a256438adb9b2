"""Steps of a paged model over one cache, replayed from launches bound for buckets of sizes."""

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import check_range
from pagedcl.cl_kernels.attention import PagedAttention, Plan
from pagedcl.cl_kernels.attention.heads import NewHeads
from pagedcl.cl_kernels.attention.paged import KV_FORMATS
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.recurrent import StatePlan
from pagedcl.errors import CapacityError, ModelError
from pagedcl.lowering.elements import is_float
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.nodes import Node
from pagedcl.lowering.tensors import Storage, View
from pagedcl.lowering.trace import PagedLayer, download
from pagedcl.runtime.buckets import Bucket
from pagedcl.runtime.chunked_attention import bucket_of, most_sequences, table_of
from pagedcl.runtime.executable import Executable, Program, Timings, check_lookups
from pagedcl.runtime.paged_cache import PagedCache
from pagedcl.runtime.state_slots import StateSlots, plan_states
from pagedcl.runtime.step import POSITIONS, StepInputs
from pagedcl.transformations import LOGIT_ROWS
from pagedcl.transformations.graph import port_name
from pagedcl.transformations.key_magnitudes import key_magnitudes
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS

BLOCK_SIZE = 16
NOT_FINITE = (
    "the model's logits are not finite: its weights may be damaged, "
    "or it may need INFERENCE_PRECISION_HINT f32"
)
_MOST_BINDINGS = 64


class TokenInput(NamedTuple):
    name: str
    position: int
    dtype: str
    row: tuple[int, ...]  # the shape for one token


class PlanKind(NamedTuple):
    """Layers of one kind share a plan."""

    group: int
    chunk_size: int
    takes_masks: bool
    plan_key: Hashable


@dataclass
class Binding:
    """A bucket's inputs and plans on the device, and the launches that read them."""

    words: int
    buffer: cl.Buffer  # all the inputs, as 32-bit words, so that a step is one upload
    inputs: dict[int, View]
    plans: dict[PlanKind, tuple[PagedAttention, Plan]]
    has_masks: bool
    state_plan: StatePlan | None = None  # one for all recurrent layers
    program: Program | None = None
    scores: dict[str, cl.Buffer] = field(default_factory=dict)  # by the name of the layer's key cache

    @property
    def token_ids(self) -> cl.Buffer:
        """Begins with the step's token ids as int32, which may be changed until the step is run."""
        return self.buffer


class PagedRunner:
    """A step is `prepare`, then `run`. Neither waits for the device.

    Padding a step to its bucket is harmless: its rows meet only in layers that are told the sequences.
    Unless the caller `frees_windows`, every layer remembers all of its tokens, and there is one cache group.
    """

    def __init__(
        self,
        executable: Executable,
        context_limit: int | None,
        block_size: int | None = None,
        frees_windows: bool = False,
        scored: Iterable[str] = (),  # the key caches of the layers that also give each key's score
        masked: Collection[int] = (),  # the numbers of the caches whose layers follow a step's `sees_ahead`
    ) -> None:
        self._scored = set(scored)
        self.executable = executable
        self.device = executable.device
        self.inputs = _token_inputs(executable)
        self.output_rows = [
            [size or 0 for size in (each.dims or ())[1:]] for each in executable.graph.outputs
        ]
        self._nodes = sorted(
            (n for n in executable.graph.nodes if n.type == "PagedAttention"), key=_layer_number
        )
        self._chunk_sizes: list[int] = [node.attributes["chunk_size"] for node in self._nodes]
        self.has_chunks = any(self._chunk_sizes)
        self.block_size = block_size or math.gcd(BLOCK_SIZE, *self._chunk_sizes)  # a chunk is whole blocks
        self.layers = [self._attention(node) for node in self._nodes]
        self.windows: list[int] = [node.attributes["sliding_window"] for node in self._nodes]
        remembered = [window if frees_windows else 0 for window in self.windows]
        owners = _owners(self._nodes, self.layers)
        self._takes_masks = [owner in masked for owner in owners]
        self.cache = PagedCache(self.layers, remembered, owners)
        self.states = StateSlots(executable.graph.nodes)
        self._bindings: OrderedDict[Bucket, Binding] = OrderedDict()
        self._most_bindings = _MOST_BINDINGS
        # Their workspaces are large, so buckets that differ only in their logit rows share them.
        self._plans: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()
        # By an input's position, what its values must stay under: the rows of a table, or the context.
        self.limits = executable.graph.table_sizes()
        for name, position, *_ in self.inputs:
            if context_limit and name in POSITIONS:
                self.limits[position] = min(context_limit, self.limits.get(position, context_limit))

    def check(self, tokens: Mapping[str, np.ndarray]) -> None:
        """Refuse values of `inputs` that are past their limits, or past the device's 32 bits."""
        for name, position, *_ in self.inputs:
            check_lookups(tokens[name], name, self.limits.get(position))
            if tokens[name].dtype.kind in "iu":
                check_range(tokens[name], name, -(2**31), 2**31)

    def resize_cache(self, num_blocks: int, num_slots: int) -> None:
        """The blocks and state slots that remain keep their content."""
        self._bindings.clear()
        self.cache.resize(num_blocks)
        self.states.resize(num_slots)

    def grow_cache(self, num_blocks: int, num_slots: int) -> None:
        """Have at least this many. Growing binds every launch again, so it doubles if it can."""
        if num_blocks > self.cache.num_blocks:
            self._grow(self.cache.resize, num_blocks, max(2 * self.cache.num_blocks, 32))
        if num_slots > self.states.num_slots:
            self._grow(self.states.resize, num_slots, 2 * self.states.num_slots)

    def prepare(self, step: StepInputs) -> Binding:
        """Make the step's block copies, and send its plans and inputs to the device."""
        self.cache.copy_blocks(step.block_copies)
        return self._send(step, self._binding(bucket_of(step, self.has_chunks)))

    def run(self, prepared: Binding, timings: Timings | None = None) -> list[View]:
        """Enqueue the step that was last prepared. Its outputs have extra rows, and last until the next."""
        program = self._program(prepared, timings)
        self.executable.run(program, timings)
        return program.outputs

    def download(self, outputs: list[View], tokens: int) -> list[np.ndarray]:
        """Wait for a step's outputs. NaN from token ids alone is no answer, and spreads along its row."""
        arrays = [download(self.device, view, rows=tokens) for view in outputs]
        from_ids = not any(is_float(each.dtype) for each in self.inputs)
        if from_ids and any(np.isnan(array[..., :1]).any() for array in arrays if array.ndim > 1):
            raise ModelError(NOT_FINITE)
        return arrays

    def launches(self, bucket: Bucket) -> list[Launch]:
        return self._program(self._binding(bucket), None).launches

    def bind_all(self, buckets: Sequence[Bucket]) -> None:
        """Bind these, which come smallest first, and make room to keep them."""
        self._most_bindings = len(buckets) + _MOST_BINDINGS
        for bucket in reversed(buckets):  # the smaller ones then fit the larger ones' buffers
            self.launches(bucket)

    def rehearse(self, buckets: Sequence[Bucket]) -> None:
        """Leave their first steps nothing to set up, and wait for the device.

        Some drivers finish a kernel at its first launch. So a bucket that brings a new one runs, with no
        sequences: that writes nothing to the cache.
        """
        nothing = StepInputs.of([], len(self.cache.groups), {})
        self.cache.copy_blocks([(0, 0)])  # as a fork will
        have_run: set[Hashable] = set()
        for bucket in buckets:
            launches = self.launches(bucket)
            for launch in launches:
                launch.make_ready()
            kernels = {(launch.program, launch.name, launch.local_size) for launch in launches}
            if not kernels <= have_run:
                have_run |= kernels
                self._send(nothing, self._binding(bucket))
                for launch in launches:  # `replay` would leave out those with nothing to do
                    launch.enqueue(self.device.queue)
                self.device.queue.finish()

    def scratch_bytes(self, bucket: Bucket) -> int:
        unbound = PagedLayer(lambda *rows: [], lambda *heads: [])
        paging = dict.fromkeys(self.states.nodes, unbound)
        for number, node in enumerate(self._nodes):
            paging[node] = unbound if self._takes_heads(number) else unbound._replace(bind_heads=None)
        return self.executable.scratch_bytes(self._lay_out(bucket).inputs, paging)

    def _send(self, step: StepInputs, binding: Binding) -> Binding:
        masks = step.masks()
        for (group, chunk_size, takes_masks, _), (attention, plan) in binding.plans.items():
            table = table_of(step, group, chunk_size, self.block_size)
            attention.plan(*table, mask=masks if takes_masks else None, into=plan)
        if binding.state_plan:
            plan_states(binding.state_plan, step)

        def fill(words: np.ndarray) -> None:
            words[:] = 0
            for each in self.inputs:
                view, value = binding.inputs[each.position], step.value_of(each.name)
                flat = value.ravel() if isinstance(value, np.ndarray) else value
                target = words.view(np.float32) if view.storage.element == "f32" else words
                target[view.offset : int(view.offset) + len(flat)] = flat

        self.device.uploader.send(binding.buffer, binding.words, fill)
        return binding

    def _grow(self, resize: Callable[[int], None], needed: int, ample: int) -> None:
        self._bindings.clear()
        try:
            resize(max(needed, ample))
        except CapacityError:
            resize(needed)

    def _binding(self, bucket: Bucket) -> Binding:
        if bucket in self._bindings:
            self._bindings.move_to_end(bucket)
            return self._bindings[bucket]
        binding = self._lay_out(bucket)
        for number, layer in enumerate(self.layers):
            if (key := self._plan_kind(number, binding)) not in binding.plans:
                in_a_mask = bucket.tokens if key.takes_masks else 0
                sizes = bucket.tokens, most_sequences(bucket, key.chunk_size), bucket.blocks, in_a_mask
                plan = self._plans[key, sizes] = self._plans.get((key, sizes)) or layer.reserve_plan(*sizes)
                binding.plans[key] = layer, plan
        if self.states.nodes:
            binding.state_plan = StatePlan(self.device, bucket.tokens, bucket.sequences)
        self._bindings[bucket] = binding
        if len(self._bindings) > self._most_bindings:
            self._bindings.popitem(last=False)
        return binding

    def _plan_kind(self, number: int, binding: Binding) -> PlanKind:
        group, takes_masks = self.cache.group_of(number), binding.has_masks and self._takes_masks[number]
        return PlanKind(group, self._chunk_sizes[number], takes_masks, self.layers[number].plan_key)

    def _lay_out(self, bucket: Bucket) -> Binding:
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
        return Binding(words, buffer, inputs, {}, bucket.has_masks)

    def _program(self, binding: Binding, timings: Timings | None) -> Program:
        def binder(number: int) -> PagedLayer:
            layer, cache = self.layers[number], self.cache.of_layer(number)
            _, plan = binding.plans[self._plan_kind(number, binding)]
            if (name := _key_cache(self._nodes[number])) in self._scored:
                binding.scores[name] = self.device.allocate(4 * plan.room.blocks * self.block_size)

            def bind(query: Rows, key: Rows | None, value: Rows | None, out: Rows) -> list[Launch]:
                return layer.bind(plan, query, key, value, cache, out, scores=binding.scores.get(name))

            def bind_heads(heads: NewHeads, out: Rows, queries: cl.Buffer) -> list[Launch]:
                return layer.bind_heads(plan, heads, cache, out, queries)

            return PagedLayer(bind, bind_heads if self._takes_heads(number) else None)

        if binding.program is None or not binding.program.replayable:
            paging = {node: binder(number) for number, node in enumerate(self._nodes)}
            if binding.state_plan:
                paging |= self.states.binders(binding.state_plan)
            binding.program = self.executable.bind(binding.inputs, paging=paging, timings=timings)
        return binding.program

    def _takes_heads(self, number: int) -> bool:
        """Scores are made from the finished queries, which decode would not keep."""
        return self.layers[number].takes_new_heads and _key_cache(self._nodes[number]) not in self._scored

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
            key_magnitudes=key_magnitudes(node.op) if self.executable.kv_dtype in KV_FORMATS else None,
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


def _layer_number(node: Node) -> tuple[bool, int]:
    """Layer N writes key_cache.N. Those that only read come last."""
    suffix = _key_cache(node).rpartition(".")[2]
    return not _writes(node), int(suffix) if suffix.isdecimal() else 0


def _key_cache(node: Node) -> str:
    return port_name(node.op.input_value(3))


def _writes(node: Node) -> bool:
    return node.attributes["write_kv_cache"]


def _owners(nodes: list[Node], layers: list[PagedAttention]) -> list[int]:
    """For each layer, the one that writes the pages which it reads."""
    caches = [node.op.input_value(3) for node in nodes]
    owners = [number if _writes(node) else caches.index(caches[number]) for number, node in enumerate(nodes)]
    for node, layer, owner in zip(nodes, layers, owners, strict=True):
        if not _writes(nodes[owner]) or layer.geometry != layers[owner].geometry:
            raise ModelError(f"{node.name!r} reads a KV cache that no layer of its sizes writes")
    return owners
