"""Recurrent layers are paged if they compute what our ops do, however they are spelled, and else left."""

import gc

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino._offline_transformations import paged_attention_transformation

import pagedcl
from pagedcl.transformations import LEADING_MASK, RecurrentOp, fuse, page_attention, select_logit_rows
from tests.exports import model_path
from tests.oracle import kinds
from tests.subgraph.graphs import AttentionGraph, dimension, f32, i64, variable
from tests.unit.paged_reference import assert_matches_original

CONV_128, CONV_96 = ("CausalConv", (4, 128)), ("CausalConv", (4, 96))
STATES = {
    "qwen3_5_text": [CONV_96, ("GatedDeltaRule", (4, 16, 8))] * 2,
    "lfm2": [("CausalConv", (3, 64))] * 2,
    "granitemoehybrid": [CONV_128, ("SelectiveScan", (8, 8, 16))] * 2,
}
HEADS, ROWS, COLUMNS = 4, 6, 3
END = 2**62


def read(name):
    return ov.Core().read_model(model_path(f"hybrids/{name}"))


def recurrent_ops(rewrite):
    return [node for node in rewrite.model.get_ordered_ops() if isinstance(node, RecurrentOp)]


class Hybrid(AttentionGraph):
    """Attention, and beside it one recurrent layer, which reads inputs of its own."""

    def tokens(self, name, *shape, masked=True):
        value = self.add_input(name, [-1, -1, *shape])
        start = ops.unsqueeze(self.past, i64(0))
        kept = ops.convert(ops.slice(self.padding, start, i64([END]), i64([1]), i64([1])), "f32")
        return ops.multiply(value, ops.unsqueeze(kept, i64(range(2, 2 + len(shape))))) if masked else value

    def state(self, *shape, start=0, reordered=True):
        self.variable = variable("memory", [-1, *shape])
        initial = ops.broadcast(f32(start), ops.concat([self.batch, i64(shape)], 0))
        past = ops.read_value(initial, self.variable)
        return ops.gather(past, self.beam, i64(0)) if reordered else past

    def finish(self, output, updated):
        self.sinks.append(ops.assign(ops.convert(updated, "f32"), self.variable))
        return self.model(self.attention(self.mask()), output)

    def loop(self, state, inputs, turn, backwards=False):
        """`turn` takes the state and one token of each input, and gives the output and the next state."""
        slices = [ops.parameter([-1, 1, *list(each.output(0).partial_shape)[2:]]) for each in inputs]
        carried = ops.parameter(state.output(0).partial_shape)
        output, updated = turn(carried, *(ops.squeeze(each, i64(1)) for each in slices))
        results = [
            ops.result(each) for each in (ops.constant([True]), ops.unsqueeze(output, i64(1)), updated)
        ]
        loop = ops.loop(dimension(inputs[0], 1), ops.constant(True))
        loop.set_function(ov.Model(results, [*slices, carried]))
        loop.set_special_body_ports([-1, 0])
        way = (-1, -1, 1, 0, 1) if backwards else (0, 1, 1, -1, 1)
        for parameter, value in zip(slices, inputs, strict=True):
            loop.set_sliced_input(parameter, value.output(0), *way)
        loop.set_merged_input(carried, state.output(0), results[2].output(0))
        outputs = loop.get_concatenated_slices(results[1].output(0), 0, 1, 1, -1, 1)
        last = loop.get_iter_value(results[2].output(0), -1)
        loop.validate_and_infer_types()
        return self.finish(ops.tanh(outputs), last)


def convolution(change=None, masked=True, **state_options):
    """A sum of shifted slices, with the tokens first and no more history than it needs."""
    graph, weights = Hybrid(), np.random.default_rng(0).standard_normal((3, 6))
    x = graph.tokens("x", 6, masked=masked)
    joined = ops.concat([graph.state(2, 6, **state_options), x], 1)

    def part(start, stop):
        return ops.slice(joined, i64([start]), i64([stop]), i64([1]), i64([1]))

    parts = [part(0, -2), part(1, -1), part(2, END)]
    if change == "squares a token":
        parts[1] = ops.multiply(parts[1], parts[1])
    if change in ("has a branch for decode", "forgets in a prefill", "changes in a long step"):
        is_short = ops.less(dimension(x, 1), i64(100 if "long" in change else 2))
        other = parts[0] if "forgets" not in change else ops.multiply(parts[0], f32(0))
        parts[0] = ops.select(is_short, parts[0], ops.negative(other) if "long" in change else other)
    first, second, third = (ops.multiply(each, f32(row)) for each, row in zip(parts, weights, strict=True))
    output = ops.add(ops.add(first, second), third)
    if change == "has a bias":
        output = ops.swish(ops.add(output, f32(np.arange(6))))
    return graph.finish(output, part(0, 2) if change == "keeps the oldest tokens" else part(-2, END))


