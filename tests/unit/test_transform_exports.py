"""Real exports are paged and fused, and still compute what the CPU plugin does."""

import gc
import os
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino._offline_transformations import (
    paged_attention_transformation,
    stateful_to_stateless_transformation,
)

import pagedcl
from pagedcl.transformations import fuse, page_attention, select_logit_rows
from pagedcl.transformations.graph import upstream
from tests.exports import NAMES, model_path
from tests.oracle import kinds
from tests.subgraph.graphs import oracle, step_inputs
from tests.unit.paged_reference import assert_matches_original, run

WINDOWS = {
    "mistral": [8, 8],
    "starcoder2": [8, 8],
    "gemma2": [8, 0],
    "gemma3_text": [8, 0],
    "gpt_oss": [8, 0],
}
ENDS_AT_512 = ("gpt2", "gpt2_onnx", "gptj", "mpt", "opt", "xglm")


def read(name):
    return ov.Core().read_model(model_path(name))


@pytest.mark.parametrize("name", NAMES)
def test_export_is_paged_and_gives_the_same_logits(name):
    model = read(name)
    rewrite = page_attention(model)
    assert rewrite.reason is None
    assert [layer.sliding_window for layer in rewrite.layers] == WINDOWS.get(name, [0, 0])
    assert {layer.alibi for layer in rewrite.layers} == {name in ("bloom", "mpt")}
    assert {layer.sinks for layer in rewrite.layers} == {name == "gpt_oss"}
    assert (rewrite.context_limit == 512) if name in ENDS_AT_512 else (rewrite.context_limit >= 65536)

    select_logit_rows(rewrite.model)
    fuse(rewrite.model)
    assert_matches_original(model, rewrite, last_rows_only=True)


@pytest.mark.parametrize("name", ["llama", "qwen2", "llama_int8", "llama_int4", "llama_onnx", "gemma"])
def test_a_layer_fuses_into_four_linears_and_two_ropes(name):
    paged = page_attention(read(name)).model
    fuse(paged)
    counts = kinds(paged)
    assert (counts["Linear"], counts["RoPE"], counts["PagedAttention"]) == (2 * 4 + 1, 2 * 2, 2)
    assert not counts.keys() & {"RMSNorm", "ReduceMean", "Add", "Swish", "Gelu", "Slice", "Softmax"}
    assert counts["Transpose"] == 1  # of the angles, once for all layers


@pytest.mark.parametrize(
    "name", ["falcon", "gpt_neox", "gptj", "gpt_oss", "phi", "phi3", "qwen3", "deepseek_v3"]
)
def test_every_spelling_of_rope_and_rms_norm_is_fused(name):
    paged = page_attention(read(name)).model
    fuse(paged)
    assert kinds(paged)["RoPE"] >= 2
    assert "ReduceMean" not in kinds(paged)


@pytest.mark.parametrize(("name", "fused"), [("llama_onnx", "ScaledDotProductAttention"), ("llama", "RoPE")])
def test_fusing_a_model_that_is_not_paged(name, fused):
    model = read(name)
    if model.get_variables():
        stateful_to_stateless_transformation(model)
    inputs = step_inputs(model, np.random.default_rng(0), np.ones((2, 9), np.int64), new=5)
    for port in model.inputs:
        inputs.setdefault(port.any_name, np.random.default_rng(1).standard_normal((2, 2, 4, 16), np.float32))
    expected = oracle(model).infer(inputs)
    fuse(model)
    assert kinds(model)[fused] >= 2 and kinds(model)["Linear"] == 2 * 4 + 1
    for index, got in enumerate(run(model, inputs)):
        np.testing.assert_allclose(got, expected[index], atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "llama_int4"])
def test_weights_are_not_copied(name):
    model = read(name)
    stored = {node.data.ctypes.data for node in model.get_ops() if node.get_type_name() == "Constant"}
    paged = page_attention(model).model
    fuse(paged)
    matrices = [
        matrix for node in paged.get_ops() if node.get_type_name() == "Linear" for matrix in node.matrices
    ]
    assert len(matrices) == 15
    assert {matrix.values.ctypes.data for matrix in matrices} <= stored


@pytest.mark.parametrize("name", ["llama", "bloom", "gpt_oss", "deepseek_v3"])
def test_openvinos_paged_model_is_adopted(name):
    model = read(name)
    inputs = step_inputs(model, np.random.default_rng(0), np.ones((1, 12), np.int64), new=12)
    expected = oracle(model).infer(inputs)["logits"][0]
    paged_attention_transformation(model)
    rewrite = page_attention(model)
    assert rewrite.paged and kinds(model)["PagedAttentionExtension"] == 2
    assert [port.any_name for port in rewrite.model.inputs] == [port.any_name for port in model.inputs]

    fuse(rewrite.model)
    flat = {
        "input_ids": inputs["input_ids"][0],
        "position_ids": np.arange(12),
        "max_context_len": np.int32(12),
    }
    flat |= {"past_lens": [0], "subsequence_begins": [0, 12]}
    flat |= {f"{part}_cache.{layer}": [[]] for part in ("key", "value") for layer in (0, 1)}
    np.testing.assert_allclose(run(rewrite.model, flat)[0][:, 0], expected, atol=1e-3)


def test_an_option_of_openvinos_node_that_we_lack_is_refused_by_name():
    model = read("llama")
    paged_attention_transformation(model, use_score_outputs=True, allow_cache_rotation=True)
    with pytest.raises(pagedcl.ModelError, match=r"rotation_deltas.*the scores output"):
        page_attention(model)


@pytest.mark.export
@pytest.mark.parametrize("weights", ["fp16", "int8", "int4"])
def test_smollm2_is_paged_and_fused(weights):
    model = ov.Core().read_model(
        Path(os.environ["PAGEDCL_EXPORTS"], f"smollm2-{weights}", "openvino_model.xml")
    )
    rewrite = page_attention(model)
    assert [(layer.num_heads, layer.num_kv_heads, layer.reason) for layer in rewrite.layers] == [
        (9, 3, None)
    ] * 30
    fuse(rewrite.model)
    counts = kinds(rewrite.model)
    assert (counts["Linear"], counts["RoPE"], counts["MatMul"]) == (30 * 4 + 1, 30 * 2, 1)


@pytest.mark.parametrize("name", ["mpt", "gpt2"])  # their probes fail somewhere, at the end of the context
def test_no_replaced_node_waits_for_the_collector(name):
    model = ov.Core().read_model(model_path(name))
    gc.disable()
    try:
        nodes = page_attention(model).model.get_ops()
        readers = {
            t.get_node().get_instance_id() for n in nodes for o in n.outputs() for t in o.get_target_inputs()
        }
    finally:
        gc.enable()
    assert readers <= {node.get_instance_id() for node in nodes}


@pytest.mark.parametrize(
    "change", ["softmax over the tokens", "another token's row", "another token's weight"]
)
def test_an_expert_that_mixes_its_tokens_is_not_paged(change):
    model = read("deepseek_v3_moe")
    total = next(node for node in model.get_ordered_ops() if node.get_attributes().get("reduction") == "sum")
    updates = total.input_value(2)
    if change == "softmax over the tokens":
        total.set_argument(2, ops.softmax(updates, 0).output(0))
    else:
        source = updates.get_node().input_value(0).get_node().input_value(int("weight" in change))
        gather = next(node for node in list(upstream([source]))[::-1] if node.get_type_name() == "Gather")
        gather.set_argument(1, ops.divide(gather.input_value(1), np.int32(2)).output(0))
    assert "NonZero" in page_attention(model).reason
