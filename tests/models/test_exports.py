"""Tiny decoders as the real exporters write them, against the CPU plugin and with no fallback."""

from collections import Counter

import numpy as np
import openvino as ov
import pytest
from openvino._offline_transformations import paged_attention_transformation

import pagedcl
from pagedcl.cli import main
from pagedcl.config import Config
from pagedcl.runtime.decoder import PagedDecoder
from tests.exports import ONNX_NAMES, VOCABULARY, model_path
from tests.oracle import conversation, core, count_nodes, decoder_inputs, on_cpu, on_device, relative_error

ARCHITECTURES = (
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3", "gpt2", "gpt_neox", "falcon", "bloom", "mpt"),
    *("gpt_oss", "deepseek_v3", "llama_int8", "llama_int4", "opt", "gptj", "mixtral", "deepseek_v3_moe"),
)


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


def test_a_decode_layer_is_few_launches_and_the_layers_share_programs(device):
    decoder = PagedDecoder(core().read_model(model_path("qwen3")), device, Config(precision="f32"))
    launches = decoder.launches(tokens=1, sequences=1, logit_rows=1)
    starts = [number for number, launch in enumerate(launches) if launch.name == "paged_attention"]
    assert starts[1] - starts[0] <= 8
    uses = Counter(launch.program for launch in launches)
    assert all(uses[launch.program] >= 2 for launch in launches[starts[0] : starts[1]])


def saved_by_transform(folder):
    main(["transform", str(model_path("llama")), "-o", str(folder / "paged.xml")])
    return folder / "paged.xml"


def paged_by_openvino(folder):
    model = core().read_model(model_path("llama"))
    paged_attention_transformation(model)
    return model


def paged_step(tokens, past_lens, blocks):
    """The inputs for some new tokens of each sequence."""
    return {
        "input_ids": np.concatenate(tokens),
        "position_ids": np.concatenate(
            [n + np.arange(len(t)) for t, n in zip(tokens, past_lens, strict=True)]
        ),
        "past_lens": past_lens,
        "subsequence_begins": np.cumsum([0, *map(len, tokens)]),
        "block_indices": np.concatenate(blocks),
        "block_indices_begins": np.cumsum([0, *map(len, blocks)]),
    }


@pytest.mark.parametrize("paged", [saved_by_transform, paged_by_openvino])
def test_a_model_that_is_paged_already(paged, tmp_path):
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (2, 20))
    reference = on_cpu(model_path("llama")).create_infer_request()
    expected = reference.infer(decoder_inputs(reference, ids, np.ones_like(ids)))[0]
    request = on_device(paged(tmp_path)).create_infer_request()

    logits = request.infer(paged_step([ids[0, :19], ids[1, :4]], [0, 0], [[7, 2], [0]]))["logits"]
    assert logits.ndim == len(request.model_outputs[0].partial_shape)
    assert relative_error(logits.reshape(23, -1), np.concatenate([expected[0, :19], expected[1, :4]])) < 5e-3
    second = paged_step([ids[1, 4:], ids[0, 19:]], [4, 19], [[0, 99], [7, 2]])
    for wrong, message in [
        ({"block_indices": [0, -1, 7, 2]}, "block_indices"),
        ({"past_lens": [40, 19]}, "block"),
    ]:
        with pytest.raises(pagedcl.InputError, match=message):
            request.infer(second | wrong)
    logits = request.infer(second)["logits"]
    assert relative_error(logits.reshape(17, -1), np.concatenate([expected[1, 4:], expected[0, 19:]])) < 5e-3


def test_cache_tensors_shaped_as_openvinos_set_the_blocks(tmp_path):
    ids = np.arange(30)[None]
    reference = on_cpu(model_path("llama")).create_infer_request()
    request = on_device(paged_by_openvino(tmp_path)).create_infer_request()
    for port in request.model_inputs:
        if "_cache" in port.any_name:
            request.set_tensor(port, ov.Tensor(ov.Type.f16, [3, 2, 32, 16]))
    with pytest.raises(pagedcl.InputError, match="block_indices holds 3"):
        request.infer(paged_step(ids, [0], [[3]]))
    logits = request.infer(paged_step(ids, [0], [[2]]) | {"max_context_len": 30})[0]
    expected = reference.infer(decoder_inputs(reference, ids, np.ones_like(ids)))[0]
    assert relative_error(logits[:, 0], expected[0]) < 5e-3
