"""Masks among new tokens, and each key's share of the attention. test_attention_variants.py combines them."""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.arrays import to_device
from pagedcl.cl_kernels.launch import replay
from tests.single_layer.attention_reference import (
    PagedStep,
    assert_rows_close,
    assert_scores_close,
    each_backend,
    random_masks,
)

MIXED = [(300, 1), (0, 21), (5, 0), (0, 0), (130, 18)]


@each_backend
def test_masks_and_scores_on_each_back_end(backend):
    """Only masked sequences have many tokens, which spares a kernel. On a GPU they fill several tiles."""
    many = 150 if pagedcl.get_device().caps.is_gpu else 19
    lengths = [(0, many), (150, 18), (7, 0), (45, many + 14)]
    masks = random_masks(np.random.default_rng(0), lengths, ["tree", "scattered", None, "spans"])
    step = PagedStep(lengths, 2, 1, 16, 16, backend=backend, workers=5, masks=masks)
    step.check(score_window=[2, 30, 1, 0])


def test_sequences_without_a_mask_keep_their_kernels_and_their_bits():
    step, masks = PagedStep(MIXED, 2, 1, 16, 16), [None] * 4 + [np.ones((18, 18), bool)]
    rows = to_device(step.attention.device, step.query).as_rows()

    def programs(**options):
        plan = step.attention.plan(*step.description, **options)
        return [each.program for each in step.attention.bind(plan, rows, None, None, step.cache, rows)]

    assert programs(mask=[None] * 5) == programs()
    assert set(programs(mask=masks)) > set(programs())
    alone = PagedStep([(0, 21), (0, 18)], 2, 1, 16, 16)
    plain, masked = alone.run()[0], alone.run(alone.attention.plan(*alone.description, mask=masks[-2:]))[0]
    np.testing.assert_array_equal(masked[:21], plain[:21])
    assert not np.array_equal(masked[21:], plain[21:])


def test_bound_launches_follow_each_refills_masks_and_windows(device):
    rng = np.random.default_rng(0)
    kinds = [
        (MIXED, ["tree"] * 5, 3),
        ([(400, 1), (3, 1)], [None] * 2, 1),
        ([(15, 21)] * 3, ["spans"] * 3, 99),
    ]
    attention = pagedcl.PagedAttention(2, 1, 16, 16, workers=7)
    plan, cache = attention.reserve_plan(64, 5, 40, max_mask=21), attention.new_cache(40)
    query, out = (to_device(device, np.zeros((64, 32), np.float16)).as_rows() for _ in range(2))
    scores = device.zeros(4 * 40 * 16)
    launches = attention.bind(plan, query, None, None, cache, out, scores=scores)
    for lengths, masks, window in kinds:
        step = PagedStep(lengths, 2, 1, 16, 16, masks=random_masks(rng, lengths, masks))
        cache.write(step.keys, step.values, np.arange(len(step.keys)))
        device.write(query.buffer, step.query)
        attention.plan(*step.description, mask=step.masks, score_window=window, into=plan)
        replay(device.queue, launches)
        assert_rows_close(
            device.download(out.buffer, (plan.tokens, 2, 16), np.float16), step.exact()[0], 1e-2
        )
        assert_scores_close(
            device.download(scores, (plan.keys,), np.float32), step.exact_scores(window), 1e-2
        )
    with pytest.raises(pagedcl.CapacityError, match="reserved for 21 tokens in a mask, not 22"):
        attention.plan([0], [0, 22], [[0, 1]], mask=[np.ones((22, 22), bool)], into=plan)


@pytest.mark.parametrize("lengths", [MIXED, [(5, 0)], []])
def test_any_plan_gives_scores_even_if_its_arrays_have_changed(lengths):
    step = PagedStep(lengths, 2, 1, 16, 16)
    description = [np.array(each, np.int32) for each in step.description]
    plan = step.attention.plan(*description)
    for each in description:
        each[:] = 0
    assert_scores_close(step.run(plan, return_scores=True)[2], step.exact_scores(), 1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": [None]}, "each of the 2 sequences"),
        ({"mask": True}, "each of the 2 sequences"),
        ({"mask": [None, np.ones((2, 2))]}, r"mask 1 must be bool of shape \(2, 2\), not float64"),
        ({"mask": [np.ones((1, 4), bool), None]}, r"mask 0 must be bool of shape \(1, 1\)"),
        ({"score_window": -1}, "score_window must be a whole number"),
        ({"score_window": [1, -1]}, "score_window holds -1"),
        ({"score_window": [1, 2, 3]}, "one for each sequence"),
    ],
)
def test_wrong_masks_and_windows(options, message):
    with pytest.raises(pagedcl.InputError, match=message):
        pagedcl.PagedAttention(2, 1, 16, 16).plan([3, 0], [0, 1, 3], [[0], [1]], **options)
