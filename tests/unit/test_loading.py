"""Finding models, and building checkpoints into graphs. Graphs run on OpenVINO's CPU plugin here."""

import json
import math
import shutil
import warnings

import ml_dtypes
import numpy as np
import openvino as ov
import pytest
from safetensors.numpy import save_file

import pagedcl
from benchmarks.random_weights import random_weights
from pagedcl.engine.defaults import default_options
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from tests.exports import model_path, unpack
from tests.models.folders import (
    config_of,
    edit_json,
    tensors_of,
    write_checkpoint,
    write_json,
    write_tokenizer,
)
from tests.subgraph.graphs import EXACT


def logits(model):
    """A left-padded prefill, then a decode step that swaps the two beams."""
    request = ov.Core().compile_model(model, "CPU", EXACT).create_infer_request()
    ids = np.random.default_rng(0).integers(128, size=(2, 21))
    mask = (np.arange(21) >= [[0], [3]]).astype(np.int64)
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    results = []
    for new, beams in (slice(0, 20), [0, 1]), (slice(20, 21), [1, 0]):
        inputs = {
            "input_ids": ids[:, new],
            "attention_mask": mask[beams, : new.stop],
            "position_ids": positions[beams, new],
            "beam_idx": np.array(beams, np.int32),
        }
        results.append(request.infer(inputs)["logits"][mask[beams, new] == 1])
    return np.concatenate(results)


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "a modèle [1]", config_of("llama"), tensors_of("llama"))


@pytest.mark.parametrize(
    ("family", "dtype", "shards"),
    [
        ("llama", np.float16, 1),
        ("mistral", np.float32, 1),
        ("qwen2", ml_dtypes.bfloat16, 1),
        ("qwen3", np.float16, 3),
    ],
)
def test_a_checkpoint_computes_what_its_export_does(tmp_path, family, dtype, shards):
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors_of(family).items()}
    source = load_model(write_checkpoint(tmp_path, config_of(family), tensors, shards))
    expected = logits(model_path(family))
    # An export rounds RoPE's frequencies to f16.
    np.testing.assert_allclose(logits(source.graph), expected, atol=2e-3 * np.abs(expected).max())


