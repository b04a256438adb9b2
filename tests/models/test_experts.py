"""Tiny mixtures of experts as each exporter writes them, against the CPU plugin and with no fallback."""

import numpy as np
import openvino as ov
import pytest

import pagedcl
from pagedcl.config import Config
from pagedcl.loading import ModelSource
from pagedcl.runtime.decoder import PagedDecoder
from pagedcl.runtime.executable import Executable
from pagedcl.transformations import fuse, sdpa_to_paged_attention
from tests.exports import VOCABULARY, model_path
from tests.oracle import conversation, decoder_inputs, kinds, on_cpu, on_device, relative_error
from tests.subgraph.graphs import f32
from tests.subgraph.mixtures import Mixture
from tests.unit.test_loading_experts import CONFIG, apart

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# How many layers have experts, and how many of those have a router that the Router op is.
EXPORTS = {
    "gpt_oss": (2, 2),
    "mixtral": (2, 2),
    "deepseek_v3_moe": (1, 1),  # by NonZero
    "experts/old/qwen3_moe": (2, 2),
    "experts/old/granitemoe_int4": (2, 2),  # sorted by expert, and sliced
    "experts/v4/qwen3_moe_int4": (2, 2),  # by NonZero
    "experts/current/qwen3_moe_int4": (2, 2),
    "experts/current/mixtral_int4": (2, 2),
    "experts/current/gpt_oss_grouped": (2, 2),
    "experts/current/gpt_oss_grouped_mxfp4": (2, 2),  # its biases are compressed too
    "experts/current/granitemoe": (2, 2),
    "experts/current/deepseek_v3_moe_int8": (1, 1),
    "experts/current/deepseek_v3_moe_sorted": (1, 1),
    "experts/current/qwen2_moe": (2, 2),  # a shared expert with a gate
    "experts/current/phimoe": (2, 0),
}
# With seed 0, two of a token's router logits are 0.0007 apart, and f16 may choose either expert.
SEEDS = {"experts/current/qwen3_moe_int4": 1}


def check(name, precision, tolerance, monkeypatch, **config):
    compiled = on_device(model_path(name), precision, **config)
    counts = kinds(compiled.executable.model)
    assert (counts["Experts"], counts["Router"]) == EXPORTS[name]
    layers = [node.prepared for node in compiled.executable.graph.nodes if node.type == "Experts"]
    assert not any(layer.decompressed for layer in layers)
    ours, theirs = compiled.create_infer_request(), on_cpu(model_path(name)).create_infer_request()
    seed = SEEDS.get(name, 0)
    assert relative_error(*(conversation(each, VOCABULARY, seed) for each in (ours, theirs))) < tolerance
    if counts["PagedAttention"]:
        monkeypatch.setattr(Executable, "bind", lambda *_, **__: pytest.fail("a steady step was bound again"))
        for token in range(3):
            inputs = decoder_inputs(ours, [[40 * token]], np.ones((1, 11 + token)))
            assert relative_error(ours.infer(inputs)[0], theirs.infer(inputs)[0]) < tolerance
    return counts


@pytest.mark.parametrize("name", EXPORTS)
def test_in_f32(name, monkeypatch):
    assert check(name, "f32", 5e-3, monkeypatch)["PagedAttention"] == 2


@pytest.mark.parametrize(
    "name",
    [n if "current/qwen3" in n else pytest.param(n, marks=pytest.mark.gpu) for n in EXPORTS],
)
def test_in_f16(name, monkeypatch):
    check(name, "f16", 2e-2, monkeypatch)


def test_with_sdpa_kept(monkeypatch):
    assert not check("experts/current/gpt_oss_grouped", "f32", 5e-3, monkeypatch, OCL_PAGED_ATTENTION=False)[
        "PagedAttention"
    ]


def test_a_saved_model_holds_no_experts_op_and_gets_one_when_fused(tmp_path):
    paged = sdpa_to_paged_attention(ov.Core().read_model(model_path("experts/v4/qwen3_moe_int4")))
    ov.save_model(paged, tmp_path / "paged.xml", compress_to_fp16=False)
    saved = pagedcl.Core().read_model(tmp_path / "paged.xml")
    assert not kinds(saved).keys() & {"Experts", "Router"}
    fuse(saved)
    assert kinds(saved)["Experts"] == 2


def test_a_checkpoints_decode_layer_is_few_launches(device):
    source = ModelSource.from_weights(CONFIG, apart())
    launches = PagedDecoder(source.graph, device, Config(precision="f32")).launches(1, 1, 1)
    starts = [number for number, launch in enumerate(launches) if launch.name == "paged_attention"]
    assert starts[1] - starts[0] <= 10


@pytest.mark.parametrize(("norm", "magnitude", "factor"), [(True, 1, 1e4), (False, 1e6, 1), (False, 1e-6, 1)])
def test_values_far_outside_the_range_of_f16(norm, magnitude, factor):
    """Each token takes every expert, so that rounding cannot change a choice."""
    mixture = Mixture(norm=norm, stored=lambda matrices: f32(factor * matrices), top_k=4)
    model = mixture.model()
    total = model.get_results()[0].input_value(0).get_node().input_value(1)
    model = ov.Model([total], model.get_parameters())
    x = magnitude * np.random.default_rng(0).standard_normal((1, 9, 64), np.float32)
    ours = on_device(model, "f16")
    assert kinds(ours.executable.model)["Experts"] == 1
    for rows in (x, x[:, :1]):
        assert relative_error(ours(rows)[0], on_cpu(model)(rows)[0]) < 5e-3
