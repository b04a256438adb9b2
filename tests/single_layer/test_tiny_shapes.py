"""Every hand-written kernel of a model's layers, on shapes small enough for Oclgrind.

Under it, any race or stray access fails .ci/run.
"""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.checks.experts import RandomExperts
from pagedcl.cl_kernels.checks.recurrent_step import KnownLayer
from tests.single_layer import test_experts as experts
from tests.single_layer import test_recurrent as recurrent
from tests.single_layer.attention_reference import PagedStep, check_sdpa
from tests.single_layer.test_heads import check_raw_step
from tests.single_layer.test_linear import check_linear


def test_paged_attention_with_split_work():
    step = PagedStep([(1500, 1), (3, 10), (0, 0)], 2, 1, 8, 24, workers=3)
    plan = step.attention.plan(*step.description)
    assert (plan.items()["part"] >= 0).any()
    step.check(plan)


def test_every_variant_with_a_quantised_cache():
    step = PagedStep([(40, 1), (20, 9)], 2, 2, 5, 3, block_size=4, kv_dtype="u4", sliding_window=19,
                     alibi_slopes=[0.1, 0.2], softcap=5.0, sinks=[0.0, 1.0])  # fmt: skip
    step.check(from_cache=True)
    before = step.cache.read(range(4))
    step.cache.swap_in(step.cache.swap_out([0]), [1])
    np.testing.assert_array_equal(step.cache.read(range(4, 8))[0], before[0])


def test_norms_and_rope_on_the_way_to_attention(device):
    for lengths in [(700, 1), (2, 1)], [(3, 10)]:
        check_raw_step(device, lengths, 2, 1, 16, 8, workers=3, normed=2, rotary=16)


def test_a_latent_cache():
    PagedStep([(20, 1)], 2, 1, 24, 16, "f32", latent=True).check()


def test_sdpa_with_a_mask():
    check_sdpa(1, 2, 1, 9, 21, 7, 9, mask=np.random.default_rng(0).random((9, 21)) < 0.7)
    check_sdpa(1, 1, 1, 1, 400, 8, 8, "bf16", workers=2)


def test_merging_and_the_block_table(device):
    out, lse = pagedcl.merge_states(*[np.ones((3, 4), np.float16), np.zeros((3, 2), np.float32)] * 2)
    np.testing.assert_allclose([out.mean(), lse.mean()], [1, np.log(2)], rtol=1e-5)
    table = pagedcl.BlockTable(2, 3)
    table.append(1, [4, 5, 6])
    table.commit()
    assert device.download(table.buffer, (6,), np.int32).tolist() == [0, 0, 0, 4, 5, 6]


@pytest.mark.parametrize(("kind", "inputs"), [("f16", 21), ("u4", 32), ("nf4", 32)])
def test_linear(kind, inputs):
    check_linear([1, 5], inputs, [10, 10], kind, fused=True, gate="silu")


def test_experts(device):
    experts.check_routing(device, experts.GROUPED, tokens=2)
    random = RandomExperts(device, 2, 2, (32, 6, 10), "f16", fused=True)
    for ids in ([[1, -1]], [[1, 0], [1, 1], [2, 1]]):
        experts.check_experts(random, np.array(ids), np.full((len(ids), 2), 0.5))


def test_recurrent_layers(device):
    for known in (
        KnownLayer.convolution(device, 6, 3),
        KnownLayer.delta_rule(device, 2, 1, 8, 4),
        KnownLayer.selective_scan(device, 2, 1, 4, 8),
    ):
        recurrent.check(known, [(5, 1), (0, 3)])
