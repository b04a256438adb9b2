"""What every paged model has in common, whichever way it was made."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.errors import ModelError
from pagedcl.transformations.graph import DYNAMIC, constant, new_input
from pagedcl.transformations.ops import PagedAttention, RecurrentOp
from pagedcl.transformations.report import LayerReport, Rewrite, StateReport

BLOCK_TABLE_INPUTS = PagedAttention.INPUTS[5:9]
_NOTES = "pagedcl"  # our part of a model's rt_info


def cache_inputs(layer: int) -> list[ov.Node]:
    return [
        new_input(f"{name}.{layer}", ov.Type.f32, [DYNAMIC, DYNAMIC]) for name in PagedAttention.INPUTS[3:5]
    ]


def state_input(number: int) -> ov.Node:
    return new_input(f"state.{number}", ov.Type.f32, [DYNAMIC, DYNAMIC])


def paged_attention(
    name: str,
    tensors: Sequence[ov.Output],
    alibi_slopes: np.ndarray | None,
    sinks: np.ndarray | None,
    **attributes: Any,
) -> PagedAttention:
    """`tensors` are the node's inputs from the query to the block table."""
    per_head = [constant([] if values is None else values, np.float32) for values in (alibi_slopes, sinks)]
    node = PagedAttention([*tensors, *per_head], **attributes)
    node.set_friendly_name(name)
    return node


def report_paged_layer(node: PagedAttention) -> LayerReport:
    shown = ("num_heads", "num_kv_heads", "k_head_size", "v_head_size", "sliding_window", "softcap")
    return LayerReport(
        node.get_friendly_name(),
        alibi=node.alibi_slopes is not None,
        sinks=node.sinks is not None,
        chunk_size=node.attributes["chunk_size"],
        shares_cache=not node.attributes["write_kv_cache"],
        **{name: node.attributes[name] for name in shown},
    )


def report_state(node: RecurrentOp) -> StateReport:
    return StateReport(node.get_friendly_name(), type(node).__name__, node.state_shape)


def store_limits(rewrite: Rewrite) -> None:
    """Notes in the model how far it was proved, so that this is saved with it."""
    for name in ("context_limit", "limit_reason", "position_switch"):
        if (value := getattr(rewrite, name)) is not None:
            rewrite.model.set_rt_info(str(value), [_NOTES, name])


def report_paged_model(model: ov.Model) -> Rewrite:
    """Of a model that has our ops already."""
    nodes, inputs = model.get_ordered_ops(), [parameter.output(0) for parameter in model.get_parameters()]
    recurrent = [node for node in nodes if isinstance(node, RecurrentOp)]
    for node in recurrent:
        if node.state not in inputs:
            raise ModelError(f"the state of {node.get_friendly_name()!r} is not an input of the model")
    return Rewrite(
        model,
        tuple(report_paged_layer(node) for node in nodes if isinstance(node, PagedAttention)),
        stored_context_limit(model),
        states=tuple(map(report_state, sorted(recurrent, key=lambda node: inputs.index(node.state)))),
        position_switch=_stored_length(model, "position_switch"),
        limit_reason=stored_limit_reason(model),
    )


def limit_to_one_chunk(model: ov.Model) -> None:
    """For a runtime that knows no chunks: within the first, attention is only causal."""
    chunks = [node.attributes["chunk_size"] for node in model.get_ops() if isinstance(node, PagedAttention)]
    chunk = min(filter(None, chunks), default=0)
    if chunk and chunk < (stored_context_limit(model) or math.inf):
        model.set_rt_info(str(chunk), [_NOTES, "context_limit"])
        model.set_rt_info("it attends within chunks, and the custom GPU ops do not", [_NOTES, "limit_reason"])


def stored_limit_reason(model: ov.Model) -> str | None:
    return _stored(model, "limit_reason")


def stored_context_limit(model: ov.Model) -> int | None:
    return _stored_length(model, "context_limit")


def _stored(model: ov.Model, name: str) -> str | None:
    return model.get_rt_info([_NOTES, name]).astype(str) if model.has_rt_info([_NOTES, name]) else None


def _stored_length(model: ov.Model, name: str) -> int | None:
    text = _stored(model, name)
    if text is not None and not text.isdecimal():
        raise ModelError(f"the model's {name.replace('_', ' ')} is {text!r}, not a number of tokens")
    return None if text is None else int(text)
