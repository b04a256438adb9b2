"""The custom ops' sample and benchmark, and what version 0.2.0 saved.

custom_ops_0_2.tar.xz has that version's `pagedcl transform --custom-ops` for the tiny llama, and for a model
that is one SDPA. Never write it again with a later version.
"""

import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pagedcl
from benchmarks import custom_ops as benchmark
from pagedcl.custom_ops import PagedRequest, register_gpu_ops
from tests.models.examples import run_sample, sample
from tests.models.folders import write_chat_model
from tests.models.test_stored_formats import check_logits
from tests.oracle import decoder_inputs, on_cpu
from tests.single_layer.attention_reference import TOLERANCE, assert_rows_close, attend
from tests.subgraph.gpu_plugin import GpuPlugin
from tests.subgraph.test_custom_ops import random_arrays

QUESTION = "What is the capital of France?"


@pytest.fixture
def generate(device, monkeypatch):
    """Runs the sample, on the plugin itself where there is a GPU."""
    if not device.caps.is_gpu:
        monkeypatch.setattr("pagedcl.custom_ops.PagedRequest", partial(PagedRequest, core=GpuPlugin(device)))

    def generate(folder, *options):
        monkeypatch.setattr(sys, "argv", ["sample", str(folder), QUESTION, *options])
        return run_sample(sample("generate_on_gpu_plugin.py"))

    return generate


def test_the_sample_gives_the_cpu_plugins_tokens(generate, tmp_path, capsys):
    write_chat_model(tmp_path)
    names = generate(tmp_path, "--new-tokens", "5", "--precision", "f32")
    prompt, tokens = names["prompt_length"], names["tokens"]
    reference, ids = on_cpu(tmp_path / "openvino_model.xml").create_infer_request(), np.array([tokens[:-1]])
    logits = reference.infer(decoder_inputs(reference, ids, np.ones_like(ids)))[0]
    assert tokens[prompt:] == logits[0, prompt - 1 :].argmax(-1).tolist()
    assert capsys.readouterr().out == names["source"].tokenizer.decode(tokens[prompt:]) + "\n"


@pytest.mark.gpu
def test_the_benchmark_prints_a_row_and_checks_outputs(capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "TOLERANCE", {None: 1e-2, "i8": 1e-4})
    benchmark.main(["--only", "192/128", "--shrink", "16"])
    assert capsys.readouterr().out.splitlines()[-1].endswith("TFLOP/s |")
    with pytest.raises(SystemExit, match="i8 cache is off"):
        benchmark.main(["--only", "8 KV heads", "--shrink", "16"])


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("custom_ops_0_2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    register_gpu_ops(core := pagedcl.Core())

    def read(stem):
        config = {"CONFIG_FILE": str(tmp_path / f"{stem}.layers.xml"), "INFERENCE_PRECISION_HINT": "f32"}
        return core.read_model(tmp_path / f"{stem}.xml"), config

    return read


def test_a_stored_paged_model(stored, device):
    check_logits(PagedRequest(*stored("gpu"), core=GpuPlugin(device)), "llama")


def test_stored_sdpa(stored, device):
    (model, config), arrays = stored("sdpa"), random_arrays((1, 2, 20, 16), *[(1, 2, 300, 16)] * 2)
    request = GpuPlugin(device).compile_model(model, "GPU", config)
    out = request.infer(dict(zip(("query", "key", "value"), arrays, strict=True)))[0]
    assert_rows_close(out[0], attend(*(array[0] for array in arrays), causal=False)[0], TOLERANCE["f32"])