def test_weights_are_shared_and_a_tied_head_is_the_embedding():
    config = config_of("llama") | {"tie_word_embeddings": True}
    tensors = tensors_of("llama")
    del tensors["lm_head.weight"]
    tied = ModelSource.from_weights(config, tensors)
    constants = {node.get_friendly_name(): node for node in tied.graph.get_ops()}
    for name in LlamaConfig.parse(config).tensor_shapes():
        assert np.shares_memory(constants[name].data, tensors[name])
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    untied = ModelSource.from_weights(config_of("llama"), tensors | head)
    np.testing.assert_allclose(logits(tied.graph), logits(untied.graph), atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_random_weights_give_logits_of_a_usual_size(bits):
    config = config_of("llama") | {"attention_bias": True, "mlp_bias": True}
    source = ModelSource.from_weights(config, random_weights(LlamaConfig.parse(config).tensor_shapes(), bits))
    assert 0.7 < logits(source.graph).std() < 1.4


def test_rope_scaling_in_both_spellings():
    def frequencies(**options):
        return LlamaConfig.parse(config_of("llama") | {"rope_parameters": None} | options).frequencies

    plain = [500 ** (-pair / 8) for pair in range(8)]
    assert frequencies(rope_theta=500) == pytest.approx(plain)
    assert frequencies(rope_theta=500, rope_scaling={"type": "linear", "factor": 4}) == pytest.approx(
        np.divide(plain, 4)
    )

    def llama3(frequency):
        wavelength = 2 * math.pi / frequency
        if not 64 / 4 <= wavelength <= 64 / 1:
            return frequency / 8 if wavelength > 64 else frequency
        smooth = (64 / wavelength - 1) / (4 - 1)
        return (1 - smooth) * frequency / 8 + smooth * frequency

    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 64
    expected = pytest.approx([llama3(frequency) for frequency in plain])
    assert frequencies(rope_theta=500, rope_scaling=scaling) == expected
    assert frequencies(rope_parameters=scaling | {"rope_theta": 500}) == expected


@pytest.mark.parametrize(
    ("family", "options", "windows"),
    [
        ("mistral", {"sliding_window": None}, (0, 0)),
        ("qwen2", {"sliding_window": 8, "layer_types": None, "max_window_layers": 1}, (0, 0)),
        (
            "qwen2",
            {"sliding_window": 8, "layer_types": None, "max_window_layers": 1, "use_sliding_window": True},
            (0, 8),
        ),
        (
            "qwen3",
            {
                "sliding_window": 8,
                "use_sliding_window": True,
                "layer_types": ["sliding_attention", "full_attention"],
            },
            (8, 0),
        ),
    ],
)
def test_windows(family, options, windows):
    assert LlamaConfig.parse(config_of(family) | options).windows == windows


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.rope_type to 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": "many"}}, "rope_scaling.beta_fast"),
        ({"rope_parameters": {"rope_theta": 1e4, "mrope_section": [1]}}, "rope_parameters.mrope_section"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 96}, r"gate_proj.weight has the shape \(128, 64\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor model.layers.1"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, options, cause):
    write_json(checkpoint / "config.json", config_of("llama") | options)
    with pytest.raises(pagedcl.ModelError, match=cause):
        load_model(checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(checkpoint, encoding):
    (checkpoint / "config.json").write_text(
        json.dumps(config_of("llama"), indent=1), encoding, newline="\r\n"
    )
    assert load_model(str(checkpoint)).trained_context == 512


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda content: content[:-9], "damaged or incomplete"),
        ("model.safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1", "damaged"),
        ("model.safetensors", lambda content: b"", "cannot be read"),
        ("model.safetensors", None, "holds no model"),
        ("config.json", lambda content: content[:-9], "not valid JSON"),
        ("config.json", lambda content: b"[]", "JSON object"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", lambda content: b"{}", "not a tokenizer"),
    ],
)
def test_damaged_files_are_named(checkpoint, file, damage, cause):
    path = write_tokenizer(checkpoint) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(pagedcl.ModelError, match=cause):
        load_model(checkpoint)


def test_a_truncated_export_is_named(tmp_path):
    weights = shutil.copytree(unpack("llama"), tmp_path / "export") / "openvino_model.bin"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(pagedcl.ModelError, match=r"openvino_model\.bin is truncated"):
        load_model(weights.parent)


def test_shards_must_be_in_the_folder(tmp_path):
    folder = write_checkpoint(tmp_path, config_of("llama"), tensors_of("llama"), shards=2)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(pagedcl.ModelError, match=r"model-1\.safetensors cannot be read"):
        load_model(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"x": "../model-0.safetensors"}})
    with pytest.raises(pagedcl.ModelError, match="not a file in its folder"):
        load_model(folder)


def test_a_stored_head_is_used_whatever_the_config_says():
    tensors, tied = tensors_of("llama"), config_of("llama") | {"tie_word_embeddings": True}
    untied = logits(ModelSource.from_weights(config_of("llama"), tensors).graph)
    np.testing.assert_array_equal(logits(ModelSource.from_weights(tied, tensors).graph), untied)

    head = tensors["lm_head.weight"]
    twice = ModelSource.from_weights(tied, tensors | {"model.embed_tokens.weight": head.copy()})
    assert "lm_head.weight" not in [node.get_friendly_name() for node in twice.graph.get_ops()]
    del tensors["model.embed_tokens.weight"]
    np.testing.assert_array_equal(logits(ModelSource.from_weights(tied, tensors).graph), logits(twice.graph))


def test_shards_must_agree_on_a_tensor(tmp_path):
    tensors = tensors_of("llama")
    folder = write_checkpoint(tmp_path, config_of("llama"), tensors, shards=2)
    save_file(
        tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2}, folder / "model-0.safetensors"
    )
    save_file(tensors, folder / "model-1.safetensors")
    with pytest.raises(pagedcl.ModelError, match=r"different values of model\.norm\.weight"):
        load_model(folder)


