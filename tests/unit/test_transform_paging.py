"""The rewrite pages what it can prove, and leaves the rest with a reason."""

import gc
import threading

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from pagedcl.transformations import (
    Cache,
    TokenAxes,
    constant_value,
    fuse,
    page_attention,
    sdpa_to_paged_attention,
    select_logit_rows,
)
from pagedcl.transformations.graph import NodePass, run_passes
from tests.subgraph.graphs import (
    MASKS,
    SLOPES,
    TABLE_ROWS,
    AttentionGraph,
    dimension,
    f32,
    i64,
    stateful_attention,
    variable,
)
from tests.unit.paged_reference import assert_matches_original, run


def paged(model, **options):
    rewrite = page_attention(model)
    assert rewrite.reason is None
    assert_matches_original(model, rewrite, **options)
    return rewrite


def text_of(model):
    return [(node.get_type_name(), str(node.outputs())) for node in model.get_ordered_ops()], len(model.sinks)


def reason_for_leaving(model):
    before = text_of(model)
    rewrite = page_attention(model)
    assert not rewrite.paged
    assert text_of(rewrite.model) == before == text_of(model)
    return rewrite.reason


@pytest.mark.parametrize("window", [0, 2])
@pytest.mark.parametrize("mask", MASKS)
def test_each_spelling_of_a_mask(mask, window):
    rewrite = paged(stateful_attention(mask, window))
    assert rewrite.layers[0].sliding_window == window
    assert rewrite.context_limit == (TABLE_ROWS if mask == "table" else 2**20)


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": (24, 16)},
        {"sizes": (8, 32), "kv_heads": 1},
        {"sizes": (35, 77), "heads": 13, "kv_heads": 13},  # multiples of the primes that the proof prefers
        {"beam": False, "padding": False},
        {"mask": "causal"},
        {"mask": "causal", "scale": 0.5},
        {"window": 1},
        {"alibi_slopes": SLOPES, "window": 5},
        {"sinks": [0.5, -1, 0, 2]},
    ],
    ids=str,
)
def test_options_of_a_layer(options):
    paged(stateful_attention(**options))


def test_a_fixed_batch_of_one():
    paged(stateful_attention(batch=1), batch=1)


def test_groups_made_by_multiplying_with_ones():
    def repeat_heads(cache, size):
        ones = ops.broadcast(
            f32(1), ops.concat([graph.batch, i64([2, 2]), vector(graph.total), i64([size])], 0)
        )
        return ops.reshape(ops.multiply(ops.unsqueeze(cache, i64(2)), ones), i64([0, 4, -1, size]), True)

    graph = AttentionGraph()
    graph.repeat_heads = repeat_heads
    paged(graph.model(graph.attention(graph.mask("table"))))


def test_attention_written_out_with_batch_and_heads_merged():
    def regrouped(value, *leading):
        last_two = ops.gather(ops.shape_of(value), i64([-2, -1]), i64(0))
        return ops.reshape(value, ops.concat([i64(leading), last_two], 0), special_zero=False)

    graph = AttentionGraph()
    query, keys, values = (regrouped(each, -1) for each in (graph.query, *graph.keys_and_values()))
    slopes = ops.tile(f32(np.reshape(SLOPES, (4, 1, 1))), ops.concat([graph.batch, i64([1, 1])], 0))
    alibi = ops.multiply(slopes, ops.convert(graph.key_index, "f32"))
    scores = ops.add(ops.multiply(ops.matmul(query, keys, False, True), f32(0.2)), alibi)
    weights = ops.softmax(ops.add(regrouped(scores, -1, 4), graph.mask("additive")), -1)
    out = regrouped(ops.matmul(regrouped(weights, -1), values, False, False), -1, 4)
    assert paged(graph.model(out)).layers[0].alibi


def test_inputs_of_any_name():
    model = stateful_attention("table")
    for index, parameter in enumerate(model.get_parameters()):
        parameter.set_friendly_name(f"input {index}")
        parameter.output(0).set_names(set())
    rewrite = page_attention(model)
    assert list(rewrite.inputs) == ["input 0", "input 1", "input 2"]
    assert (rewrite.padding_input, rewrite.beam_input) == ("input 3", "input 4")


