"""Fusions keep a model's results, and leave alone what only looks like their pattern."""

import gc
import weakref
from collections import Counter

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pagedcl.transformations import describe_weight, fuse, page_attention, release, select_logit_rows
from tests.subgraph.graphs import AttentionGraph, f32, i64, oracle
from tests.unit.paged_reference import assert_matches_original, run

RNG = np.random.default_rng(0)


def random(*shape):
    return f32(RNG.standard_normal(shape))


def project(x, outputs=8):
    return ops.matmul(x, random(outputs, 8), False, True)


def fused(build, *shapes):
    """Fuses build(*inputs), checks its results against the CPU plugin's, and counts its nodes."""
    shapes = shapes or [(2, 3, 8)]
    inputs = [ops.parameter([-1, *shape[1:]], np.float32, name=f"x{i}") for i, shape in enumerate(shapes)]
    outputs = build(*inputs)
    model = ov.Model(list(outputs) if isinstance(outputs, tuple) else [outputs], inputs)
    values = {f"x{i}": RNG.standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}
    expected = oracle(model).infer(list(values.values()))
    del outputs, inputs
    model = model.clone()
    fuse(model)
    for index, got in enumerate(run(model, values)):
        np.testing.assert_allclose(got, expected[index], rtol=1e-4, atol=1e-4)
    return Counter(node.get_type_name() for node in model.get_ops() if node.get_input_size())


def mean_square(x, axis=-1):
    return ops.add(ops.reduce_mean(ops.multiply(x, x), i64([axis]), keep_dims=True), f32(0.01))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: ops.divide(x, ops.sqrt(mean_square(x))),
        lambda x: ops.multiply(ops.power(mean_square(x, 2), f32(-0.5)), x),
        lambda x: ops.multiply(random(8), ops.multiply(x, ops.power(ops.sqrt(mean_square(x)), f32(-1)))),
    ],
)
def test_spellings_of_rms_norm(norm):
    assert fused(norm) == {"RMSNorm": 1, "Result": 1}


@pytest.mark.parametrize(
    "almost",
    [
        lambda x: ops.divide(x, ops.sqrt(mean_square(x, axis=1))),
        lambda x: ops.divide(x, mean_square(x)),
        lambda x: ops.multiply(x, ops.sqrt(mean_square(x))),
        lambda x: ops.divide(ops.relu(x), ops.sqrt(mean_square(x))),
    ],
)
def test_what_is_not_rms_norm(almost):
    assert "RMSNorm" not in fused(almost)


@pytest.mark.parametrize(
    "gate", [ops.swish, ops.relu, lambda x: ops.gelu(x, "erf"), lambda x: ops.gelu(x, "tanh")]
)
def test_a_gated_mlp_is_two_linears(gate):
    def mlp(x):
        normalised = ops.divide(x, ops.sqrt(mean_square(x)))
        up = ops.add(project(normalised), random(8))
        return ops.add(x, project(ops.multiply(up, gate(project(normalised)))))

    assert fused(mlp) == {"Linear": 2, "Result": 1}


def second_half_gated(x):
    first, second = ops.split(project(x), i64(-1), 2).outputs()
    return ops.multiply(first, ops.swish(second))


def used_twice(x):
    gated, up = project(x), project(x)
    return ops.multiply(ops.swish(gated), up), up


def squared(x):
    y = project(x)
    return ops.multiply(ops.relu(y), y)


def bias_on_one_branch(x):
    y = project(x)
    return ops.add(y, random(8)), y


@pytest.mark.parametrize(
    "build",
    [
        second_half_gated,
        used_twice,
        squared,
        bias_on_one_branch,
        lambda x: ops.multiply(ops.swish(project(x), f32(2)), project(x)),
        lambda x: ops.add(project(x), random(3, 1)),
        lambda x: ops.add(project(x), project(x)),
        lambda x: ops.add(project(x), ops.reduce_mean(x, i64([0]), keep_dims=True)),
        lambda x: ops.matmul(x, random(8, 5), False, False),
        lambda x: ops.matmul(x, random(3, 5), True, False),
        lambda x: (
            project(x, 4),
            ops.matmul(x, ops.convert(ops.constant(np.ones((8, 2), "f2")), "f32"), False, False),
        ),
    ],
)
def test_near_misses_of_linear_keep_their_results(build):
    fused(build)


def test_an_addend_that_may_broadcast_is_no_residual():
    assert fused(lambda x, other: ops.add(project(x), other), (2, 3, 8), (1, 3, 8))["Add"] == 1


def test_a_deep_model_whose_shapes_are_all_static():
    x = value = ops.parameter([1, 1, 8], np.float32)
    for _ in range(1500):
        value = ops.tanh(value)
    model = ov.Model([ops.add(project(x), value)], [x])
    fuse(model)
    assert model.get_results()[0].input_value(0).get_node().residual == value.output(0)


