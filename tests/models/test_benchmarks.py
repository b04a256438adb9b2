"""The benchmarks report their figures, and the one of whole models notices wrong tokens."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import pagedcl
from benchmarks import model as benchmark
from benchmarks import model_experts, perplexity, planner, schema
from benchmarks.model_checks import Generated, cpu_plugin_reference
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from tests.exports import unpack
from tests.models.folders import write_chat_model
from tests.oracle import on_cpu

SIZES = ["--cached=16", "--prefill=16", "--new-tokens=4", "--repeats=1", "--batch=2", "--mixed=3"]


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        status = benchmark.main([*map(str, arguments), *SIZES, "--json", str(tmp_path / "out.json")])
        return status, json.loads((tmp_path / "out.json").read_text())["results"]

    return run


@pytest.fixture
def vllm(monkeypatch):
    """A stand-in takes vLLM's place, and shows what it is asked for."""
    configs, asked = [], []

    def load(folder, **_):
        configs.append(json.loads(Path(folder, "config.json").read_text()))
        return SimpleNamespace(generate=generate)

    def generate(prompts, settings, **_):
        pairs = zip(prompts, settings, strict=True)
        asked.append([(len(prompt["prompt_token_ids"]), each["max_tokens"]) for prompt, each in pairs])

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=load, SamplingParams=dict))
    monkeypatch.setattr(benchmark, "find_spec", lambda name: name == "vllm")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return SimpleNamespace(configs=configs, asked=asked)


def wrong_rows(result):
    return {name for name, verdict in result["checks"].items() if verdict["worst_gap"] > 0.1}


def test_a_peer_that_fails_costs_us_no_row_and_no_check(run, monkeypatch):
    def fail(*_):
        yield "decode tokens/s", 1
        raise RuntimeError("no luck")

    monkeypatch.setattr(benchmark, "measure_genai", fail)
    status, [result] = run(unpack("llama"))
    assert status == 0 and result["peer"] == {"decode tokens/s": 1}
    assert {"decode tokens/s", "prefill ms", "batch 2 tokens/s", "mixed first token p99 ms"} < {
        *result["ours"]
    }
    assert min(result["ours"].values()) > 0
    checked = {name: verdict["sequences"] for name, verdict in result["checks"].items()}
    assert checked == {"decode": 1, "prefill": 1, "batch 2": 2, "mixed": 3}


def test_a_batch_whose_answers_are_swapped_is_wrong(run, monkeypatch):
    generate = pagedcl.LLM.generate

    def swapped(*arguments, **options):
        answers = generate(*arguments, **options)
        return [replace(done, index=index) for index, done in enumerate(reversed(answers))]

    monkeypatch.setattr(pagedcl.LLM, "generate", swapped)
    status, [result] = run(unpack("llama"), "--no-peer")
    assert status == 1 and wrong_rows(result) == {"batch 2"}


def test_nibbles_in_the_wrong_order_are_wrong(run, monkeypatch):
    measure = benchmark.measure

    def misread(weight):
        packed = getattr(weight, "bits", 16) == 4
        return replace(weight, values=weight.values << 4 | weight.values >> 4) if packed else weight

    def measure_misread(result, source, *arguments):
        weights = {name: misread(weight) for name, weight in source.weights.items()}
        return measure(result, ModelSource.from_weights(source.config, weights), *arguments)

    monkeypatch.setattr(benchmark, "measure", measure_misread)
    status, [f16, int4] = run("tiny", "--int4", "--no-peer")
    assert status == 1 and not wrong_rows(f16) and "batch 2" in wrong_rows(int4)


def test_the_perplexity_is_the_cpu_plugins(tmp_path, monkeypatch, capsys):
    source = load_model(write_chat_model(tmp_path))
    monkeypatch.setattr(perplexity, "KV_TYPES", ["f32"])
    monkeypatch.setattr("sys.argv", ["perplexity", str(tmp_path), "--tokens=16"])
    perplexity.main()
    windows = [source.tokenizer.encode(perplexity.topics[topic])[:16] for topic in perplexity.TOPICS]
    expected = perplexity.perplexity(on_cpu(source.graph).create_infer_request(), windows)
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, rel=1e-3)


def test_the_planners_table(capsys):
    planner.main()
    assert len(re.findall(r"\| decode.* \| [\d,]+ \| [\d,]+ \| [\d.]+ \|", capsys.readouterr().out)) == 2


def test_a_shape_with_experts_is_checked_in_numpy(run, monkeypatch):
    monkeypatch.setattr(model_experts, "BATCH", 16)
    monkeypatch.setattr(benchmark, "BATCH", 16)
    status, [result] = run("tiny-experts", "--no-peer")
    assert status == 0 and len(result["checks"]) == 4
    assert result["ours"]["% of experts in 16 tokens"] > 50


def test_a_shape_with_recurrent_layers_is_checked_and_given_to_vllm_as_it_is_published(run, vllm):
    status, [result] = run("tiny-qwen3.5")
    assert status == 0 and len(result["checks"]) == 4 and len(result["peer"]) == 6
    [config] = vllm.configs
    assert LlamaConfig.parse(config) == LlamaConfig.parse(benchmark.SHAPES["tiny-qwen3.5"])
    assert config["model_type"] == "qwen3_5" and [(17, 5)] * 2 in vllm.asked


@pytest.mark.parametrize("bits", [4, 16])
def test_the_numpy_reference_is_the_cpu_plugins(bits):
    source, sequence = benchmark.open_source("tiny-experts", bits), Generated([5, 9, 70, 3], [8, 1, 100])
    gaps = model_experts.ExpertsReference(source)(sequence)
    assert gaps == pytest.approx(cpu_plugin_reference(source)(sequence), abs=2e-3) and gaps.min() > 0.1


def test_vllm_is_the_peer_where_it_is_installed(run, vllm):
    status, results = run("tiny", "--int4", "--check-seconds=0")
    assert status == 0 and [each.get("quantization_config", {}).get("bits") for each in vllm.configs] == [
        None,
        4,
    ]
    assert all(len(each["peer"]) == 6 and each["peer"].keys() < each["ours"].keys() for each in results)
    assert [(16, 1)] in vllm.asked and [(17, 4)] * 2 in vllm.asked


def test_decode_under_a_schema(capsys):
    assert schema.main(["tiny", "--cached=16", "--new-tokens=60", "--repeats=0"]) == 0
    assert len(re.findall(r"tokens/s; costs -?[\d.]+%", capsys.readouterr().out)) == 2
    record = '{"name": "a", "age": 3, "role": "guest"}'
    assert schema.fits("records", f"[{record}, {record[:20]}") and schema.fits("strings", '["a","b')
    assert not schema.fits("records", f"[{record.replace('3', '300')}") and not schema.fits(
        "strings", '["a", 1'
    )