def test_a_half_precision_state_with_the_sequence_first():
    tensors = [ops.parameter([-1, -1, 2, 8], np.float32, name=name) for name in ("query", "key", "value")]
    beam = ops.parameter([-1], np.int32, name="beam_idx")
    caches, sinks = [], []
    for new in tensors[1:]:
        state = variable(f"past_{new.get_friendly_name()}", [-1, -1, 2, 8], ov.Type.f16)
        caches.append(
            ops.concat([ops.gather(ops.convert(ops.read_value(state), "f32"), beam, i64(1)), new], 0)
        )
        sinks.append(ops.assign(ops.convert(caches[-1], "f16"), state))
    query, key, value = (ops.transpose(each, i64([1, 2, 0, 3])) for each in (tensors[0], *caches))
    out = ops.scaled_dot_product_attention(query, key, value, causal=True)
    rewrite = page_attention(ov.Model([ops.result(out)], sinks, [*tensors, beam]))
    assert rewrite.inputs["key"] == TokenAxes(batch=1, sequence=0)
    assert rewrite.layers[0].key_cache.axes == (1, 2, 0, 3)

    inputs = {
        name: np.random.default_rng(0).standard_normal((5, 2, 8), np.float32) for name in rewrite.inputs
    }
    table = {"key_cache.0": [[]], "value_cache.0": [[]], "past_lens": [0], "subsequence_begins": [0, 5]}
    scores = np.einsum("qhd,khd->qhk", inputs["query"], inputs["key"]) / np.sqrt(8)
    weights = np.exp(scores) * np.tri(5)[:, None]
    expected = np.einsum("qhk,khd->qhd", weights / weights.sum(-1, keepdims=True), inputs["value"])
    np.testing.assert_allclose(run(rewrite.model, inputs | table)[0], expected, atol=1e-5)


def test_squeezing_does_not_take_the_token_axes():
    graph = AttentionGraph(heads=1, kv_heads=1)
    out = graph.attention(graph.mask())
    squeezed = ops.squeeze(out, i64([1]))
    squeezed.set_arguments([out.output(0)])
    rewrite = page_attention(graph.model(ops.softmax(squeezed, -1)))
    assert str(rewrite.model.output("out").partial_shape) == "[?,16]"


def test_a_fixed_batch_of_one_is_probed_with_padding():
    graph = AttentionGraph(batch=1)
    weak = ops.unsqueeze(ops.convert(graph.padding, "f32"), i64([1, 2]))
    graph.padding = None
    assert "mask is not" in reason_for_leaving(
        graph.model(graph.attention(ops.add(graph.mask("additive"), weak)))
    )


def test_the_report_describes_the_originals_interface():
    model = stateful_attention(sizes=(24, 16))
    before = text_of(model)
    rewrite = page_attention(model)
    assert text_of(model) == before
    assert rewrite.inputs == dict.fromkeys(("query", "key", "value"), TokenAxes(batch=0, sequence=2))
    assert (rewrite.padding_input, rewrite.beam_input) == ("attention_mask", "beam_idx")
    assert rewrite.layers[0].value_cache == Cache("past_value")
    assert str(rewrite.model.input("query").partial_shape) == "[?,4,24]"
    assert str(rewrite.model.output("out").partial_shape) == "[?,4,16]"
    assert not rewrite.model.sinks and not rewrite.model.get_variables()


@pytest.mark.parametrize("window", [300, 4096, 131072])
def test_a_window_longer_than_any_short_probe(window):
    assert page_attention(stateful_attention(window=window)).layers[0].sliding_window == window


def test_alibi_alone_is_not_taken_for_a_window():
    (layer,) = page_attention(stateful_attention("infinite", alibi_slopes=[2, 1, 0.5, 0.25])).layers
    assert layer.alibi and layer.sliding_window == 0


def chunked(size, last=2**20):
    """Attention within chunks. The one numbered `last` never ends."""
    graph = AttentionGraph()
    indices = graph.query_index, graph.key_index
    chunks = [ops.minimum(ops.divide(index, i64(size)), i64(last)) for index in indices]
    same_chunk = ops.equal(ops.unsqueeze(chunks[0], i64(1)), chunks[1])
    return graph.model(graph.attention(ops.logical_and(graph.mask(), same_chunk)))


@pytest.mark.parametrize("size", [3, 64, 8192])
def test_chunks(size):
    rewrite = paged(chunked(size), batch=1)
    (layer,) = rewrite.layers
    assert (layer.chunk_size, layer.sliding_window, rewrite.context_limit) == (size, 0, 2**20)


