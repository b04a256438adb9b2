"""Scores as outputs of a model, and quantised caches under a bias like Qwen2's, against the CPU plugin."""

import numpy as np
import openvino as ov
import pytest
from openvino._offline_transformations import paged_attention_transformation

import pagedcl
from pagedcl.loading import load_model
from pagedcl.transformations import fuse, page_attention
from pagedcl.transformations.key_magnitudes import key_magnitudes
from tests.exports import VOCABULARY, model_path
from tests.models.folders import config_of, tensors_of, write_checkpoint
from tests.models.test_already_paged import paged_step
from tests.oracle import core, decoder_inputs, on_cpu, on_device


@pytest.mark.parametrize("has_windows", [False, True])
def test_the_scores_of_a_model_from_openvinos_pass(has_windows):
    model = core().read_model(model_path("llama"))
    paged_attention_transformation(model, use_score_outputs=True, allow_score_aggregation=has_windows)
    reference, request = on_cpu(model).create_infer_request(), on_device(model).create_infer_request()
    for port in reference.model_inputs:
        if "_cache" in port.any_name:
            block = [size.get_length() for size in list(port.partial_shape)[1:]]
            reference.set_tensor(port, ov.Tensor(port.element_type, [4, *block]))
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (2, 16))
    for past, new, windows in [([0, 0], [12, 11], [1, 3]), ([12, 11], [1, 1], [0, 4])]:
        tokens = [row[first:][:count] for row, first, count in zip(ids, past, new, strict=True)]
        step = paged_step(tokens, past, [[0], [1]]) | {"max_context_len": 16}
        step |= {"score_aggregation_window": windows} if has_windows else {}
        step = {name: np.array(each, np.int64 if "_ids" in name else np.int32) for name, each in step.items()}
        results, expected = request.infer(step), reference.infer(step)
        for name in "logits", "scores.0", "scores.1":
            np.testing.assert_allclose(results[name], expected[name], atol=2e-3, strict=True)
    if has_windows:
        with pytest.raises(pagedcl.InputError, match="score_window holds -1"):
            request.infer(step | {"score_aggregation_window": np.int32([1, -1])})


def changed_checkpoint(folder, family, suffix, channels):
    tensors = tensors_of(family)
    for name in tensors:
        if name.endswith(suffix):
            tensors[name].reshape(-1, 16)[:, channels] = 150
    return load_model(write_checkpoint(folder, config_of(family), tensors))


def test_greedy_tokens_survive_a_key_bias_in_an_8_bit_cache(tmp_path):
    """Each token is chosen after the reference's tokens. With one code for each channel, about 60% match."""
    source = changed_checkpoint(tmp_path, "qwen2", "k_proj.bias", [3, 6, 15])
    reference = on_cpu(source.graph).create_infer_request()
    ids = new = np.random.default_rng(0).integers(0, VOCABULARY, (16, 8))
    for _ in range(24):
        new = reference.infer(decoder_inputs(reference, new, np.ones_like(ids)))[0][:, -1:].argmax(-1)
        ids = np.hstack([ids, new])
    request = on_device(source.graph, KV_CACHE_PRECISION="i8").create_infer_request()
    logits = request.infer(decoder_inputs(request, ids, np.ones_like(ids)))[0]
    assert (logits[:, 7:-1].argmax(-1) == ids[:, 8:]).mean() >= 0.95


@pytest.mark.parametrize(("family", "suffix"), [("qwen2", "k_proj.bias"), ("qwen3", "k_norm.weight")])
def test_a_bias_or_a_norm_shows_in_its_channels_and_their_partners(tmp_path, family, suffix):
    source = changed_checkpoint(tmp_path, family, suffix, [2, 15])
    fuse(model := page_attention(source.graph).model)
    layers = [node for node in model.get_ops() if node.get_type_name() == "PagedAttention"]
    large = [np.flatnonzero(key_magnitudes(layer) > 100).tolist() for layer in layers]
    assert large == [[2, 7, 10, 15, 18, 23, 26, 31]] * 2