def column(vectors):
    return ops.unsqueeze(vectors, i64(-1))


def row(vectors):
    return ops.unsqueeze(vectors, i64(-2))


def delta_rule(change=None):
    """MatMuls on a state of [V, K], the inputs in another order, and the decay taken before the loop."""
    graph = Hybrid()
    order = [0, 1, 0, 1] if change == "tiles its key heads" else [0, 0, 1, 1]

    def normalized(x):
        terms = ops.abs(x) if change == "has another norm" else ops.multiply(x, x)
        return ops.divide(x, ops.sqrt(ops.add(ops.reduce_sum(terms, i64([-1]), keep_dims=True), f32(1e-5))))

    query, key = (ops.gather(normalized(graph.tokens(name, 2, ROWS)), i64(order), i64(2)) for name in "qk")
    decay = ops.exp(ops.negative(ops.abs(graph.tokens("g", HEADS))))
    inputs = [ops.sigmoid(graph.tokens("beta", HEADS)), graph.tokens("v", HEADS, COLUMNS), key, decay]

    def turn(state, beta, v, k, decay, q):
        decayed = ops.multiply(state, column(column(decay)))
        recalled = ops.matmul(
            state if change == "recalls before it decays" else decayed, column(k), False, False
        )
        error = ops.multiply(ops.subtract(column(v), recalled), column(column(beta)))
        updated = ops.add(decayed, ops.matmul(error, row(k), False, False))
        if change == "clamps its state":
            updated = ops.clamp(updated, -8, 8)
        output = ops.matmul(decayed if change == "reads the old state" else updated, column(q), False, False)
        return ops.squeeze(output, i64(-1)), updated

    inputs.append(ops.multiply(query, f32(0.3)))
    return graph.loop(graph.state(HEADS, COLUMNS, ROWS), inputs, turn, change == "runs backwards")


def scan(change=None):
    """Everything inside the loop, on a state of [N, P] and with one group."""
    graph = Hybrid()
    inputs = [graph.tokens("c", 1, ROWS), graph.tokens("b", 1, ROWS), graph.tokens("x", HEADS, COLUMNS)]
    inputs += [ops.negative(ops.abs(graph.tokens("g", HEADS))), ops.softplus(graph.tokens("dt", HEADS))]

    def turn(state, c, b, x, log_decay, dt):
        step = ops.multiply(dt, dt) if change == "squares its step" else dt
        added = ops.multiply(column(b), row(ops.multiply(x, column(step))))
        updated = ops.add(ops.multiply(state, column(column(ops.exp(log_decay)))), added)
        return ops.reduce_sum(ops.multiply(updated, column(c)), i64(-2)), updated

    return graph.loop(graph.state(HEADS, ROWS, COLUMNS), inputs, turn)


@pytest.mark.parametrize("name", STATES)
def test_export_is_paged_and_gives_the_same_logits_and_states(name):
    model = read(name)
    rewrite = page_attention(model, padded_batches=True)
    assert (rewrite.reason, rewrite.context_limit, rewrite.padding_reaches_state) == (None, 2**20, False)
    assert [(state.op, state.shape) for state in rewrite.states] == STATES[name]
    select_logit_rows(rewrite.model)
    fuse(rewrite.model)
    assert not kinds(rewrite.model).keys() & {"Loop", "GroupConvolution", "ReduceSum", "Identity", "Tile"}
    assert kinds(rewrite.model)["MatMul"] <= 1  # RoPE's angles
    assert_matches_original(model, rewrite, last_rows_only=True)


def test_the_ops_take_over_the_norms_the_repeated_heads_and_the_activation():
    conv, rule = recurrent_ops(page_attention(read("qwen3_5_text")))[:2]
    assert (conv.attributes["activation"], conv.bias) == ("silu", None)
    assert [rule.attributes[name] for name in ("num_k_heads", "normalize", "scale")] == [2, True, 0.25]


@pytest.mark.parametrize(
    ("build", "change", "attributes"),
    [
        (convolution, None, {"taps": 3, "history": 2, "activation": ""}),
        (convolution, "has a bias", {"activation": "silu"}),
        (convolution, "has a branch for decode", {"taps": 3}),
        (delta_rule, None, {"num_k_heads": 2, "k_head_size": ROWS, "normalize": True}),
        (delta_rule, "tiles its key heads", {"num_k_heads": 4}),
        (delta_rule, "has another norm", {"normalize": False}),
        (scan, None, {"num_groups": 1, "head_size": COLUMNS, "state_size": ROWS}),
    ],
)
def test_other_spellings_are_paged(build, change, attributes):
    model = build(change)
    rewrite = page_attention(model)
    assert (rewrite.reason, rewrite.padding_reaches_state) == (None, False)
    (node,) = recurrent_ops(rewrite)
    assert attributes.items() <= node.attributes.items()
    assert_matches_original(model, rewrite)