def test_chunks_count_padding():
    kept = np.arange(65) >= [[0], [1]]
    rewrite = page_attention(chunked(64))
    assert "has padding" in rewrite.padding_problem(kept, new=1)
    assert not rewrite.padding_problem(kept[:, :64], new=1) and not rewrite.padding_problem(kept[:1], new=1)
    assert "within chunks" in page_attention(chunked(64), padded_batches=True).reason


def test_a_mask_that_changes_late_limits_the_context():
    assert page_attention(chunked(8192, last=1)).context_limit == 2 * 8192
    assert "beyond 128 tokens" in reason_for_leaving(chunked(64, last=1))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": "dilated"}, "mask is not causal"),
        ({"mask": "none"}, "no mask"),
        ({"mask": "input"}, "input 'mask'"),
        ({"mask": "causal", "beam": False}, "causal=True"),
    ],
    ids=str,
)
def test_a_mask_that_paging_cannot_represent(options, reason):
    assert reason in reason_for_leaving(stateful_attention(**options))


def test_a_bias_that_is_not_linear_in_the_distance():
    graph = AttentionGraph()
    bias = ops.multiply(ops.power(ops.convert(graph.distance, "f32"), f32(2)), f32(-0.001))
    model = graph.model(graph.attention(ops.add(graph.mask("additive"), bias)))
    assert "mask is not causal" in reason_for_leaving(model)


def test_a_mask_that_depends_on_the_tokens():
    graph = AttentionGraph()
    mask = ops.add(graph.mask("additive"), ops.reduce_max(graph.query, i64([3]), keep_dims=True))
    assert "tokens themselves" in reason_for_leaving(graph.model(graph.attention(mask)))


def test_the_padding_mask_also_feeds_an_output():
    graph = AttentionGraph()
    model = graph.model(graph.attention(graph.mask()), ops.reduce_sum(graph.padding, i64([1])))
    assert "output 1" in reason_for_leaving(model)


def test_the_cache_also_feeds_an_output():
    graph = AttentionGraph()
    model = graph.model(graph.attention(graph.mask()), ops.relu(graph.past_key))
    assert "cache is also read" in reason_for_leaving(model)


def test_heads_that_are_tiled_rather_than_grouped():
    graph = AttentionGraph()
    graph.repeat_heads = lambda cache, size: ops.tile(cache, i64([1, 2, 1, 1]))
    assert "consecutive groups" in reason_for_leaving(graph.model(graph.attention(graph.mask())))


def test_a_state_that_starts_from_an_input():
    graph = AttentionGraph(beam=False)
    graph.past_key.set_argument(0, graph.add_input("initial", [-1, 2, -1, 16]).output(0))
    assert "may not start empty" in reason_for_leaving(graph.model(graph.attention(graph.mask())))


def sliced(x, start, stop, step):
    return ops.slice(x, i64([start]), i64([stop]), i64([step]), i64([2]))


MIXES_TOKENS = {
    "running sum": lambda x, graph: ops.cum_sum(x, i64(2)),
    "softmax over the sequence": lambda x, graph: ops.softmax(x, 2),
    "mean of the batch": lambda x, graph: ops.add(x, ops.reduce_mean(x, i64([0]), keep_dims=True)),
    "last token": lambda x, graph: sliced(x, -1, 2**62, 1),
    "first 4096 tokens": lambda x, graph: sliced(x, 0, 4096, 1),
    "as many tokens as channels": lambda x, graph: ops.slice(
        x, i64([0]), vector(dimension(x, 3)), i64([1]), i64([2])
    ),
    "reversed": lambda x, graph: sliced(x, -1, -(2**62), -1),
    "reshape for a transpose": lambda x, graph: ops.reshape(x, i64([0, -1, 4, 16]), special_zero=True),
    "outer product": lambda x, graph: ops.matmul(ops.matmul(x, x, False, True), x, False, False),
    "times the new length": lambda x, graph: ops.multiply(x, ops.convert(dimension(x, 2), "f32")),
    "times the whole length": lambda x, graph: ops.multiply(x, ops.convert(graph.total, "f32")),
    "index within the step": lambda x, graph: ops.add(x, column(ops.subtract(graph.query_index, graph.past))),
}


def column(values):
    return ops.unsqueeze(ops.convert(values, "f32"), i64(1))


@pytest.mark.parametrize("name", MIXES_TOKENS)
def test_tokens_that_meet_outside_attention(name):
    graph = AttentionGraph()
    reason = reason_for_leaving(graph.model(MIXES_TOKENS[name](graph.attention(graph.mask()), graph)))
    assert "each token apart" in reason or "outside attention" in reason


