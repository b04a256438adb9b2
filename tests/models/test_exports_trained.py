"""Trained models through the plugin, and the samples that use it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import pagedcl
from tests import exports
from tests.models.examples import has_run, sample
from tests.oracle import conversation, count_nodes, on_cpu, on_device, relative_error


def export(name):
    return Path(os.environ["PAGEDCL_EXPORTS"]) / name


def output_of(*command):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    has_run(*command)
    return done.stdout


@pytest.mark.export
@pytest.mark.parametrize("name", ["smollm2-fp16", "smollm2-int8", "smollm2-int4"])
def test_smollm2_matches_the_cpu_plugin_with_its_weights_compressed(name):
    path = export(name) / "openvino_model.xml"
    compiled = on_device(path)
    requests = compiled.create_infer_request(), on_cpu(path).create_infer_request()
    assert relative_error(*(conversation(request, 49152) for request in requests)) < 5e-3
    # The embedding is there twice: as a table, and packed as the head.
    assert compiled.executable.weight_bytes < 1.6 * path.with_suffix(".bin").stat().st_size


@pytest.mark.export
def test_optimum_generates_the_same_tokens_with_our_request():
    python = os.environ["PAGEDCL_EXPORT_PYTHON"]
    printed = output_of(python, sample("optimum_generate.py"), export("smollm2-fp16"), "--compare")
    assert printed.count("the same tokens as on the CPU plugin") == 2
    assert "Paris" in printed


@pytest.mark.hub
def test_an_encoder_runs_on_sdpa_opt():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    request, reference = on_device(path, PERF_COUNT=True).create_infer_request(), on_cpu(path)
    assert count_nodes(request.get_compiled_model().get_runtime_model(), "ScaledDotProductAttention") == 6
    for length in (23, 9):
        ids = np.random.default_rng(length).integers(1000, 30000, (2, length))
        mask = np.arange(length) < np.array([[length], [5]])
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}
        assert relative_error(request.infer(inputs)[0], reference(inputs)[0]) < 5e-3
    assert sum("sdpa_opt" in each.exec_type for each in request.profiling_info) == 6
    with pytest.raises(pagedcl.InputError, match="token_type_ids holds 2"):
        request.infer(inputs | {"token_type_ids": 0 * ids + 2})


def test_the_sample_that_compiles_an_ir():
    path, prompt = exports.model_path("llama"), [5, 9, 2]
    printed = output_of(
        sys.executable, sample("compile_ir.py"), path, *map(str, prompt), "--precision", "f32"
    )
    tokens = [int(word) for word in printed.splitlines()[-1].split(":")[1].split()]
    ids = np.array([prompt + tokens[:-1]])
    inputs = {
        "input_ids": ids,
        "attention_mask": 0 * ids + 1,
        "position_ids": [range(ids.size)],
        "beam_idx": [0],
    }
    inputs = {name: np.array(value) for name, value in inputs.items()}
    assert tokens == on_cpu(path)(inputs)[0][0, len(prompt) - 1 :].argmax(-1).tolist()
    assert "2 PagedAttention" in printed