def test_an_adapter_is_never_passed_over(checkpoint, tmp_path):
    export = shutil.copytree(unpack("llama"), tmp_path / "export")
    for folder in checkpoint, export, tmp_path:
        write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    for folder in checkpoint, tmp_path:
        with pytest.raises(pagedcl.ModelError, match=r"adapter_config\.json belongs to an adapter"):
            load_model(folder)
    with pytest.warns(UserWarning, match="adapter_config.json is not applied"):
        load_model(export)


@pytest.mark.parametrize(
    "name",
    [
        "openvino_model.xml",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
    ],
)
def test_a_dangling_link_is_a_lost_file(checkpoint, name):
    link = write_tokenizer(checkpoint) / name
    link.unlink(missing_ok=True)
    link.symlink_to("gone")
    with pytest.raises(pagedcl.ModelError, match=name):
        load_model(checkpoint)


@pytest.mark.parametrize(
    ("family", "kv_heads"), [("llama", 64), ("mistral", 8), ("qwen2", 32), ("qwen3", 32)]
)
def test_an_absent_option_is_the_familys_default_and_null_is_not(family, kv_heads):
    config = {"model_type": family, "num_attention_heads": 64}
    assert LlamaConfig.parse(config).kv_heads == kv_heads
    assert LlamaConfig.parse(config | {"num_key_value_heads": None}).kv_heads == 64


def test_numbers_written_as_floats(tmp_path):
    config = config_of("qwen2") | {"max_window_layers": 1}
    config = {name: float(value) if type(value) is int else value for name, value in config.items()}
    write_checkpoint(tmp_path, config, tensors_of("qwen2"))
    write_json(
        tmp_path / "generation_config.json", {"eos_token_id": [5.0], "top_k": 4.0, "max_new_tokens": 9.0}
    )
    source = load_model(tmp_path)
    options = default_options(source.generation_config)
    assert (source.trained_context, source.eos_token_ids, options.top_k, options.max_new_tokens) == (
        512,
        {5},
        4,
        9,
    )


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "max_position_embeddings", "512"),
        ("config.json", "is_causal", False),
        ("generation_config.json", "eos_token_id", "</s>"),
        ("generation_config.json", "do_sample", "false"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(checkpoint, file, name, value):
    write_json(checkpoint / "generation_config.json", {})
    edit_json(checkpoint / file, **{name: value})
    with pytest.raises(pagedcl.ModelError, match=name):
        source = load_model(checkpoint)
        default_options(source.generation_config), source.eos_token_ids


def test_the_settings_of_a_nested_text_config(tmp_path):
    folder = shutil.copytree(unpack("llama"), tmp_path / "export", ignore=shutil.ignore_patterns("*.json"))
    write_json(folder / "config.json", {"text_config": {"max_position_embeddings": 99, "eos_token_id": 4}})
    source = load_model(folder)
    assert (source.trained_context, source.eos_token_ids) == (99, {4})


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"no_repeat_ngram_size": 3, "num_beams": 4, "suppress_tokens": [1]}, 3),
        ({"typical_p": 0.5, "do_sample": True}, 1),
        ({"max_length": 100}, 1),
        ({"typical_p": 0.5, "no_repeat_ngram_size": 0, "num_beams": 1.0, "bad_words_ids": []}, 0),
        ({"max_length": 512, "length_penalty": 2.0, "cache_implementation": "hybrid"}, 0),
    ],
)
def test_one_warning_names_the_generation_settings_that_would_change_the_text(
    checkpoint, file, settings, named
):
    write_json(checkpoint / file, (config_of("llama") if file == "config.json" else {}) | settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        default_options(load_model(checkpoint).generation_config)
    assert len(caught) == min(named, 1)
    assert [name for name in settings if caught and name in str(caught[0].message)] == list(settings)[:named]
