"""Attention, on the tuned kernels, and the RoPE that comes before it."""

import math

import openvino as ov

from pagedcl.cl_kernels.attention import Strided, bind_sdpa
from pagedcl.cl_kernels.launch import Launch
from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.lengths import is_fixed
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.ops.elementwise import filled
from pagedcl.lowering.ops.linear import rows_of
from pagedcl.lowering.tensors import Computed, Known, Reshaped, Tensor, View
from pagedcl.lowering.trace import Trace


@lowers(
    "PagedAttention",
    accepts=is_ours,
    operands=lambda op: op.input_values()[:3],
    rounded_inputs=lambda node: [0, 1, 2],
)
def paged_attention(trace: Trace, node: Node, *query_key_value: Tensor) -> Tensor:
    heads, kv_heads = node.attributes["num_heads"], node.attributes["num_kv_heads"]
    k_size, v_size = node.attributes["k_head_size"], node.attributes["v_head_size"]
    tokens = query_key_value[0].shape[0]
    expected = [(tokens, heads * k_size), (tokens, kv_heads * k_size), (tokens, kv_heads * v_size)]
    if [tensor.shape for tensor in query_key_value] != expected:
        raise InputError(
            f"query, key and value are {[each.shape for each in query_key_value]}, not {expected}"
        )
    views = trace.by_rows(query_key_value, [trace.precision], matrix=True)
    views.append(View.empty((tokens, heads * v_size), node.dtype, trace.precision))
    bind = trace.paging[node]
    trace.add_dispatch(views, lambda: bind(*map(rows_of, views)))
    return views[-1]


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
            *map(_strided, [*views, out]),
            mask=_strided(bias[0]) if bias else None,
            causal=causal,
            scale=float(scale.array.item()) if scale else None,
            sinks=per_head[0].storage.buffer if per_head else None,
        )

    trace.add_dispatch([*views, out, *bias, *per_head], bind)
    return movement.reshape(out, shape)


@lowers("RoPE", moves=[0], accepts=is_ours)
def rope(trace: Trace, node: Node, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size, rotary = node.attributes["head_size"], int(cos.shape[-1])
    heads = movement.reshape(x, (*x.shape[:-1], int(x.shape[-1]) // size, size))
    cos, sin = (movement.broadcast(table, (*x.shape[:-1], rotary)) for table in (cos, sin))
    gap = 1 if node.attributes["interleaved"] else rotary // 2  # between an element and its partner

    def read(kernel: Kernel, index: Index) -> Code:
        *token, head, column = index

        def element(at: Operand) -> Code:
            return kernel.read(heads, [*token, head, at])

        def rotated(at: Operand) -> Code:
            first = kernel.let("uchar", "{} % {} < {}", at, 2 * gap, gap)
            partner = element(kernel.let("extent", "{0} ? {1} + {2} : {1} - {2}", first, at, gap))
            turned = kernel.let("float", "{0} ? -{1} : {1}", first, partner)
            cosine, sine = kernel.read(cos, [*token, at]), kernel.read(sin, [*token, at])
            return kernel.let("float", "{} * {} + {} * {}", element(at), cosine, turned, sine)

        if rotary == size:
            return rotated(column)
        ranges = [(0, rotary, rotated), (rotary, size, lambda _: element(column))]
        return kernel.choose(index, column, "float", ranges)

    return movement.reshape(Computed(heads.shape, x.dtype, read, heads, cos, sin), x.shape)


def _without_repeats(x: Tensor) -> Tensor:
    """Undoes the copying of each KV head for its group of query heads: the kernel shares them itself."""
    grouped = x.source if isinstance(x, Reshaped) else None
    if not isinstance(grouped, View) or grouped.rank != 5 or not is_fixed(grouped.strides[2], 0):
        return x
    if (grouped.shape[0], *grouped.shape[3:]) != (x.shape[0], *x.shape[2:]) or x.rank != 4:
        return x
    return movement.reshape(movement.narrow(grouped, 2, 0, 1), (*grouped.shape[:2], *grouped.shape[3:]))


def _strided(view: View) -> Strided:
    element = "bool" if view.storage.element == "boolean" else view.storage.element
    strides = (*map(int, view.strides[:-1]), 1 if view.shape[-1] == 1 else int(view.strides[-1]))
    return Strided(view.storage.buffer, element, tuple(map(int, view.shape)), strides, int(view.offset))