def part(x, start, stop):
    return ops.slice(x, i64([start]), i64([stop]), i64([1]), i64([-1]))


@pytest.mark.parametrize(
    ("rotate", "count"),
    [
        (lambda x: [ops.negative(part(x, 4, 8)), part(x, 0, 4)], 1),
        (lambda x: [part(x, 4, 8), ops.negative(part(x, 0, 4))], 0),
        (lambda x: [ops.negative(part(x, 3, 8)), part(x, 0, 3)], 0),
        (lambda x: [ops.negative(part(ops.relu(x), 4, 8)), part(x, 0, 4)], 0),
    ],
)
def test_only_a_true_rotation_is_rope(rotate, count):
    def rope(x, cos, sin):
        return ops.add(ops.multiply(x, cos), ops.multiply(ops.concat(rotate(x), 3), sin))

    assert fused(rope, (2, 3, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8))["RoPE"] == count


@pytest.mark.parametrize(
    ("adjust", "count"),
    [
        (lambda scores: scores, 1),
        (lambda scores: ops.divide(ops.add(scores, random(6)), f32(3)), 1),
        (lambda scores: ops.select(ops.constant(np.tri(5, 6, dtype=bool)), scores, f32(-np.inf)), 1),
        (lambda scores: ops.select(ops.constant(np.tri(5, 6, dtype=bool)), scores, f32(-1)), 0),
        (lambda scores: ops.multiply(scores, random(6)), 0),
        (ops.tanh, 0),
    ],
)
def test_decomposed_attention(adjust, count):
    def attention(query, key, value):
        scores = ops.matmul(ops.multiply(query, f32(0.5)), key, False, True)
        return ops.matmul(ops.softmax(adjust(scores), -1), value, False, False)

    assert fused(attention, (2, 3, 5, 8), (2, 3, 6, 8), (2, 3, 6, 4))["ScaledDotProductAttention"] == count


def test_logit_rows_leave_other_outputs_whole():
    graph = AttentionGraph()
    hidden = ops.relu(graph.attention(graph.mask("table")))
    model = graph.model(ops.tanh(hidden), hidden)
    rewrite = page_attention(model)
    select_logit_rows(rewrite.model)
    assert_matches_original(model, rewrite, last_rows_only=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("element", ["u8", "i8", "u4", "i4"])
def test_a_compressed_weight_is_described(element, groups, transposed):
    lowest = -8 if element[0] == "i" else 0
    codes = RNG.integers(lowest, lowest + 16, (6, groups, 16 // groups))
    scales = RNG.standard_normal((6, groups, 1)).astype(np.float16)
    zero_points = RNG.integers(0, 16, (6, groups, 1)) * (lowest == 0)

    def stored(values, name):
        values = np.moveaxis(values, 0, -1) if transposed else values
        constant = ov.op.Constant(getattr(ov.Type, name), ov.Shape(values.shape), values.ravel().tolist())
        return ops.convert(constant, "f16")

    shifted = stored(codes, element)
    if lowest == 0:
        shifted = ops.subtract(shifted, stored(zero_points, element))
    matrix = ops.reshape(
        ops.multiply(shifted, stored(scales, "f16")), i64([16, 6] if transposed else [6, 16]), False
    )
    weight = describe_weight(ops.convert(matrix, "f32").output(0), transposed)
    assert (weight.code_type, weight.shape, weight.groups) == (element, (6, 16), groups)
    np.testing.assert_array_equal(
        weight.floats(), ((codes - zero_points) * scales.astype(float)).reshape(6, 16)
    )


def test_scales_that_differ_within_a_group_are_not_described():
    codes = ops.convert(ops.constant(np.ones((6, 16), np.uint8)), "f32")
    assert describe_weight(ops.multiply(codes, random(1, 16)).output(0)) is None


def test_a_bf16_weight_is_labelled_as_such():
    constant = ov.op.Constant(ov.Type.bf16, ov.Shape([1, 2]), [1.5, -3.0])
    values = describe_weight(ops.convert(constant, "f32").output(0)).values
    assert values.dtype == ml_dtypes.bfloat16 and values.tolist() == [[1.5, -3.0]]


def test_a_released_model_lets_go_of_its_weights():
    values = np.ones((16, 16), np.float32)
    alive = weakref.ref(values)
    graph = AttentionGraph()
    weight = ov.op.Constant(values, shared_memory=True)
    graph.query = ops.matmul(graph.query, weight, False, True)
    paged = page_attention(graph.model(graph.attention(graph.mask("table")))).model
    fuse(paged)
    del values, weight, graph
    gc.collect()
    assert alive() is not None
    release(paged)
    del paged
    gc.collect()
    assert alive() is None
