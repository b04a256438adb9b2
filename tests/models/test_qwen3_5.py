"""Qwen3.5 checkpoints. test_like_transformers.py checks the graph that is built; here it is paged and run."""

import pytest

import pagedcl
from benchmarks.model import SHAPES
from benchmarks.random_weights import random_weights
from pagedcl.config import Config
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from pagedcl.runtime.decoder import PagedDecoder
from tests.models.folders import with_vision_tower, write_checkpoint
from tests.oracle import conversation, count_nodes, on_cpu, on_device, relative_error

CONFIG = SHAPES["tiny-qwen3.5"] | {"num_hidden_layers": 4}
TENSORS = random_weights(LlamaConfig.parse(CONFIG).tensor_shapes())


def test_a_published_checkpoint_is_paged_and_holds_a_conversation(tmp_path):
    source = load_model(write_checkpoint(tmp_path, *with_vision_tower(CONFIG, TENSORS), shards=2))
    assert source.trained_context == 262_144 and source.eos_token_ids == {5}
    ours, theirs = on_device(source.graph), on_cpu(source.graph)
    assert count_nodes(ours.get_runtime_model(), "GatedDeltaRule") == 2
    logits = (conversation(model.create_infer_request(), CONFIG["vocab_size"]) for model in (ours, theirs))
    assert relative_error(*logits) < 5e-3


def test_a_recurrent_and_an_attention_layer_are_few_launches(device):
    source = ModelSource.from_weights(CONFIG, TENSORS)
    launches = PagedDecoder(source.graph, device, Config(precision="f32")).launches(1, 1, 1)
    starts = [number for number, launch in enumerate(launches) if launch.name == "paged_attention"]
    assert starts[1] - starts[0] <= 8 + 9


@pytest.mark.parametrize(
    ("outer", "inner", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({"architectures": ["Qwen3_5ForSequenceClassification"]}, {}, "architectures"),
        ({"hidden_size": 32}, {}, "hidden_size to 32"),
        ({}, {"model_type": "qwen3"}, "text_config.model_type"),
        ({}, {"attn_output_gate": False}, "attn_output_gate"),
        ({}, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({}, {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({}, {"full_attention_interval": 5}, "no full_attention"),
        ({}, {"linear_num_key_heads": 3}, "must divide"),
        ({}, {"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
        (
            {},
            {"linear_conv_kernel_dim": 3},
            r"language_model.layers.0.linear_attn.conv1d.weight has the shape",
        ),
        ({}, {"num_hidden_layers": 2}, "has a tensor model.language_model.layers.2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(outer, inner, cause):
    config, tensors = with_vision_tower(CONFIG, TENSORS)
    with pytest.raises(pagedcl.ModelError, match=cause) as refusal:
        ModelSource.from_weights(config | outer | {"text_config": config["text_config"] | inner}, tensors)
    assert ("export" in str(refusal.value)) == (cause == "quantization_config")  # the others would fail too
