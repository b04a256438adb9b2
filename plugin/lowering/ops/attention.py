"""Attention, on the tuned kernels."""

import math

import openvino as ov

from pagedcl.cl_kernels.attention import bind_sdpa
from pagedcl.cl_kernels.launch import Launch
from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.lengths import is_fixed
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.ops.elementwise import filled
from pagedcl.lowering.ops.heads import lower_heads, strided
from pagedcl.lowering.ops.linear import rows_of
from pagedcl.lowering.tensors import Known, Reshaped, Storage, Tensor, View
from pagedcl.lowering.trace import Trace


@lowers(
    "PagedAttention",
    accepts=is_ours,
    operands=lambda op: op.input_values()[: 3 if op.attributes["write_kv_cache"] else 1],
    rounded_inputs=lambda node: [0, 1, 2],
)
def paged_attention(trace: Trace, node: Node, *query_key_value: Tensor) -> Tensor:
    """A layer that only reads its cache has just the query."""
    heads, kv_heads = node.attributes["num_heads"], node.attributes["num_kv_heads"]
    k_size, v_size = node.attributes["k_head_size"], node.attributes["v_head_size"]
    tokens, given = query_key_value[0].shape[0], [each.shape for each in query_key_value]
    by_head = [(tokens, heads, k_size), (tokens, kv_heads, k_size), (tokens, kv_heads, v_size)][: len(given)]
    if given != (expected := [(tokens, count * size) for _, count, size in by_head]):
        raise InputError(f"query, key and value are {given}, not {expected}")
    out, layer = View.empty((tokens, heads * v_size), node.dtype, trace.precision), trace.paging[node]
    if bind_heads := layer.bind_heads:
        views, describe = lower_heads(trace, query_key_value, by_head)
        queries = Storage(trace.precision, tokens * heads * k_size)
        trace.add_dispatch(
            [*views, out, queries], lambda: bind_heads(describe(), rows_of(out), queries.buffer)
        )
    else:
        views = trace.by_rows(query_key_value, [trace.precision], matrix=True)
        absent = [None] * (3 - len(views))
        trace.add_dispatch([*views, out], lambda: layer.bind(*map(rows_of, views), *absent, rows_of(out)))
    return out


def _has_one_sink_a_head(op: ov.Node) -> bool:
    if op.get_input_size() < 6:
        return True
    shape = op.get_input_partial_shape(5)
    return shape.is_static and all(
        size == 1 for axis, size in enumerate(shape.to_shape()) if axis != len(shape) - 3
    )


@lowers(
    "ScaledDotProductAttention",
    host_inputs=[4],
    rounded_inputs=lambda node: [0, 1, 2],
    accepts=_has_one_sink_a_head,
)
def scaled_dot_product_attention(
    trace: Trace,
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: Known | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(list(each.shape)) for each in (query, key, value))
        raise InputError(f"query, key and value of shapes {shapes} do not match")
    causal = node.attributes["causal"]
    masks = [mask] if mask and not causal else []
    leading = movement.broadcast_shapes((1,), *(each.shape[:-2] for each in (query, key, value, *masks)))
    queries, keys, v_size = query.shape[-2], key.shape[-2], value.shape[-1]
    shape = (*leading, queries, v_size)[-max(query.rank, key.rank, value.rank) :]
    if not math.prod(shape) or not keys:
        return filled(0, node.dtype, shape)

    def by_head(tensor: Tensor, heads: int, *inner: int) -> Tensor:
        whole = movement.broadcast(tensor, (*leading[:-1], heads, *(inner or tensor.shape[-2:])))
        return movement.reshape(whole, (math.prod(leading[:-1]), *whole.shape[-3:]))

    heads, shared = leading[-1], [_without_repeats(key), _without_repeats(value)]
    kv_heads = {each.shape[-3] if each.rank > 2 else 1 for each in shared}
    if len(kv_heads) == 1:
        operands = [by_head(each, *kv_heads) for each in shared]
    else:
        operands = [by_head(key, heads), by_head(value, heads)]
    views = trace.by_rows([by_head(query, heads), *operands], [trace.precision], matrix=False)
    # Tokens before heads, which is the order that the next layer nearly always wants.
    by_token = View.empty((views[0].shape[0], queries, heads, v_size), node.dtype, trace.precision)
    out = trace.store(movement.transpose(by_token, [0, 2, 1, 3]))
    bias = [trace.store(by_head(trace.store(each), heads, queries, keys)) for each in masks]
    per_head = trace.copy(
        [movement.broadcast(movement.reshape(sinks, [sinks.size]), [heads])] if sinks else []
    )

    def bind() -> list[Launch]:
        return bind_sdpa(
            trace.device,
            *map(strided, [*views, out]),
            mask=strided(bias[0]) if bias else None,
            causal=causal,
            scale=float(scale.array.item()) if scale else None,
            sinks=per_head[0].storage.buffer if per_head else None,
        )

    trace.add_dispatch([*views, out, *bias, *per_head], bind)
    return movement.reshape(out, shape)


def _without_repeats(x: Tensor) -> Tensor:
    """Undoes the copying of each KV head for its group of query heads: the kernel shares them itself."""
    grouped = x.source if isinstance(x, Reshaped) else None
    if not isinstance(grouped, View) or grouped.rank != 5 or not is_fixed(grouped.strides[2], 0):
        return x
    if (grouped.shape[0], *grouped.shape[3:]) != (x.shape[0], *x.shape[2:]) or x.rank != 4:
        return x
    return movement.reshape(movement.narrow(grouped, 2, 0, 1), (*grouped.shape[:2], *grouped.shape[3:]))
