"""Tiny decoders as the real exporters write them, against the CPU plugin and with no fallback."""

from collections import Counter

import numpy as np
import pytest

import pagedcl
from pagedcl.config import Config
from pagedcl.runtime.decoder import PagedDecoder
from tests.exports import ONNX_NAMES, VOCABULARY, model_path
from tests.oracle import conversation, core, count_nodes, decoder_inputs, on_cpu, on_device, relative_error

ARCHITECTURES = (
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3", "gpt2", "gpt_neox", "falcon", "bloom", "mpt"),
    *("deepseek_v3", "llama_int8", "llama_int4", "opt", "gptj"),
)  # test_experts.py has gpt_oss, mixtral and deepseek_v3_moe


def error_in_conversation(name, precision, paged=True):
    compiled = on_device(model_path(name), precision, OCL_PAGED_ATTENTION=paged)
    assert count_nodes(compiled.get_runtime_model(), "PagedAttention") == (2 if paged else 0)
    requests = compiled.create_infer_request(), on_cpu(model_path(name)).create_infer_request()
    return relative_error(*(conversation(request, VOCABULARY) for request in requests))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_in_f32(name):
    assert error_in_conversation(name, "f32") < 5e-3


@pytest.mark.parametrize(
    "name", [n if n == "llama" else pytest.param(n, marks=pytest.mark.gpu) for n in ARCHITECTURES]
)
def test_in_f16(name):
    assert error_in_conversation(name, "f16") < 2e-2


@pytest.mark.parametrize("name", ["llama", "bloom", "gpt_oss"])
def test_with_sdpa_kept(name):
    assert error_in_conversation(name, "f32", paged=False) < 5e-3


@pytest.mark.parametrize("name", ONNX_NAMES)
def test_an_onnx_decoder_keeps_its_past_and_present_tensors(name):
    ours, theirs = on_device(model_path(name)), on_cpu(model_path(name))
    assert count_nodes(ours.get_runtime_model(), "ScaledDotProductAttention") == 2
    caches = [port for port in ours.inputs if port.any_name.startswith("past_key_values")]
    past = {port.any_name: np.zeros((2, port.partial_shape[1].get_length(), 0, 16)) for port in caches}
    for start, stop in [(0, 7), (7, 8), (8, 9)]:
        positions = np.tile(np.arange(start, stop), (2, 1))
        inputs = {"input_ids": positions * [[3], [5]], "position_ids": positions, **past}
        actual, expected = (
            each(inputs | {"attention_mask": np.ones((2, stop), int)}) for each in (ours, theirs)
        )
        assert all(
            relative_error(*pair) < 5e-3 for pair in zip(actual.values(), expected.values(), strict=True)
        )
        past = {key: actual[key.replace("past_key_values", "present")] for key in past}


@pytest.mark.parametrize(("name", "position"), [("gpt2", 10**6), ("llama", -1), ("llama", 2**40)])
def test_a_position_out_of_range_is_refused(name, position):
    request = on_device(model_path(name)).create_infer_request()
    with pytest.raises(pagedcl.InputError, match=f"position_ids holds {position}"):
        request.infer(decoder_inputs(request, [[1]], [[1]]) | {"position_ids": [[position]]})


def test_a_context_past_the_verified_limit_is_refused():
    compiled = on_device(model_path("mpt"))
    ones = np.ones((1, compiled.runtime.rewrite.context_limit + 1), int)
    request = compiled.create_infer_request()
    with pytest.raises(pagedcl.InputError, match="context limit"):
        request.infer(decoder_inputs(request, ones, ones))


def test_a_decode_layer_is_five_launches_and_the_layers_share_programs(device):
    decoder = PagedDecoder(core().read_model(model_path("qwen3")), device, Config(precision="f32"))
    launches = decoder.launches(tokens=1, sequences=1, logit_rows=1)
    starts = [number for number, launch in enumerate(launches) if launch.name == "paged_attention"]
    layer = [launch.name for launch in launches[starts[0] : starts[1]] if launch.name != "reduce_parts"]
    assert layer == ["paged_attention", "gemv", "gemv", "gemv", "gemv"]
    uses = Counter(launch.program for launch in launches)
    assert all(uses[launch.program] >= 2 for launch in launches[starts[0] : starts[1]])
