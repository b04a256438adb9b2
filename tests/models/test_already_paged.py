"""Models that `pagedcl transform` or OpenVINO's pass has paged, whose caller chooses the blocks."""

import numpy as np
import openvino as ov
import pytest
from openvino._offline_transformations import paged_attention_transformation

import pagedcl
from pagedcl.cli import main
from pagedcl.transformations import sdpa_to_paged_attention, select_logit_rows
from tests.exports import VOCABULARY, model_path
from tests.oracle import core, decoder_inputs, on_cpu, on_device, relative_error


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


def test_a_decoding_sequence_sees_the_key_that_another_stores_in_the_same_step(tmp_path):
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (1, 17))
    reference = on_cpu(model_path("llama")).create_infer_request()
    expected = reference.infer(decoder_inputs(reference, ids, np.ones_like(ids)))[0][0]
    request = on_device(saved_by_transform(tmp_path)).create_infer_request()
    request.infer(paged_step(ids[:, :15], [0], [[0]]))
    logits = request.infer(paged_step([ids[0, 16:], ids[0, 15:16]], [16, 15], [[0, 1], [0]]))["logits"]
    assert relative_error(logits.reshape(2, -1), expected[[16, 15]]) < 5e-3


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


IDS = np.random.default_rng(1).integers(0, VOCABULARY, (2, 12))
LAYOUTS = {
    "openvino": (paged_by_openvino, np.float16, (4, 2, 16, 16)),
    "extension": (saved_by_transform, np.float32, (4, 16 * 32)),
}


@pytest.fixture(scope="module")
def expected():
    reference = on_cpu(model_path("llama")).create_infer_request()
    return reference.infer(decoder_inputs(reference, IDS, np.ones_like(IDS)))[0]


def test_a_model_that_takes_logit_rows(expected):
    select_logit_rows(model := sdpa_to_paged_attention(core().read_model(model_path("llama"))))
    compiled, step = on_device(model), paged_step(IDS[:1, :3], [0], [[0]])
    for rows in [-1], [2, 0, 1]:
        assert relative_error(compiled(step | {"logit_rows": rows})[0], expected[0, :3][rows]) < 5e-3
    assert compiled(step | {"logit_rows": []})[0].shape == (0, VOCABULARY)
    with pytest.raises(pagedcl.InputError, match="logit_rows holds 3"):
        compiled(step | {"logit_rows": [3]})


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request, tmp_path_factory):
    paged, dtype, shape = LAYOUTS[request.param]
    compiled = on_device(paged(tmp_path_factory.mktemp("paged")))
    names = [port.any_name for port in compiled.inputs if "_cache" in port.any_name]
    return compiled, lambda: {name: np.zeros(shape, dtype) for name in names}


def holding(compiled, caches):
    request = compiled.create_infer_request()
    for name, cache in caches.items():
        request.set_tensor(name, ov.Tensor(cache, shared_memory=True))
    return request


@pytest.fixture
def started(layout):
    """A request with ten tokens of each row in blocks 0 and 1, and its cache tensors."""
    compiled, new_caches = layout
    request = holding(compiled, caches := new_caches())
    request.infer(paged_step(IDS[:, :10], [0, 0], [[0], [1]]))
    return request, caches


def next_logits(request, row, block, position=10, **more):
    return request.infer(paged_step([IDS[row, position : position + 1]], [position], [[block]]) | more)[
        0
    ].ravel()


@pytest.mark.parametrize("target", [1, 2], ids=["a block in use", "a new block"])
def test_a_block_that_the_caller_copies(started, expected, target):
    request, caches = started
    for cache in caches.values():
        cache[target] = cache[0]
    next_logits(request, 1, block=0)  # the original goes its own way
    assert relative_error(next_logits(request, 0, target), expected[0, 10]) < 5e-3
    assert relative_error(next_logits(request, 0, target, 11), expected[0, 11]) < 5e-3


def test_two_blocks_that_the_caller_swaps(started, expected):
    request, caches = started
    for cache in caches.values():
        cache[[0, 1]] = cache[[1, 0]]
    logits = request.infer(paged_step(IDS[:, 10:11], [10, 10], [[1], [0]]))[0]
    assert relative_error(logits.reshape(2, -1), expected[:, 10]) < 5e-3


@pytest.mark.parametrize("in_use", [False, True])
def test_another_requests_tensors_are_refused(layout, started, in_use):
    compiled, new_caches = layout
    second = holding(compiled, new_caches())
    if in_use:
        second.infer(paged_step(IDS[1:, :10], [0], [[0]]))
    with pytest.raises(pagedcl.InputError, match="does not hold the past tokens of block 0"):
        next_logits(second, 0, 0, **started[1])


def copy_in_one_tensor(caches):
    caches["value_cache.1"][1] = caches["value_cache.1"][0]


def clear(caches):
    for cache in caches.values():
        cache[:] = 0


def load_from_elsewhere(caches):
    for cache in caches.values():
        cache[1] = 0.5


@pytest.mark.parametrize("change", [copy_in_one_tensor, clear, load_from_elsewhere])
def test_any_other_change_is_refused_and_harms_nothing(started, expected, change):
    request, caches = started
    before = {name: cache.copy() for name, cache in caches.items()}
    change(caches)
    with pytest.raises(pagedcl.InputError, match="block 1"):
        next_logits(request, 1, 1)
    assert relative_error(next_logits(request, 1, 1, **before), expected[1, 10]) < 5e-3


def test_new_blank_tensors_at_each_step_only_give_the_size(layout, expected):
    compiled, new_caches = layout
    request = compiled.create_infer_request()
    request.infer(paged_step(IDS[:1, :10], [0], [[3]]) | new_caches())
    for position in 10, 11:
        assert (
            relative_error(next_logits(request, 0, 3, position, **new_caches()), expected[0, position]) < 5e-3
        )


def test_tokens_that_were_never_written_or_share_a_slot_are_refused(layout):
    request = layout[0].create_infer_request()
    with pytest.raises(pagedcl.InputError, match="past tokens of block 0"):
        next_logits(request, 0, 0)
    with pytest.raises(pagedcl.InputError, match="one slot"):
        request.infer(paged_step(IDS, [0, 0], [[0], [0]]))


def test_the_extensions_tensors_set_the_block_size(tmp_path, expected):
    """Later rows read a block of 8 that the first one writes in the same step."""
    compiled = on_device(saved_by_transform(tmp_path))
    request = holding(compiled, {"key_cache.0": np.zeros((4, 8 * 32), np.float32)})
    logits = request.infer(paged_step([IDS[0], *IDS[:, 8:]], [0, 8, 8], [[0, 1], [0, 2], [0, 3]]))[0]
    assert relative_error(logits[:16], np.concatenate([expected[0], expected[0, 8:]])) < 5e-3


def test_an_output_tensor_that_is_too_small_writes_nothing(started, expected):
    request, _ = started
    room = np.zeros(
        [max(size.get_min_length(), 1) for size in request.model_outputs[0].partial_shape], np.float32
    )
    request.set_output_tensor(ov.Tensor(room, shared_memory=True))
    with pytest.raises(pagedcl.InputError, match="too small"):
        request.infer(paged_step(IDS[1:], [0], [[0]]))
    assert relative_error(next_logits(request, 0, 0), expected[0, 10]) < 5e-3