@pytest.mark.parametrize(
    ("build", "change", "reason"),
    [
        (convolution, "squares a token", "does not compute"),
        (convolution, "keeps the oldest tokens", "does not compute"),
        (convolution, "forgets in a prefill", "does not compute"),
        (convolution, "changes in a long step", "a test of the step's length"),
        (delta_rule, "recalls before it decays", "does not compute"),
        (delta_rule, "reads the old state", "does not compute"),
        (delta_rule, "clamps its state", "does not compute"),
        (delta_rule, "runs backwards", "does not go forwards"),
        (scan, "squares its step", "does not compute"),
    ],
)
def test_a_layer_that_computes_something_else_is_left(build, change, reason):
    rewrite = page_attention(build(change))
    assert "the state 'memory'" in rewrite.reason and reason in rewrite.reason
    assert len(rewrite.model.get_variables()) == 3


def test_a_state_must_start_as_zeros_and_follow_the_beams():
    assert "may not start as zeros" in page_attention(convolution(start=1)).reason
    assert "not all reordered by one input" in page_attention(convolution(reordered=False)).reason


def test_a_model_without_attention_is_left_with_that_reason():
    model = convolution()
    sinks = [sink for sink in model.get_sinks() if sink.get_variable_id() == "memory"]
    read_only = ov.Model([model.get_results()[1]], sinks, model.get_parameters())
    assert "a state is paged only beside" in page_attention(read_only).reason


def test_padding_that_would_change_a_state_is_reported():
    left, hole, right = (np.array([[1, 1, 1], mask], bool) for mask in ([0, 0, 1], [1, 0, 1], [1, 1, 0]))
    masked, unmasked = page_attention(convolution()), page_attention(convolution(masked=False))
    assert masked.padding_problem(left, 3) is None
    assert "padding after or between tokens" in masked.padding_problem(hole, 2)
    assert "padding after or between tokens" in masked.padding_problem(right, 3)
    assert "starts with padding" in unmasked.padding_problem(left, 3)
    assert masked.padding_problem(hole, 1) is None  # the state has been through it already
    assert unmasked.padding_problem(np.hstack([left, left[:, 2:]]), 1) is None


def test_only_padded_batches_need_the_leading_mask():
    plain, padded = (page_attention(read("lfm2"), padded_batches=flag) for flag in (False, True))
    names = [{port.any_name for port in each.model.inputs} for each in (plain, padded)]
    assert names[1] - names[0] == {LEADING_MASK}
    assert "a step of one token" in padded.padding_problem(np.array([[True], [False]]), 1)
    assert_matches_original(read("lfm2"), plain, batch=1)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_a_saved_model_reads_back_the_same(name, tmp_path):
    rewrite = page_attention(read(name))
    ov.save_model(rewrite.model, tmp_path / "paged.xml", compress_to_fp16=False)
    again = page_attention(pagedcl.Core().read_model(tmp_path / "paged.xml"))
    assert [(state.op, state.shape) for state in again.states] == STATES[name]
    for saved, made in zip(recurrent_ops(again), recurrent_ops(rewrite), strict=True):
        assert saved.attributes == pytest.approx(made.attributes)
    np.testing.assert_array_equal(recurrent_ops(again)[0].weight, recurrent_ops(rewrite)[0].weight)


def test_no_replaced_node_waits_for_the_collector():
    model = read("granitemoehybrid")
    gc.disable()
    try:
        nodes = page_attention(model).model.get_ops()
        readers = {
            t.get_node().get_instance_id() for n in nodes for o in n.outputs() for t in o.get_target_inputs()
        }
    finally:
        gc.enable()
    assert readers <= {node.get_instance_id() for node in nodes}


@pytest.mark.parametrize(
    ("name", "op"), [("qwen3_5_text", "PagedGatedDeltaNet"), ("granitemoehybrid", "PagedSelectiveSSM")]
)
def test_openvinos_recurrent_ops_are_refused_by_name(name, op):
    model = read(name)
    paged_attention_transformation(model)
    with pytest.raises(pagedcl.ModelError, match=f"PagedCausalConv1D and {op}"):
        page_attention(model)


def test_the_custom_gpu_ops_refuse_ours_by_name(tmp_path):
    with pytest.raises(pagedcl.ModelError, match="CausalConv has no custom op"):
        pagedcl.to_custom_gpu_ops(page_attention(convolution()).model, tmp_path)
