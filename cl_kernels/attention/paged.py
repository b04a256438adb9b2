"""Attention over a paged KV cache: plan a step once, then run it for each layer."""

from typing import Any

import numpy as np

from pagedcl.cl_kernels.arrays import (
    Array,
    checked_tokens,
    prepare_result,
    to_device,
    whole_number,
)
from pagedcl.cl_kernels.attention.block_table import BlockTable
from pagedcl.cl_kernels.attention.cache import KVCache, Layout
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.kernel import Operand, Operands, attention_kernels
from pagedcl.cl_kernels.attention.plan import NOTHING, Bounds, Pass, Plan, Room, schedule_passes
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.attention.sequences import read_sequences
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import float_type_name
from pagedcl.cl_kernels.launch import Launch, Rows, replay
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.errors import CapacityError, InputError

KV_FORMATS = {"i8": "u8", "f8e4m3": "e4m3", "f8e5m2": "e5m2", "u4": "u4"}


class PagedAttention:
    """Causal attention of each sequence's new tokens over all of its tokens. See docs/attention.md.

    `latent` stores keys only, and takes the first `v_head_size` values of each as its value (MLA).
    `workers` overrides how many work-groups share a step.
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
        self.bytes_per_block = block_size * self.geometry.kv_heads * self.geometry.bytes_per_key
        self._scoring = Scoring(
            self.device, self.geometry, True, scale, sliding_window, alibi_slopes, softcap, sinks
        )
        workers = None if workers is None else whole_number(workers, "workers", 1, 2**16)
        kernels = attention_kernels(self.device, self.geometry)
        self._passes = [
            Pass(kernel, kernel.planner(True, self._scoring.window, workers)) for kernel in kernels
        ]
        self._layout = Layout(self.geometry, kernels[0].products)
        self.plan_key = (self.device, self.geometry, self._scoring.window, workers)
        """Layers with equal keys can share a plan."""

    def new_cache(self, num_blocks: int) -> KVCache:
        return KVCache(self.device, self.geometry, num_blocks)

    def reserve_plan(self, max_tokens: int, max_sequences: int, max_blocks: int | BlockTable) -> Plan:
        """An empty plan of fixed shape. Launches bound to it stay valid as `plan(into=...)` refills it.

        `max_blocks` bounds the length of `block_indices`, or is the table that plans will be made from.
        With no more tokens than sequences, only the decode kernel is launched.
        """
        table = max_blocks if isinstance(max_blocks, BlockTable) else None
        bounds = Bounds(
            whole_number(max_tokens, "max_tokens", 1),
            whole_number(max_sequences, "max_sequences", 1),
            0 if table else whole_number(max_blocks, "max_blocks", 0),
        )
        passes = self._passes if bounds.tokens > bounds.sequences else self._passes[:1]
        rooms = []
        for _, planner in passes:
            # Beside a wide pass, the narrow one gets a tile's worth of tokens from each sequence at most.
            most = bounds.tokens if planner.wide else bounds.sequences * max(1, planner.rows // planner.group)
            items = planner.max_items(min(most, bounds.tokens), min(bounds.sequences, bounds.tokens))
            rooms.append(Room(planner.teams, items, planner.max_parts))
        plan = Plan(self.device, passes, rooms, bounds.tokens, bounds.blocks)
        plan.key, plan.bounds, plan.table = self.plan_key, bounds, table
        return self.plan([], [0], table or [], None if table else [0], into=plan)

    def plan(
        self,
        past_lens: Any,
        subsequence_begins: Any,
        block_indices: Any,
        block_indices_begins: Any = None,
        *,
        into: Plan | None = None,
    ) -> Plan:
        """Plan one step and send it to the device, without waiting.

        Sequence s has `past_lens[s]` cached tokens, and its new ones are the rows from
        `subsequence_begins[s]` to `subsequence_begins[s + 1]`. Its blocks are listed in the same way.
        Or pass a `BlockTable` and each sequence's row in it (by default 0, 1, ...); this commits the table.
        Or pass an array of [rows, blocks] in the same way; its unused entries may hold anything.
        """
        paged = read_sequences(
            self.geometry,
            past_lens,
            subsequence_begins,
            block_indices,
            block_indices_begins,
            self._scoring.window,
        )
        table = block_indices if isinstance(block_indices, BlockTable) else None
        blocks = NOTHING if table else paged.blocks
        if table and table.device.queue != self.queue:
            raise InputError(
                f"the block table is on {table.device.id}, and this attention on {self.device.id}: "
                "they must have one device and queue"
            )
        if into is None:
            schedules = schedule_passes(self._passes, paged.sequences)
            plan = Plan.fitting(self.device, self._passes, schedules, len(paged.slots), len(blocks))
            plan.key, plan.table = self.plan_key, table
        else:
            plan = into
            self._check_refill(plan, table, Bounds(len(paged.slots), len(paged.sequences.past), len(blocks)))
            schedules = schedule_passes(plan.passes, paged.sequences)
        if table:
            table.commit()
            plan.table_generation = table.generation
        plan.fill(schedules, paged.slots, blocks)
        plan.largest_block = paged.largest_block
        return plan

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
    ) -> Any:
        """Write the new keys and values to the cache, unless they are None, and attend.

        Tensors are [tokens, heads * size] or [tokens, heads, size], and the result is like the query.
        The log-sum-exp, if asked for, is f32 [tokens, heads].
        """
        geometry, device = self.geometry, self.device
        self.check(plan, cache)
        like, rows = query, (plan.tokens, geometry.heads)
        query = checked_tokens(device, query, "query", geometry.dtype, (*rows, geometry.k_size))
        writes = key is not None or value is not None
        if writes:
            key, value = cache.checked_tokens(key, value, plan.tokens)
            if len(np.unique(plan.slots)) < plan.tokens:
                raise InputError("two new tokens would be written to one slot: block_indices repeats a block")
        shape: tuple[int, ...] = (*rows, geometry.v_size)
        if out is not None:
            shape = checked_tokens(device, out, "out", geometry.dtype, (*rows, geometry.v_size)).shape
        elif query.ndim == 2:
            shape = (plan.tokens, geometry.heads * geometry.v_size)
        result, collect = prepare_result(device, out, geometry.dtype, shape, like)
        lse = None
        if return_lse:
            lse, collect_lse = prepare_result(device, None, "f32", rows, like)
        if plan.tokens:
            keys, values = cache.upload_tokens(key, value) if writes else (None, None)
            queries = to_device(device, query).as_rows()
            launches = self.bind(
                plan, queries, keys, values, cache, result.as_rows(), lse.as_rows() if lse else None
            )
            replay(self.queue, launches)
        return (collect(), collect_lse()) if return_lse else collect()

    def bind(
        self,
        plan: Plan,
        query: Rows,
        key: Rows | None,
        value: Rows | None,
        cache: KVCache,
        out: Rows,
        lse: Rows | None = None,
    ) -> list[Launch]:
        """What `run` enqueues, for replaying. After each refill, `check` tells if that is safe."""
        operands = Operands(
            _heads_of(query, self.geometry.k_size),
            _heads_of(out, self.geometry.v_size),
            _heads_of(lse, 1) if lse else Operand(),
            Operand(cache.keys),
            Operand(cache.values),
        )
        write = [cache.bind_write(key, value or key, plan.buffer, plan.slot_room)] if key else []
        return write + plan.launches(self._scoring, operands)

    def check(self, plan: Plan, cache: KVCache) -> None:
        """Raise unless the plan and the cache belong to this attention, and to each other."""
        self._check_plan(plan)
        if not isinstance(cache, KVCache) or cache.layout != self._layout or cache.device.queue != self.queue:
            raise InputError(
                "the cache must come from new_cache of an attention with the same sizes, types, device "
                "and back end"
            )
        if plan.largest_block >= cache.num_blocks:
            raise InputError(
                f"block {plan.largest_block} is out of range: the cache has {cache.num_blocks} blocks"
            )
        if plan.table and plan.table.generation != plan.table_generation:
            raise InputError("rows of the block table were moved or cleared after this plan was made")

    def _check_plan(self, plan: Plan) -> None:
        if not isinstance(plan, Plan) or plan.key != self.plan_key:
            raise InputError(
                "the plan must come from an attention with the same sizes, types, window and device"
            )

    def _check_refill(self, plan: Plan, table: BlockTable | None, needed: Bounds) -> None:
        self._check_plan(plan)
        if plan.bounds is None or plan.table is not table:
            raise InputError("`into` must come from reserve_plan, with the same block table or with none")
        for name, count in vars(needed).items():
            if count > getattr(plan.bounds, name):
                raise CapacityError(
                    f"the plan was reserved for {getattr(plan.bounds, name)} {name}, not {count}"
                )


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
