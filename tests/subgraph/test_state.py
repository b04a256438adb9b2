"""query_state, on a tiny decoder whose cache is paged or not, and on a model that is no decoder."""

import gc

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from tests import exports
from tests.oracle import decoder_inputs, on_cpu, on_device, relative_error

MASK = (np.arange(24) >= np.array([[0], [3]])).astype(np.int64)
IDS = np.random.default_rng(0).integers(0, exports.VOCABULARY, MASK.shape)


@pytest.fixture(scope="module", params=[True, False], ids=["paged", "dense"])
def compiled(request):
    return on_device(exports.model_path("llama"), OCL_PAGED_ATTENTION=request.param)


def feed(request, start, stop, beam=(0, 1)):
    rows = list(beam)
    return request.infer(decoder_inputs(request, IDS[rows, start:stop], MASK[rows, :stop], rows))["logits"]


def saved(request):
    return {state.name: state.state for state in request.query_state()}


def restore(request, tensors):
    for state in request.query_state():
        state.state = tensors[state.name]


def test_the_state_is_that_of_the_cpu_plugin_and_moves_between_them(compiled):
    ours, theirs = compiled.create_infer_request(), on_cpu(exports.model_path("llama")).create_infer_request()
    feed(ours, 0, 20), feed(theirs, 0, 20)
    our_state = saved(ours)
    their_state = {name: ov.Tensor(tensor.data.copy()) for name, tensor in saved(theirs).items()}
    assert our_state.keys() == their_state.keys()
    for name, tensor in our_state.items():
        actual, expected = (
            each.data.swapaxes(1, 2)[MASK[:, :20] == 1] for each in (tensor, their_state[name])
        )
        assert relative_error(actual, expected) < 1e-3

    fresh = compiled.create_infer_request()
    restore(fresh, their_state), restore(theirs, our_state)
    assert relative_error(feed(fresh, 20, 21, (1, 0)), feed(theirs, 20, 21, (1, 0))) < 5e-3


def test_a_conversation_is_saved_and_restored(compiled):
    request = compiled.create_infer_request()
    feed(request, 0, 20)
    tensors, expected = saved(request), feed(request, 20, 21)
    feed(request, 21, 24)
    restore(request, tensors)
    np.testing.assert_array_equal(*(each[next(iter(tensors))].data for each in (saved(request), tensors)))
    assert relative_error(feed(request, 20, 21), expected) < 1e-5


def test_a_state_can_be_cut_short(compiled):
    request = compiled.create_infer_request()
    expected = feed(request, 0, 20)[:, 9:10]
    restore(request, {name: ov.Tensor(t.data[:, :, :9].copy()) for name, t in saved(request).items()})
    assert relative_error(feed(request, 9, 10), expected) < 1e-5


def test_resetting_each_variable_is_a_reset(compiled):
    request = compiled.create_infer_request()
    assert all(tensor.shape[2] == 0 for tensor in saved(request).values())
    expected = feed(request, 0, 20)
    for state in request.query_state():
        state.reset()
    assert all(tensor.shape[2] == 0 for tensor in saved(request).values())
    np.testing.assert_array_equal(feed(request, 0, 20), expected)


def test_a_state_that_does_not_fit_is_refused(compiled):
    request = compiled.create_infer_request()
    feed(request, 0, 20)
    state = request.query_state()[0]
    whole = state.state
    with pytest.raises(pagedcl.InputError, match="has shape"):
        state.state = ov.Tensor(np.zeros((2, 7, 20, 16), np.float32))
    state.state = ov.Tensor(whole.data[:, :, :5].copy())
    with pytest.raises(pagedcl.InputError):
        feed(request, 20, 21)
    state.state = whole
    assert relative_error(feed(request, 20, 21), feed(compiled.create_infer_request(), 0, 21)[:, 20:]) < 1e-5


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", [[1], [exports.VOCABULARY]], "input_ids holds 128"),
        ("input_ids", [[1], [-1]], "input_ids holds -1"),
        ("input_ids", [[1], [2**32]], "input_ids holds 4294967296"),
        ("input_ids", [[1.5], [1]], "input_ids holds values that are not i64"),
        ("input_ids", [1, 2], r"input_ids has shape \[2\]"),
        ("input_ids", [["a"], ["b"]], "input_ids must hold numbers"),
        ("input_ids", [[1], [2, 3]], "input_ids is not a tensor"),
        ("input_ids", ov.Tensor(np.ones((2, 1), np.int32)), "input_ids must be i64"),
        ("beam_idx", [0, 2], "beam_idx holds 2"),
        ("beam_idx", [0, 1, 1], "beam_idx|do not fit"),
        ("position_ids", [[1, 2, 3], [1, 2, 3]], "position_ids|do not fit"),
        ("inputs_ids", [[1], [1]], "no input 'inputs_ids'"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(compiled, name, value, message):
    request = compiled.create_infer_request()
    expected = feed(request, 0, 21)[:, 20:]
    request.reset_state()
    feed(request, 0, 20)
    with pytest.raises(pagedcl.InputError, match=message):
        request.infer(decoder_inputs(request, IDS[:, 20:21], MASK[:, :21]) | {name: value})
    assert relative_error(feed(request, 20, 21), expected) < 1e-5


@pytest.mark.parametrize("beam", [(0, 1), (1, 1)])
def test_an_output_tensor_that_is_too_small_changes_nothing(compiled, beam):
    request = compiled.create_infer_request()
    expected = feed(request, 0, 21)[:, 20:]
    request.reset_state()
    feed(request, 0, 20)
    room = np.zeros((2, 1, exports.VOCABULARY), np.float32)
    request.set_output_tensor(ov.Tensor(room, shared_memory=True))
    with pytest.raises(pagedcl.InputError, match="too small"):
        feed(request, 20, 24, beam)
    feed(request, 20, 21)
    assert relative_error(room, expected) < 1e-5


def test_a_forgotten_request_gives_its_blocks_back():
    compiled = on_device(exports.model_path("llama"))
    request = compiled.create_infer_request()
    expected = feed(request, 0, 20)
    compiled.release_memory()
    assert compiled.runtime.cache.runner.cache.num_blocks > 0
    del request
    gc.collect()
    compiled.release_memory()
    assert compiled.runtime.cache.runner.cache.num_blocks == 0
    np.testing.assert_array_equal(feed(compiled.create_infer_request(), 0, 20), expected)


def test_a_running_total_stays_in_f32():
    x = ops.parameter([3], np.float32)
    total = ops.add(ops.read_value(ops.constant(np.full(3, 4096, np.float32)), "total", np.float32, [3]), x)
    request = on_device(
        ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), "f16"
    ).create_infer_request()
    assert [request.infer([1, 2, 3])[0].tolist() for _ in range(2)] == [
        [4097, 4098, 4099],
        [4098, 4100, 4102],
    ]
    [state] = request.query_state()
    state.state = ov.Tensor(np.zeros(3, np.float32))
    assert request.infer([1, 2, 3])[0].tolist() == [1, 2, 3]
    state.reset()
    assert request.infer([0, 0, 1])[0].tolist() == [4096, 4096, 4097]


def test_a_variable_that_declares_no_type():
    x = ops.parameter([3], np.float32)
    total = ops.add(ops.read_value(ops.constant(np.ones(3, np.float32)), "total"), x)
    request = on_device(
        ov.Model([ops.result(total)], [ops.assign(total, "total")], [x])
    ).create_infer_request()
    request.infer([1, 2, 3])
    assert request.query_state()[0].state.data.tolist() == [2, 3, 4]
