"""What every paged model has in common, whichever way it was made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.errors import ModelError
from pagedcl.transformations.graph import DYNAMIC, constant, new_input
from pagedcl.transformations.ops import PagedAttention, RecurrentOp
from pagedcl.transformations.report import LayerReport, StateReport

BLOCK_TABLE_INPUTS = PagedAttention.INPUTS[5:9]
_CONTEXT_LIMIT = ["pagedcl", "context_limit"]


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
        **{name: node.attributes[name] for name in shown},
    )


def report_state(node: RecurrentOp) -> StateReport:
    return StateReport(node.get_friendly_name(), type(node).__name__, node.state_shape)


def store_context_limit(model: ov.Model, limit: int) -> None:
    model.set_rt_info(str(limit), _CONTEXT_LIMIT)


def stored_context_limit(model: ov.Model) -> int | None:
    if not model.has_rt_info(_CONTEXT_LIMIT):
        return None
    text = model.get_rt_info(_CONTEXT_LIMIT).astype(str)
    if not text.isdecimal():
        raise ModelError(f"the model's context limit is {text!r}, not a number of tokens")
    return int(text)
