"""One attention layer over a KV cache, for several iterations, paged and not, against the CPU plugin."""

import numpy as np
import openvino.opset13 as ops
import pytest

import pagedcl
from tests.oracle import count_nodes, on_cpu, on_device, relative_error
from tests.subgraph.graphs import SLOPES, AttentionGraph, stateful_attention, step_inputs

LEFT_PADDED = (np.arange(14) >= np.array([[0], [5]])).astype(np.int64)
ITERATIONS = [(1, [0, 1]), (1, [1, 0]), (3, [1, 1]), (1, [0, 1]), (20, [1, 0])]  # new tokens, beam_idx


class Pair:
    """A request on the device and one on the CPU plugin, which are given the same inputs."""

    def __init__(self, model, paged=True, precision="f32", **config):
        self.model, self.random = model, np.random.default_rng(0)
        self.compiled = on_device(model, precision, OCL_PAGED_ATTENTION=paged, **config)
        self.ours, self.theirs = self.compiled.create_infer_request(), on_cpu(model).create_infer_request()
        self.is_paged = count_nodes(self.compiled.get_runtime_model(), "PagedAttention") == 1
        self.tolerance = 1e-5 if precision == "f32" else 1e-2

    def step(self, mask, new, beam=None):
        inputs = step_inputs(self.model, self.random, np.asarray(mask), new, beam)
        real = np.asarray(mask)[:, -new:] == 1
        actual, expected = (
            each.infer(inputs)["out"].swapaxes(1, 2)[real] for each in (self.ours, self.theirs)
        )
        assert relative_error(actual, expected) < self.tolerance

    def iterate(self, mask=LEFT_PADDED, beams=True):
        self.step(mask, mask.shape[1])
        for new, beam in ITERATIONS:
            mask = np.pad(mask[beam] if beams else mask, [(0, 0), (0, new)], constant_values=1)
            self.step(mask, new, beam)


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("sizes", [(16, 16), (16, 40), (48, 16)], ids=["equal", "larger V", "smaller V"])
def test_iterations_match_the_cpu_plugin(sizes, paged):
    pair = Pair(stateful_attention(sizes=sizes), paged)
    assert pair.is_paged == paged
    pair.iterate()
    pair.ours.reset_state(), pair.theirs.reset_state()
    pair.step(np.ones((3, 2), int), 2)


@pytest.mark.parametrize("paged", [True, False])
def test_iterations_in_f16(paged):
    Pair(stateful_attention(), paged, "f16").iterate()


@pytest.mark.parametrize(("spelling", "paged"), [("arithmetic", True), ("boolean", False)])
def test_beside_sinks_alibi_is_paged_only_if_it_shifts_no_row(spelling, paged):
    pair = Pair(stateful_attention(spelling, alibi_slopes=SLOPES, sinks=[1, 0, -1, 2]))
    assert pair.is_paged == paged
    pair.iterate()


def test_the_cache_can_be_quantised():
    pair = Pair(stateful_attention(), KV_CACHE_PRECISION="i8")
    with pytest.raises(AssertionError):
        pair.step(LEFT_PADDED, 14)
    pair.ours.reset_state(), pair.theirs.reset_state()
    pair.tolerance = 4e-2
    pair.iterate()


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "arithmetic", "window": 2},
        {"mask": "table", "window": 2},
        {"alibi_slopes": SLOPES},
        {"sinks": [1, 0, -1, 2], "scale": 0.5},
    ],
    ids=str,
)
def test_masks_that_hide_a_window_or_a_bias(options):
    Pair(stateful_attention(**options)).iterate()


@pytest.mark.parametrize("mask", ["dilated", "input", "none"])
def test_a_mask_that_cannot_be_paged_stays_sdpa(mask):
    pair = Pair(stateful_attention(mask))
    assert not pair.is_paged
    pair.iterate(np.ones((2, 6), np.int64))


def test_state_without_beams_and_with_a_static_batch():
    pair = Pair(stateful_attention(beam=False, batch=2))
    assert pair.is_paged
    pair.iterate(beams=False)


def test_a_mask_that_also_feeds_an_output():
    graph = AttentionGraph()
    pair = Pair(graph.model(graph.attention(graph.mask()), ops.negative(graph.padding)))
    pair.step(LEFT_PADDED, 14)
    np.testing.assert_array_equal(pair.ours.results[1], -LEFT_PADDED)


def test_the_cache_grows_and_a_long_input_takes_several_steps(device):
    pair = Pair(stateful_attention())
    pair.iterate()
    pair.compiled.runtime.cache.most_tokens, programs = 256, len(device.programs)
    pair.ours.reset_state(), pair.theirs.reset_state()
    mask = (np.arange(700) >= np.array([[0], [333]])).astype(np.int64)
    pair.step(mask[:, :340], 340)
    blocks = pair.compiled.runtime.cache.runner.cache.num_blocks
    pair.step(mask, 360)
    assert pair.compiled.runtime.cache.runner.cache.num_blocks > blocks
    assert len(device.programs) == programs


def test_padding_between_tokens_and_hiding_an_old_token():
    pair = Pair(stateful_attention())
    pair.step([[1, 1, 0, 1, 0], [1, 0, 1, 1, 1]], 5)
    pair.step([[1, 1, 0, 1, 0, 1], [1, 0, 1, 1, 1, 0]], 1)
    pair.step([[1, 0, 1, 0, 1, 0, 1], [0, 1, 0, 1, 0, 1, 1]], 1, [1, 0])
    assert pair.is_paged


@pytest.mark.parametrize(
    ("window", "mask", "message"),
    [
        (0, [[1, 1, 1, 1]], "shows a token that an earlier step hid"),
        (0, [[0, 1, 2, 1]], "other than 0 and 1"),
        (0, [[1, 1, 1]], r"not \[1, 4\]"),
        (2, [[0, 1, 0, 1]], "padding between tokens"),
    ],
)
def test_a_mask_that_paging_cannot_represent_is_refused(window, mask, message):
    pair = Pair(stateful_attention(window=window))
    pair.step([[0, 1, 1]], 3)
    with pytest.raises(pagedcl.InputError, match=message):
        pair.ours.infer(step_inputs(pair.model, pair.random, np.array(mask), 1))
    pair.step([[0, 1, 1, 1]], 1)


def test_a_step_of_padding_alone():
    pair = Pair(stateful_attention())
    outputs = pair.ours.infer(inputs := step_inputs(pair.model, pair.random, np.zeros((1, 2), int), 2))
    assert outputs["out"].shape == pair.theirs.infer(inputs)["out"].shape
    pair.step([[0, 0, 1]], 1)


def test_a_failure_on_the_device_leaves_the_state_as_it_was(monkeypatch):
    pair = Pair(stateful_attention())
    pair.step(LEFT_PADDED, 14)
    mask = np.pad(LEFT_PADDED, [(0, 0), (0, 40)], constant_values=1)

    def no_room(*arguments, **options):
        raise pagedcl.CapacityError("no room")

    with monkeypatch.context() as patch, pytest.raises(pagedcl.CapacityError):
        patch.setattr(pair.compiled.executable, "bind", no_room)
        pair.ours.infer(step_inputs(pair.model, pair.random, mask[[1, 1]], 40, [1, 1]))
    pair.step(mask, 40)
    pair.ours.reset_state()
    assert (
        pair.compiled.runtime.cache.blocks.pool.num_free == pair.compiled.runtime.cache.blocks.pool.num_blocks
    )