@pytest.mark.parametrize(("axis", "stop"), [(2, 7), (0, 11)])
def test_a_fixed_slice_that_is_just_as_long_as_the_proofs_own_step(axis, stop):
    graph = AttentionGraph()
    first = ops.slice(graph.attention(graph.mask()), i64([0]), i64([stop]), i64([1]), i64([axis]))
    assert "each token apart" in reason_for_leaving(graph.model(first))


def test_a_constant_that_is_read_twice_is_folded_once():
    value = i64(1)
    for _ in range(30):
        value = ops.add(value, value)
    assert constant_value(value.output(0)) == 2**30


def test_the_collector_stays_off_under_a_pass_while_another_thread_ends_its_own():
    class Calling(NodePass):
        ROOTS = ("opset13.ScaledDotProductAttention",)

        def rewrite(self, node):
            self.call()
            return False

    first, second, seen = Calling(), Calling(), []
    other = threading.Thread(target=run_passes, args=(stateful_attention(), second))
    began, ended = threading.Event(), threading.Event()
    first.call = lambda: (other.start(), began.wait(0.2))
    second.call = lambda: (began.set(), ended.wait(60), seen.append(gc.isenabled()))
    run_passes(stateful_attention(), first)
    ended.set()
    other.join()
    assert seen == [False] and gc.isenabled()


def test_selecting_logit_rows_again_changes_nothing():
    select_logit_rows(model := sdpa_to_paged_attention(stateful_attention("table")))
    nodes = model.get_ordered_ops()
    select_logit_rows(model)
    assert model.get_ordered_ops() == nodes


TABLE = np.random.default_rng(0).standard_normal((40, 16))


def vector(value):
    return ops.unsqueeze(value, i64(0))


def counted_from_padding(graph):
    counts = ops.subtract(ops.cum_sum(graph.padding, i64(1)), i64(1))
    new = ops.slice(counts, vector(graph.past), i64([2**62]), i64([1]), i64([1]))
    return ops.unsqueeze(ops.gather(f32(TABLE), ops.maximum(new, i64(0)), i64(0)), i64(1))


def looked_up_in_a_slice(graph):
    start = ops.slice(f32(TABLE), i64([0]), vector(graph.total), i64([1]))
    return ops.unsqueeze(
        ops.gather(start, graph.add_input("position_ids", [-1, -1], np.int64), i64(0)), i64(1)
    )


@pytest.mark.parametrize(
    ("embed", "name"),
    [
        (lambda graph: ops.gather(f32(TABLE), graph.query_index, i64(0)), "padded_positions"),
        (
            lambda graph: ops.slice(f32(TABLE), vector(graph.past), vector(graph.total), i64([1])),
            "padded_positions",
        ),
        (counted_from_padding, "token_positions"),
        (looked_up_in_a_slice, "position_ids"),
    ],
)
def test_a_model_that_works_out_its_own_positions(embed, name):
    graph = AttentionGraph()
    graph.key = ops.add(graph.key, embed(graph))
    rewrite = paged(graph.model(graph.attention(graph.mask())))
    assert name in {port.any_name for port in rewrite.model.inputs}
    assert rewrite.context_limit == len(TABLE)


def long_rope(switch):
    """Frequencies that change once the longest position passes `switch`, as Phi-3's do."""
    graph = AttentionGraph()
    positions = graph.add_input("position_ids", [-1, -1], np.int64)
    is_long = ops.greater_equal(ops.reduce_max(positions, i64([0, 1])), i64(switch))
    frequencies = ops.select(is_long, f32(TABLE[0]), f32(TABLE[1]))
    angles = ops.multiply(ops.unsqueeze(ops.convert(positions, "f32"), i64([1, 3])), frequencies)
    graph.key = ops.multiply(graph.key, ops.cos(angles))
    return graph.model(graph.attention(graph.mask()))


@pytest.mark.parametrize("switch", [8, 100, 4096])
def test_frequencies_that_depend_on_the_length(switch):
    rewrite = paged(long_rope(switch))
    assert (rewrite.position_switch, rewrite.context_limit) == (switch, 2**20)


def test_a_model_without_attention():
    x = ops.parameter([-1, 4], np.float32)
    assert "no attention" in reason_for_leaving(ov.Model([ops.relu(x)], [x]))


@pytest.mark.parametrize("function", [sdpa_to_paged_attention, fuse, select_logit_rows])
def test_a_path_is_not_a_model(function):
    with pytest.raises(pagedcl.InputError, match="read it first"):
        function("openvino_model.xml")
