"""OpenVINO's own PagedAttentionExtension becomes our PagedAttention. The model keeps its inputs."""

import math
from typing import NamedTuple

import numpy as np
import openvino as ov
from openvino.passes import ModelPass

from pagedcl.errors import ModelError
from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.graph import constant, kind_of, port_name, replace, shape_of
from pagedcl.transformations.paged_interface import paged_attention

EXTENSION = "PagedAttentionExtension"
# Their states are paged through tables of their own, with snapshots, and ours have one slot a sequence.
_RECURRENT_TYPES = ("PagedCausalConv1D", "PagedGatedDeltaNet", "PagedSelectiveSSM")
PAGED_TYPES = ("PagedAttention", EXTENSION)
_SHARED_INPUTS = 9  # from the query to the block table, the two ops agree
_SCALE, _WINDOW, _ALIBI, _SCORE_WINDOW, _SINKS = 9, 10, 11, 13, 20
_LACKING_INPUTS = {
    14: "rotated_block_indices",
    15: "rotation_deltas",
    16: "rotation_trig_lut",
    17: "xattention_threshold",
    22: "adaptive_rkv_evictable_sizes",
    23: "adaptive_rkv_diversity_block_set_indices",
    24: "adaptive_rkv_diversity_block_set_indices_begins",
    25: "token_type_ids",
    26: "qq_bias",
    27: "qq_bias_begins",
}
_SETTINGS_OF_LACKING = (18, 19, 21)  # sizes for XAttention and adaptive R-KV, which do nothing alone
_LACKING_OUTPUTS = {
    1: "the scores output (other than as an output of a compiled model)",
    2: "the diversity output",
}


class Scores(NamedTuple):
    """The outputs of a model that are its layers' scores."""

    caches: dict[int, str]  # by the output's position, the name of its layer's key cache
    window_input: int | None  # the position of score_aggregation_window


def detach_scores(model: ov.Model) -> tuple[ov.Model, Scores]:
    """The model without those outputs. Our op has none: a runtime asks the kernels for them."""
    inputs, caches, windows = [each.output(0) for each in model.get_parameters()], {}, set()
    for position, result in enumerate(model.get_results()):
        source = result.input_value(0)
        if kind_of(source) == EXTENSION and source.get_index() == 1:
            operands = source.get_node().input_values()
            caches[position] = port_name(operands[3])
            windows |= {each for each in operands[_SCORE_WINDOW:][:1] if 0 not in shape_of(each)}
    if len(windows) > 1 or any(each not in inputs for each in windows):
        raise ModelError("score_aggregation_window must be one input of the model, for all of its layers")
    if caches:
        model = model.clone()
        for result in [model.get_results()[position] for position in caches]:
            model.remove_result(result)
            result.input(0).replace_source_output(constant([], np.float32))  # or it would count as a reader
    return model, Scores(caches, inputs.index(windows.pop()) if windows else None)


class AdoptPagedAttention(ModelPass):
    def run_on_model(self, model: ov.Model) -> bool:
        kinds = {node.get_type_name() for node in model.get_ops()}
        if lacking := [kind for kind in _RECURRENT_TYPES if kind in kinds]:
            raise ModelError(
                f"the model uses {' and '.join(lacking)}, which pagedcl does not implement: "
                "give it the model as it was before OpenVINO's paged_attention_transformation"
            )
        nodes = [node for node in model.get_ordered_ops() if node.get_type_name() == EXTENSION]
        for node in nodes:
            _refuse_lacking_options(node)
        for node in nodes:
            replace(node.output(0), _adopted(node).output(0))
        return bool(nodes)


def _refuse_lacking_options(node: ov.Node) -> None:
    handled = (*range(_SCORE_WINDOW + 1), _SINKS, *_SETTINGS_OF_LACKING)
    used = [
        _LACKING_INPUTS.get(index, f"input {index}")
        for index, value in enumerate(node.input_values())
        if index not in handled and 0 not in shape_of(value)
    ]
    used += [
        _LACKING_OUTPUTS.get(index, f"output {index}")
        for index, value in enumerate(node.outputs())
        if index and value.get_target_inputs()
    ]
    if not node.get_attributes().get("write_kv_cache", True):
        used.append("write_kv_cache=false")
    if used:
        raise ModelError(f"{_title(node)} uses {', '.join(used)}, which pagedcl does not implement")


def _adopted(node: ov.Node) -> ov.Node:
    kv_heads = _kv_heads(node)
    query, key, value = (shape_of(port)[-1] for port in node.input_values()[:3])
    if min(query, key, value) < 1 or key % kv_heads or value % kv_heads or query % (key // kv_heads):
        raise ModelError(f"{_title(node)} does not have a query, key and value of fixed, whole heads")
    k_size = key // kv_heads
    scale, window = _constant(node, _SCALE, "scale"), _constant(node, _WINDOW, "sliding_window")
    return paged_attention(
        node.get_friendly_name(),
        node.input_values()[:_SHARED_INPUTS],
        alibi_slopes=_constant(node, _ALIBI, "alibi_slopes"),
        sinks=_constant(node, _SINKS, "sinks"),
        num_heads=query // k_size,
        num_kv_heads=kv_heads,
        k_head_size=k_size,
        v_head_size=value // kv_heads,
        scale=1 / math.sqrt(k_size) if scale is None else scale[0],
        sliding_window=0 if window is None else window[0],
    )


def _kv_heads(node: ov.Node) -> int:
    """From the note that OpenVINO's pass leaves, or else from a cache of [blocks, heads, ...]."""
    notes, cache = node.get_rt_info(), shape_of(node.input_value(3))
    heads = notes["num_k_heads"].astype(int) if "num_k_heads" in notes else cache[1] if len(cache) > 1 else 0
    if heads < 1:
        raise ModelError(f"{_title(node)} does not say how many heads its cache has")
    if "num_v_heads" in notes and notes["num_v_heads"].astype(int) != heads:
        raise ModelError(f"{_title(node)} has different numbers of key and value heads")
    return heads


def _constant(node: ov.Node, index: int, name: str) -> np.ndarray | None:
    """An input's elements, or None if it is empty or absent."""
    if index >= node.get_input_size():
        return None
    value = node.input_value(index)
    while kind_of(value) == "Broadcast" and value.get_partial_shape().is_dynamic:
        value = value.get_node().input_value(0)
    values = constant_value(value)
    if values is None:
        raise ModelError(
            f"{_title(node)} has a {name} that is not constant, which pagedcl does not implement"
        )
    return values.ravel() if values.size else None


def _title(node: ov.Node) -> str:
    return f"{EXTENSION} {node.get_friendly_name()!r}"
