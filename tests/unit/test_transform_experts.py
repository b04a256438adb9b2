"""Mixtures of experts become one op that computes the same, and what only looks like one is left alone."""

from contextlib import nullcontext

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pagedcl.transformations import fuse
from pagedcl.transformations.experts import fuse as fusing
from pagedcl.transformations.experts.block import find_block
from pagedcl.transformations.experts.proof import prove_tokens_apart
from pagedcl.transformations.experts.subgraph import Unproved
from tests.exports import model_path
from tests.oracle import kinds
from tests.subgraph.graphs import f32, i64
from tests.subgraph.mixtures import Mixture, grouped_router, silu, softmax_router, top
from tests.unit.paged_reference import run


def clamped(gate, up):
    gate = ops.minimum(gate, f32(1.5))
    return gate * ops.sigmoid(gate * f32(1.7)) * (ops.clamp(up, -1.5, 1.5) + f32(1))


def softmax_after(logits, top_k):
    weights, ids = top(logits, top_k)
    return ids, ops.softmax(weights, 1)


def squared_weights(logits, top_k):
    ids, weights = softmax_router(logits, top_k)
    return ids, weights * weights


def scaled_by_expert(logits, top_k, picks=lambda ids: ids):
    """As in Gemma 4."""
    ids, weights = softmax_router(logits, top_k)
    return ids, weights * ops.gather(f32([0.5, 1, 2, 3]), picks(ids), i64(0))


def scaled_by_another_expert(logits, top_k):
    return scaled_by_expert(logits, top_k, reversed_along(1))


def two_votes(logits, top_k):
    """Both may name one expert."""
    weights, ids = zip(*(top(keys, 1) for keys in (logits, ops.abs(logits))), strict=True)
    return ops.concat(list(ids), 1), ops.concat(list(weights), 1)


def cut_from_more(matrices):
    """As when a 16-bit model's gate and up are one constant that the exporter did not fold."""
    both = ops.convert(ops.constant(np.concatenate([-matrices, matrices], -1).astype(np.float16)), "f32")
    whole = ops.transpose(ops.transpose(both, i64([0, 2, 1])), i64([0, 2, 1]))
    return ops.split(whole, i64(-1), 2).output(1)


def fused(model):
    """The types of the fused model's nodes, once it is seen to compute what the CPU plugin does."""
    x = np.random.default_rng(1).standard_normal((2, 9, 64), np.float32)
    expected = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    fuse(model)
    if "Experts" in kinds(model):
        [actual] = run(model, {model.get_parameters()[0].get_friendly_name(): x})
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    return kinds(model)


MIXTURES = {
    "plain": Mixture(),
    "clamped": Mixture(
        gate=clamped, layout="interleaved", transposed=True, biased=True, router=softmax_after
    ),
    "cut weights": Mixture(transposed=True, stored=cut_from_more, gate=lambda gate, up: up * ops.relu(gate)),
    "groups": Mixture("non-zero", experts=8, router=grouped_router(), biased=True, layout="up first"),
    "groups by their best": Mixture(
        experts=8, router=grouped_router("softmax", "max", -np.inf, biased=False)
    ),
    "one choice": Mixture("non-zero", top_k=1, gate=lambda gate, up: ops.gelu(gate, "erf") * up),
    "no gate": Mixture(gate=lambda gate, up: ops.power(ops.relu(up), f32(2))),
    "every expert chosen": Mixture(top_k=4, norm=False),
    "grouped": Mixture("grouped", biased=True, gate=lambda gate, up: ops.gelu(gate, "tanh") * up),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_block_becomes_a_linear_a_router_and_the_experts(name):
    counts = fused(MIXTURES[name].model())
    assert counts.keys() - {
        "Parameter",
        "Result",
        "Constant",
        "Convert",
        "Reshape",
        "Split",
        "Transpose",
    } == {
        "Linear",
        "Router",
        "Experts",
    }


@pytest.mark.parametrize("leading", [(2, 9), (2, -1)])
def test_sizes_may_be_fixed(leading):
    assert fused(Mixture().model(leading))["Experts"] == 1


def test_a_factor_for_each_expert_follows_the_router():
    counts = fused(Mixture(router=scaled_by_expert).model())
    assert (counts["Experts"], counts["Router"], counts["TopK"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("spelling", "router"),
    [
        ("dense", squared_weights),
        ("dense", scaled_by_another_expert),
        ("dense", two_votes),
        ("non-zero", two_votes),
    ],
)
def test_another_router_stays_and_feeds_the_experts(spelling, router):
    counts = fused(Mixture(spelling, router=router).model())
    assert (counts["Experts"], counts["Router"]) == (1, 0)


def first_columns(count):
    return lambda found: ops.slice(found, i64([0]), i64([count]), i64([1]), i64([1]))


def reversed_along(axis):
    return lambda value: ops.slice(value, i64([-1]), i64([-(2**62)]), i64([-1]), i64([axis]))


SPOILT = {
    "another activation": Mixture(gate=lambda gate, up: ops.mish(gate) * up),
    "another slope": Mixture(gate=lambda gate, up: ops.swish(gate, f32(1.01)) * up),
    "a distant clamp": Mixture(gate=lambda gate, up: ops.clamp(silu(gate, up), -6e4, 6e4)),
    "scaled results": Mixture(results=lambda results: results * f32(1.01)),
    "another expert's weight": Mixture(table=reversed_along(1)),
    "another token's weight": Mixture(table=reversed_along(0)),
    "a small capacity": Mixture("non-zero", found=first_columns(10)),
    "a large capacity": Mixture("non-zero", found=first_columns(500)),
}


@pytest.mark.parametrize("name", SPOILT)
def test_what_is_not_quite_a_mixture_is_left(name):
    model = SPOILT[name].model()
    fuse(model)
    assert "Experts" not in kinds(model)


@pytest.mark.parametrize(
    ("options", "apart"),
    [
        ({"gate": lambda gate, up: ops.relu(gate) * ops.sigmoid(up)}, True),
        ({"results": lambda results: ops.cum_sum(results, i64(0))}, False),
        ({"results": reversed_along(0)}, False),
        ({"found": first_columns(3)}, False),
    ],
)
def test_paging_asks_only_that_tokens_stay_apart(options, apart):
    total = Mixture("non-zero", **options).model().get_results()[0].input_value(0).get_node().input_value(1)
    with nullcontext() if apart else pytest.raises(Unproved):
        prove_tokens_apart(find_block(total))


def test_layers_share_a_proof_and_no_weight_is_copied(monkeypatch):
    proofs, prove = [], fusing.prove_mixture
    monkeypatch.setattr(fusing, "prove_mixture", lambda block: proofs.append(1) or prove(block))
    model = ov.Core().read_model(model_path("experts/current/qwen3_moe_int4"))
    stored = [node.data for node in model.get_ops() if node.get_type_name() == "Constant"]
    fuse(model)
    matrices = [
        each for node in model.get_ops() if node.get_type_name() == "Experts" for each in node.matrices
    ]
    assert len(proofs) == 1 and len(matrices) == 2 * 3
    assert all(any(np.may_share_memory(each.values, data) for data in stored) for each in matrices)
