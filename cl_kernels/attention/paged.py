"""Attention over a paged KV cache: plan a step once, then run it for each layer."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import (
    Array,
    checked_tokens,
    finite_numbers,
    prepare_result,
    to_device,
    whole_number,
)
from pagedcl.cl_kernels.attention.block_table import BlockTable
from pagedcl.cl_kernels.attention.cache import KVCache
from pagedcl.cl_kernels.attention.digits import KeyDigits
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.heads import NewHeads
from pagedcl.cl_kernels.attention.kernel import Operand, Operands, attention_kernels
from pagedcl.cl_kernels.attention.key_scores import bind_key_scores, read_score_windows
from pagedcl.cl_kernels.attention.masks import read_masks
from pagedcl.cl_kernels.attention.plan import Plan, PlanKey, Sizes, Step
from pagedcl.cl_kernels.attention.planner import Sequences
from pagedcl.cl_kernels.attention.schedules import NOTHING, Pass
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.attention.sequences import read_sequences
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES, float_type_name
from pagedcl.cl_kernels.launch import Launch, Rows, replay
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.errors import CapacityError, InputError

KV_FORMATS = {"i8": "u8", "f8e4m3": "e4m3", "f8e5m2": "e5m2", "u4": "u4"}


class PagedAttention:
    """Causal attention of each sequence's new tokens over all of its tokens. See docs/attention.md.

    `latent` stores keys only, and takes the first `v_head_size` values of each as its value (MLA).
    `workers` overrides how many work-groups share a step.
    `key_magnitudes` tells a quantised cache which channels are outliers; else its first keys do.
    """

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        k_head_size: int,
        v_head_size: int,
        block_size: int = 16,
        dtype: Any = "f16",
        kv_dtype: Any = None,
        scale: float | None = None,
        sliding_window: int | None = 0,
        alibi_slopes: Any = None,
        softcap: float | None = None,
        sinks: Any = None,
        *,
        device: Device,
        latent: bool = False,
        workers: int | None = None,
        key_magnitudes: Any = None,
    ) -> None:
        dtype = float_type_name(dtype)
        format = PieceFormat.choose(_stored_format(kv_dtype, dtype), dtype)
        block_size = whole_number(block_size, "block_size", 1)
        self.geometry = Geometry(
            num_heads, num_kv_heads, k_head_size, v_head_size, dtype, format, block_size, latent
        )
        self.device = device
        self.queue = self.device.queue
        self.block_size = block_size
        self._scoring = Scoring(
            self.device, self.geometry, True, scale, sliding_window, alibi_slopes, softcap, sinks
        )
        workers = None if workers is None else whole_number(workers, "workers", 1, 2**16)
        self.plan_key = PlanKey(self.device, self.geometry, self._scoring.window, workers)
        """Layers with equal keys can share a plan."""
        self._passes_of = functools.cache(functools.partial(_make_passes, self.plan_key))
        self._watches_keys, self._digits = key_magnitudes is None, None
        if key_magnitudes is not None:
            channels = self.geometry.kv_heads * self.geometry.k_size
            magnitudes = finite_numbers(key_magnitudes, "key_magnitudes", channels, "channels of the keys")
            self._digits = KeyDigits.choose(self.geometry, magnitudes)
        stored = self._digits.stored if self._digits else self.geometry
        self._passes_of(stored, False)  # refuses now what the device cannot hold
        self.bytes_per_block = block_size * stored.kv_heads * stored.bytes_per_key
        self.cache_layout: Hashable = self._digits or self.geometry
        """Layers with equal layouts can keep their blocks in one cache."""
        self.takes_new_heads = not (self._digits or latent or k_head_size % 8 or v_head_size % 8)
        """Whether `bind_heads` serves it."""

    def new_cache(self, num_blocks: int) -> KVCache:
        return KVCache(self.device, self.geometry, num_blocks, self._digits, self._watches_keys)

    def reserve_plan(
        self, max_tokens: int, max_sequences: int, max_blocks: int | BlockTable, max_mask: int = 0
    ) -> Plan:
        """An empty plan of fixed shape. Launches bound to it stay valid as `plan(into=...)` refills it.

        `max_blocks` bounds the length of `block_indices`, or is the table that plans will be made from.
        `max_mask` bounds the new tokens of a sequence that has a mask.
        With no more tokens than sequences, only the decode kernel is launched.
        """
        table = max_blocks if isinstance(max_blocks, BlockTable) else None
        tokens = whole_number(max_tokens, "max_tokens", 1)
        bounds = Sizes(
            tokens,
            whole_number(max_sequences, "max_sequences", 1),
            0 if table else whole_number(max_blocks, "max_blocks", 0),
            min(whole_number(max_mask, "max_mask", 0), tokens),
        )
        empty = self._read_step([], [0], table or [], None if table else [0], None, 1)
        return Plan(self.plan_key, self._passes_of, table, empty, bounds)

    def plan(
        self,
        past_lens: Any,
        subsequence_begins: Any,
        block_indices: Any,
        block_indices_begins: Any = None,
        *,
        mask: Any = None,
        score_window: Any = 1,
        into: Plan | None = None,
    ) -> Plan:
        """Plan one step and send it to the device, without waiting.

        Sequence s has `past_lens[s]` cached tokens, and its new ones are the rows from
        `subsequence_begins[s]` to `subsequence_begins[s + 1]`. Its blocks are listed in the same way.
        Or pass a `BlockTable` and each sequence's row in it (by default 0, 1, ...); this commits the table.
        Or pass an array of [rows, blocks] in the same way; its unused entries may hold anything.

        `mask` has, for each sequence, None or bool [new, new]: which of its new tokens see which.
        The last `score_window` new tokens of each sequence count in the scores, if a layer asks for those.
        """
        step = self._read_step(
            past_lens, subsequence_begins, block_indices, block_indices_begins, mask, score_window
        )
        table = block_indices if isinstance(block_indices, BlockTable) else None
        if into is not None:
            self._check_refill(into, table, step.sizes)
        if table:
            table.commit()
        if into is None:
            return Plan(self.plan_key, self._passes_of, table, step)
        into.fill(step)
        return into

    def run(
        self,
        plan: Plan,
        query: Array,
        key: Array,
        value: Array,
        cache: KVCache,
        out: Array = None,
        *,
        return_lse: bool = False,
        return_scores: bool = False,
    ) -> Any:
        """Write the new keys and values to the cache, unless they are None, and attend.

        Tensors are [tokens, heads * size] or [tokens, heads, size], and the result is like the query.
        The log-sum-exp, if asked for, is f32 [tokens, heads]. The scores come last, as f32 [plan.keys].
        """
        geometry, device = self.geometry, self.device
        self.check(plan, cache)
        like, rows = query, (plan.tokens, geometry.heads)
        query = checked_tokens(device, query, "query", geometry.dtype, (*rows, geometry.k_size))
        writes = key is not None or value is not None
        if writes:
            key, value = cache.checked_tokens(key, value, plan.tokens)
            if len(np.unique(plan.step.slots)) < plan.tokens:
                raise InputError("two new tokens would be written to one slot: block_indices repeats a block")
        shape: tuple[int, ...] = (*rows, geometry.v_size)
        if out is not None:
            shape = checked_tokens(device, out, "out", geometry.dtype, (*rows, geometry.v_size)).shape
        elif query.ndim == 2:
            shape = (plan.tokens, geometry.heads * geometry.v_size)
        result, collect = prepare_result(device, out, geometry.dtype, shape, like)
        results, lse, scores = [collect], None, None
        if return_lse:
            lse, collect = prepare_result(device, None, "f32", rows, like)
            results.append(collect)
        if return_scores:
            scores, collect = prepare_result(device, None, "f32", (plan.keys,), like)
            results.append(collect)
        if writes:
            cache.look_at(key, value, plan.step.slots)
        if plan.tokens or (return_scores and plan.keys):
            keys, values = cache.upload_tokens(key, value) if writes else (None, None)
            queries = to_device(device, query).as_rows()
            outputs = result.as_rows(), lse.as_rows() if lse else None, scores.buffer if scores else None
            replay(self.queue, self._launches(plan, queries, keys, values, cache, *outputs))
        return tuple(each() for each in results) if len(results) > 1 else collect()

    def bind(
        self,
        plan: Plan,
        query: Rows,
        key: Rows | None,
        value: Rows | None,
        cache: KVCache,
        out: Rows,
        lse: Rows | None = None,
        scores: cl.Buffer | None = None,
    ) -> list[Launch]:
        """What `run` enqueues, for replaying. After each refill, `check` tells if that is safe.

        `scores` must have room for `plan.keys` floats.
        """
        cache.is_undecided = False  # the launches hold its buffers
        return self._launches(plan, query, key, value, cache, out, lse, scores)

    def bind_heads(
        self, plan: Plan, heads: NewHeads, cache: KVCache, out: Rows, queries: cl.Buffer
    ) -> list[Launch]:
        """As `bind`, with the heads' norms and RoPE. `queries` is scratch for as many as the plan may have.

        If the plan is for decode, attention prepares them itself. Each sequence must then have one token,
        whose key no other sequence reads.
        """
        cache.is_undecided = False
        geometry, narrow = self.geometry, self._passes_of(self.geometry, False)[0].planner
        size, caches = geometry.k_size, (Operand(cache.keys), Operand(cache.values))
        ready = _heads_of(Rows(queries, geometry.dtype, geometry.heads * size), size)
        operands = Operands(ready, _heads_of(out, geometry.v_size), Operand(), *caches, heads=heads.variant)
        if not plan.is_for_decode or geometry.group > narrow.rows:  # several items would read a new key
            before = heads.bind(queries, cache, plan.buffer, plan.room.tokens)
            return [before, *plan.launches(geometry, self._scoring, operands)]
        own = plan.scratch("own queries", narrow.workers * geometry.group * size * 4)
        operands = operands._replace(
            query=Operand(None, (0, 0, size, 0)), head_arguments=heads.arguments(own, cache)
        )
        return plan.launches(geometry, self._scoring, operands)

    def check(self, plan: Plan, cache: KVCache) -> None:
        """Raise unless the plan and the cache belong to this attention, and to each other."""
        self._check_plan(plan)
        if not isinstance(cache, KVCache) or not cache.serves(self.device, self.geometry):
            raise InputError(
                "the cache must come from new_cache of an attention with the same sizes, types, device "
                "and back end"
            )
        if plan.step.largest_block >= cache.num_blocks:
            raise InputError(
                f"block {plan.step.largest_block} is out of range: the cache has {cache.num_blocks} blocks"
            )
        if plan.table and plan.table.generation != plan.table_generation:
            raise InputError("rows of the block table were moved or cleared after this plan was made")

    def _check_plan(self, plan: Plan) -> None:
        if not isinstance(plan, Plan) or plan.key != self.plan_key:
            raise InputError(
                "the plan must come from an attention with the same sizes, types, window and device"
            )

    def _check_refill(self, plan: Plan, table: BlockTable | None, needed: Sizes) -> None:
        self._check_plan(plan)
        if plan.bounds is None or plan.table is not table:
            raise InputError("`into` must come from reserve_plan, with the same block table or with none")
        for name, count, most in zip(Sizes._fields, needed, plan.bounds, strict=True):
            if count > most:
                raise CapacityError(f"the plan was reserved for {most} {name.replace('_', ' ')}, not {count}")

    def _read_step(
        self, past_lens: Any, token_begins: Any, blocks: Any, block_begins: Any, mask: Any, score_window: Any
    ) -> Step:
        paged = read_sequences(
            self.geometry, past_lens, token_begins, blocks, block_begins, window=self._scoring.window
        )
        has_table = isinstance(blocks, BlockTable)
        if has_table and blocks.device.queue != self.queue:
            raise InputError(
                f"the block table is on {blocks.device.id}, and this attention on {self.device.id}: "
                "they must have one device and queue"
            )
        # A layer may need the sequences later, when the caller has changed the arrays that they came from.
        number, origin, past, first_block, queries, keys = paged.sequences
        sequences = Sequences(number, origin.copy(), past.copy(), first_block.copy(), queries, keys)
        return Step(
            sequences,
            paged.slots,
            NOTHING if has_table else paged.blocks,
            paged.largest_block,
            None if mask is None else read_masks(mask, sequences),
            read_score_windows(score_window, len(past)),
        )

    def _launches(
        self,
        plan: Plan,
        query: Rows,
        key: Rows | None,
        value: Rows | None,
        cache: KVCache,
        out: Rows,
        lse: Rows | None,
        scores: cl.Buffer | None,
    ) -> list[Launch]:
        stored, tokens = cache.layout.geometry if cache.digits else self.geometry, plan.room.tokens
        launches = [cache.bind_write(key, value or key, plan.buffer, tokens)] if key else []
        if cache.digits:
            width = stored.heads * stored.k_size
            scratch = plan.scratch("queries", max(tokens, 1) * width * FLOAT_TYPES[stored.dtype].itemsize)
            launches.append(cache.bind_widening(query, scratch, plan.buffer, tokens))
            query = Rows(scratch, stored.dtype, width)
        if scores and not lse:
            lse = Rows(plan.scratch("lse", 4 * max(tokens, 1) * stored.heads), "f32", stored.heads)
        operands = Operands(
            _heads_of(query, stored.k_size),
            _heads_of(out, stored.v_size),
            _heads_of(lse, 1) if lse else Operand(),
            Operand(cache.keys),
            Operand(cache.values),
        )
        launches += plan.launches(stored, self._scoring, operands)
        if scores:
            operands, table = plan.with_masks(operands), plan.score_table()
            launches.append(
                bind_key_scores(self.device, stored, self._scoring, operands, table, plan.blocks, scores)
            )
        return launches


def _make_passes(key: PlanKey, stored: Geometry, masked: bool) -> list[Pass]:
    kernels = attention_kernels(key.device, stored)
    return [Pass(kernel, kernel.planner(not masked, key.window, key.workers), masked) for kernel in kernels]


def _heads_of(rows: Rows, size: int) -> Operand:
    return Operand(rows.buffer, (rows.offset, rows.stride, size, rows.stride))


def _stored_format(kv_dtype: Any, dtype: str) -> str:
    if isinstance(kv_dtype, str) and kv_dtype in KV_FORMATS:
        return KV_FORMATS[kv_dtype]
    if kv_dtype is None or kv_dtype == dtype:
        return dtype
    if dtype == "f32" and kv_dtype in ("f16", "bf16"):
        return kv_dtype
    others = ["f16", "bf16"] if dtype == "f32" else []
    raise InputError(
        f"kv_dtype must be None or one of {', '.join([dtype, *others, *KV_FORMATS])}, not {kv_dtype!r}"
    )
