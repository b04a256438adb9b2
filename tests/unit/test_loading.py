"""Finding models, and building checkpoints into graphs. Graphs run on OpenVINO's CPU plugin here."""

import json
import math
import shutil
from unittest import mock

import ml_dtypes
import numpy as np
import openvino as ov
import pytest

import pagedcl
from benchmarks.random_weights import random_weights
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from tests.exports import model_path, unpack
from tests.models.folders import config_of, tensors_of, write_checkpoint, write_json, write_tokenizer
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
    source.files.drop_pages()
    expected = logits(model_path(family))
    # An export rounds RoPE's frequencies to f16.
    np.testing.assert_allclose(logits(source.graph), expected, atol=2e-3 * np.abs(expected).max())


def test_weights_are_shared_and_a_tied_head_is_the_embedding():
    config = config_of("llama") | {"tie_word_embeddings": True}
    tensors = tensors_of("llama")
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
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling.rope_type to 'yarn'"),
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with one repository, whose files the test puts into `hub.folder`."""
    import huggingface_hub

    root = tmp_path / "cache" / "models--someone--tiny"
    snapshot, folder = root / "snapshots" / "abc", tmp_path / "repository"

    def download(repository, allow_patterns):
        if repository != "someone/tiny":
            raise OSError("404")
        for each in snapshot, root / "refs":
            each.mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text("abc")
        for name in allow_patterns:
            if (folder / name).exists():
                shutil.copy(folder / name, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=download))
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _: [path.name for path in folder.iterdir()]
    )
    return mock.Mock(folder=folder, snapshot=snapshot, download=huggingface_hub.snapshot_download)


def test_only_one_form_of_a_model_is_downloaded_and_only_once(hub):
    write_tokenizer(write_checkpoint(hub.folder, config_of("llama"), tensors_of("llama")))
    shutil.copytree(unpack("llama"), hub.folder, dirs_exist_ok=True)
    assert load_model("someone/tiny").eos_token_ids == {2}
    assert not (hub.snapshot / "model.safetensors").exists()
    hub.download.reset_mock()
    load_model("someone/tiny")
    assert not hub.download.called
    (hub.snapshot / "openvino_model.bin").unlink()
    load_model("someone/tiny")
    assert (hub.snapshot / "openvino_model.bin").exists()


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_downloaded(hub):
    write_checkpoint(hub.folder, config_of("gpt2"), tensors_of("llama"))
    with pytest.raises(pagedcl.ModelError, match="optimum-cli export"):
        load_model("someone/tiny")
    assert not (hub.snapshot / "model.safetensors").exists()


def test_a_wrong_name_says_where_it_was_looked_for(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exports").mkdir()
    for path in "exports/typo", "./typo", "typo.xml", tmp_path / "typo", "a prompt " * 99, "x" * 300 + "/y":
        with pytest.raises(pagedcl.ModelError, match="no folder or file"):
            load_model(path)
    assert not hub.download.called
    with pytest.raises(pagedcl.ModelError, match="hub did not supply it: 404"):
        load_model("someone/else")
    with pytest.raises(pagedcl.InputError):
        load_model(None)
