"""Mixtures of experts. Tokens are routed and grouped on the device, so no launch depends on the data."""

import math
from typing import Any

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.experts import ClampedGate, Experts, Router, Routing
from pagedcl.cl_kernels.launch import Launch
from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.ops.linear import rows_of
from pagedcl.lowering.tensors import Storage, Tensor, View
from pagedcl.lowering.trace import Trace


def _make_router(node: Node, device: Device, precision: str) -> Router:
    options: dict[str, Any] = node.attributes | {"normalise": node.attributes["normalise"] or None}
    return Router(device, Routing(node.op.experts, **options), node.op.bias)


@lowers("Router", accepts=is_ours, operands=lambda op: [op.input_value(0)], prepare=_make_router)
def router(trace: Trace, node: Node, logits: Tensor) -> list[Tensor]:
    shape, tokens = (*logits.shape[:-1], node.attributes["top_k"]), int(math.prod(logits.shape[:-1]))
    choices = [View.empty(shape, output.dtype) for output in node.outputs]
    if tokens:
        views = [*trace.by_rows([logits], ["f32"], matrix=True), *choices]
        trace.add_dispatch(views, lambda: node.prepared.bind(tokens, *map(rows_of, views)))
    return list(choices)


def _pack_experts(node: Node, device: Device, precision: str) -> Experts:
    op, options = node.op, node.attributes
    gate = options["gate"]
    if gate == "clamped":
        gate = ClampedGate(options["limit"], options["alpha"], options["offset"])
    biases = dict(zip(("gate_bias", "up_bias", "down_bias"), op.biases, strict=True))
    gates, ups, downs = (each[0] if len(each[0].shape) == 3 else each for each in op.projections)
    return Experts(device, gates, ups, downs, op.top_k, precision, gate=gate, norm=op.norm, **biases)


@lowers(
    "Experts",
    accepts=is_ours,
    operands=lambda op: op.input_values()[:3] + ([op.residual] if op.attributes["has_residual"] else []),
    prepare=_pack_experts,
)
def experts(
    trace: Trace, node: Node, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor | None = None
) -> Tensor:
    """x stays f32 until the kernels have scaled its rows."""
    layer, tokens = node.prepared, int(math.prod(x.shape[:-1]))
    if x.shape[-1] != layer.inputs:
        raise InputError(f"rows of {x.shape[-1]} elements meet weights for {layer.inputs}")
    if not ids.size == weights.size == tokens * layer.top_k:
        raise InputError(f"{tokens} tokens meet {ids.size} choices of experts, not {layer.top_k} for each")
    out = View.empty((*x.shape[:-1], layer.outputs), node.dtype)
    if not tokens:
        return out
    wide_first = ("f32", trace.precision)
    views = trace.by_rows([x], wide_first, matrix=True)
    views += trace.by_rows([ids], ["i32"], matrix=True) + trace.by_rows([weights], ["f32"], matrix=True)
    views.append(out)
    added = []
    if residual:
        whole = residual if residual.shape == out.shape else movement.broadcast(residual, out.shape)
        added = trace.by_rows([whole], wide_first, matrix=True)
    scratch = Storage("u8", layer.scratch_bytes(tokens))

    def bind() -> list[Launch]:
        return layer.bind(tokens, *map(rows_of, views), scratch.buffer, *map(rows_of, added))

    trace.add_dispatch([*views, *added, scratch], bind)
    return out
