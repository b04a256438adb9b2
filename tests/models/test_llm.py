"""`LLM` on real graphs, against OpenVINO's CPU plugin."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import openvino as ov
import pytest

import pagedcl
from pagedcl.config import Config
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from pagedcl.runtime.decoder import PagedDecoder
from tests.exports import VOCABULARY, model_path, unpack
from tests.models.examples import run_sample, sample
from tests.models.folders import SMOLLM2, config_of, tensors_of, write_checkpoint
from tests.subgraph.graphs import EXACT
from tests.unit.engine_machine import check_engine

F32 = {"INFERENCE_PRECISION_HINT": "f32", "OCL_CPU_FALLBACK": False}


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def reference(compiled, tokens):
    """Log-probabilities after each token, from one pass without a cache."""
    inputs = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    wanted = {port.any_name: inputs[port.any_name] for port in compiled.inputs}
    logits = compiled.create_infer_request().infer(wanted)["logits"][0].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "llama_onnx"])
def test_a_batch_under_pressure_matches_the_cpu_plugin(name):
    llm = pagedcl.LLM(unpack(name), config=F32, num_blocks=4, max_batched_tokens=16)
    oracle = ov.Core().compile_model(model_path(name.removesuffix("_onnx")), "CPU", EXACT)
    prompts = [prompt(length, seed=length) for length in (14, 1, 35)]
    for tokens, done in zip(prompts, llm.generate(prompts, 24, ignore_eos=True, logprobs=3), strict=True):
        expected = reference(oracle, tokens + done.token_ids)[len(tokens) - 1 : -1]
        assert done.token_ids == expected.argmax(1).tolist()
        for row, reported in zip(expected, done.logprobs, strict=True):
            # Unlike the IR, the ONNX export does not round RoPE's frequencies.
            assert reported.top == pytest.approx(
                {top: row[top] for top in reported.top}, abs=2e-2 if "onnx" in name else 1e-3
            )


@pytest.mark.parametrize(("name", "num_blocks"), [("llama", 5), ("gemma3_text", 4)])
def test_every_request_gets_its_solo_result(name, num_blocks):
    llm = pagedcl.LLM(unpack(name), config=F32, num_blocks=num_blocks, max_batched_tokens=16)
    check_engine(
        llm, pagedcl.LLM(unpack(name), config=F32, prefix_caching=False, max_batched_tokens=16), examples=8
    )
    assert llm.stats()["preemptions"] > 0


def five_windows_to_one(window, layers):
    config = config_of("qwen2") | {
        "num_hidden_layers": layers,
        "use_sliding_window": True,
        "sliding_window": window,
        "layer_types": ((["sliding_attention"] * 5 + ["full_attention"]) * 3)[:layers],
        "max_position_embeddings": 32_768,
    }
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(len(shape) == 1 and "norm" in name, 0.15, shape).astype(np.float32)
        for name, shape in LlamaConfig.parse(config).tensor_shapes().items()
    }
    return ModelSource.from_weights(config, weights)


def test_groups_of_several_layers_share_a_pool_and_match_the_cpu_plugin():
    source = five_windows_to_one(window=8, layers=13)  # six groups of two, and one of one
    llm = pagedcl.LLM(source, config=F32, num_blocks=3, max_batched_tokens=16)
    oracle, tokens = ov.Core().compile_model(source.graph, "CPU", EXACT), prompt(90)
    for prompts, cached in ([tokens[:70]], 0), ([tokens, prompt(20, 1)], 64):
        answers = llm.generate(prompts, 9, ignore_eos=True, n=2)
        assert answers[0].cached_tokens == cached
        for done in answers:
            expected = reference(oracle, prompts[done.index] + done.token_ids)[-10:-1]
            assert done.token_ids == expected.argmax(1).tolist()


@pytest.mark.parametrize("tokens", [8192, pytest.param(32_768, marks=pytest.mark.gpu)])
def test_a_long_sequence_takes_a_quarter_of_the_cache_that_whole_layers_would(tokens):
    source, token_bytes = five_windows_to_one(window=tokens // 32, layers=6), 6 * 2 * 32 * 4
    quarter = tokens * token_bytes // 4
    llm = pagedcl.LLM(source, config=F32, cache_bytes=quarter - 1, max_batched_tokens=tokens // 128)
    [done] = llm.generate(prompt(tokens - 8), 8, ignore_eos=True)
    assert (len(done.token_ids), llm.stats()["preemptions"]) == (8, 0)
    if llm.device.caps.shares_host_memory:
        whole_context = pagedcl.LLM(five_windows_to_one(window=1024, layers=6), config=F32)
        assert whole_context.stats()["cache_bytes"] < 32_768 * token_bytes // 4


def test_a_request_whose_keys_are_not_finite_spoils_no_later_one(tmp_path):
    tensors = tensors_of("llama")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["model.embed_tokens.weight"][9] = np.nan
    llm = pagedcl.LLM(write_checkpoint(tmp_path, config_of("llama"), tensors), config=F32, num_blocks=1)
    [expected] = llm.generate([5, 6, 7], 4)
    with pytest.raises(pagedcl.ModelError, match="not finite"):
        llm.generate([9] * 15, 1)
    assert llm.generate([5, 6, 7], 4) == [expected]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_checkpoint_and_its_export_lower_to_the_same_launches(device, tmp_path, family):
    def launches(folder):
        source = load_model(folder)
        decoder = PagedDecoder(source.graph, device, Config.parse(F32))
        decoder.resize_cache(4)
        return [
            (launch.name, launch.program.int_ptr, launch.global_size, launch.local_size)
            for sizes in [(1, 1, 1), (16, 1, 1)]
            for launch in decoder.launches(*sizes)
        ]

    built = launches(write_checkpoint(tmp_path, config_of(family), tensors_of(family)))
    assert built == launches(unpack(family))
    assert len(built) > 8


def test_a_long_prompt_needs_no_more_memory_than_a_short_one(device):
    llm = pagedcl.LLM(
        unpack("mistral"), config=F32, num_blocks=40, max_batched_tokens=256, context_limit=50_000
    )
    with mock.patch.object(device, "allocate", wraps=device.allocate) as allocate:
        [done] = llm.generate(prompt(40_000), 1)
    assert (done.prompt_tokens, done.finish_reason) == (40_000, "length")
    assert (
        sum(call.args[0] for call in allocate.call_args_list) < 40_000 * VOCABULARY
    )  # a byte for each logit


def test_device_memory_stays_flat(device):
    llm = pagedcl.LLM(unpack("llama"), config=F32, num_blocks=32, max_batched_tokens=16)
    prompts = np.random.default_rng(0).integers(VOCABULARY, size=(10_000, 2))
    llm.generate(prompts[:80], 1)
    with mock.patch.object(device, "allocate", wraps=device.allocate) as allocate:
        llm.generate(prompts, 1)
    assert not allocate.called


def test_a_model_that_cannot_fit_is_refused_with_the_sizes(device):
    with (
        mock.patch.object(device, "caps", replace(device.caps, global_memory=100 * 1024)),
        pytest.raises(pagedcl.CapacityError, match=r"weights need 180,224 bytes; .* has 102,400"),
    ):
        pagedcl.LLM(unpack("llama"), device, F32)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_weights_leave_the_hosts_memory_as_they_are_loaded(tmp_path, kind, monkeypatch):
    for threshold in "_SMALLEST_WEIGHT", "_BYTES_BETWEEN_DROPS":  # which this model is too small to reach
        monkeypatch.setattr(f"pagedcl.runtime.host_pages.{threshold}", 1)
    if kind == "checkpoint":
        write_checkpoint(tmp_path, config_of("llama"), tensors_of("llama"))
    else:
        shutil.copytree(unpack("llama"), tmp_path, dirs_exist_ok=True)
    resident = []

    def measure(done, total):
        mappings = Path("/proc/self/smaps").read_text()
        resident.extend(re.findall(re.escape(str(tmp_path)) + r".*?Rss: +(\d+)", mappings, re.DOTALL))

    pagedcl.LLM(tmp_path, config=F32, num_blocks=1, progress=measure)
    assert len(resident) > 8 and set(resident) == {"0"}


def test_a_table_of_positions_limits_the_context():
    with pytest.raises(pagedcl.InputError, match="10,000 tokens cannot be met; the model's context is 512"):
        pagedcl.LLM(unpack("gpt2"), config=F32, context_limit=10_000)
    llm = pagedcl.LLM(unpack("gpt2"), config=F32)
    with pytest.raises(pagedcl.CapacityError, match="context is 512"):
        llm.generate(prompt(513))


@pytest.mark.hub
def test_the_sample(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate.py"])
    run_sample(sample("generate.py"))
    japan, counting, france = capsys.readouterr().out.splitlines()[:3]
    assert "Tokyo" in japan and "five" in counting and "Paris" in france


def first_answer(model, folder):
    """The README's command in a process of its own, in which torch cannot be imported."""
    program = "import sys; sys.modules['torch'] = None; from pagedcl.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "generate", model, "What is the capital of France?"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert "tokens/s" in process.stderr
    return process.stdout


@pytest.mark.hub
def test_a_checkpoint_from_the_hub_answers(tmp_path):
    assert first_answer(SMOLLM2, tmp_path).startswith("The capital of France is Paris.")


@pytest.mark.export
@pytest.mark.parametrize("weights", ["fp16", "int8", "int4"])
def test_a_trained_export_answers(tmp_path, weights):
    assert "Paris" in first_answer(str(Path(os.environ["PAGEDCL_EXPORTS"], f"smollm2-{weights}")), tmp_path)
