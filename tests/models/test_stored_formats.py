"""What version 0.1.0's `pagedcl transform` wrote still runs.

format_1.tar.xz has its output for the tiny gpt_oss (`-o paged.xml`) and for the tiny llama
(`-o gpu.xml --custom-ops --num-blocks 8`). Never write it again with a later version.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import pagedcl
from pagedcl.custom_ops import PagedRequest, register_gpu_ops
from tests.exports import VOCABULARY, model_path
from tests.models.test_already_paged import paged_step
from tests.oracle import decoder_inputs, on_cpu, on_device, relative_error
from tests.subgraph.gpu_plugin import GpuPlugin


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format 1")
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def check_logits(request, original):
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (1, 20))
    reference = on_cpu(model_path(original)).create_infer_request()
    expected = reference.infer(decoder_inputs(reference, ids, np.ones_like(ids)))[0][0]
    for start, end in (0, 19), (19, 20):
        logits = request.infer(paged_step(ids[:, start:end], [start], [[5, 2]]))[0]
        assert relative_error(logits, expected[start:end]) < 1e-3


def test_a_paged_ir(folder):
    check_logits(on_device(folder / "paged.xml").create_infer_request(), "gpt_oss")


def test_an_ir_with_custom_ops(folder, device):
    register_gpu_ops(core := pagedcl.Core())
    config = {
        "CONFIG_FILE": str(folder / "gpu.layers.xml"),
        "INFERENCE_PRECISION_HINT": "f32",
        "CACHE_DIR": "",
    }
    check_logits(PagedRequest(core.read_model(folder / "gpu.xml"), config, core=GpuPlugin(device)), "llama")
