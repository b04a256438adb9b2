"""The sampling kernels against float64."""

import numpy as np
import pytest

from pagedcl.cl_kernels import Rows
from pagedcl.cl_kernels.sampling import Adjustments, Sampler, SamplingParams, UnreadToken, bias_table


def choose(device, logits, row_params, adjustments=None, sampler=None):
    """Sample from rows that are padded with numbers that would win."""
    rows, vocabulary = logits.shape
    padded = np.full((rows + 1, vocabulary + 3), 1e9, np.float32)
    padded[1:, :vocabulary] = logits
    sampler = sampler or Sampler(device, vocabulary, rows)
    source = Rows(device.upload(padded), "f32", vocabulary + 3, offset=vocabulary + 3)
    return sampler.sample(source, row_params, adjustments).wait().copy()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def probabilities(logits, params):
    """Temperature, top-k, top-p and min-p, in the order that transformers applies them."""
    p = np.exp(log_softmax(logits / np.float64(params.temperature)))
    order = np.argsort(-p)
    p[order[params.top_k or len(p) :]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= params.top_p * p.sum()]] = 0
    p[p < params.min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize("vocabulary", [1, 7, 2048, 2049, 128_256, 600_000])
def test_greedy_is_the_first_argmax(device, vocabulary):
    logits = np.random.default_rng(0).normal(-50, 3, (4, vocabulary)).astype(np.float32)
    logits[1, -1] = 0
    logits[2, vocabulary // 3 :] = 0
    logits[3, 1::2] = np.nan
    assert (
        choose(device, logits, [SamplingParams()] * 4)["token"].tolist()
        == np.nanargmax(logits, axis=1).tolist()
    )


def test_a_row_without_a_usable_logit_gives_a_valid_token_and_says_so(device):
    logits = np.array([[np.nan] * 5, [-np.inf] * 5] * 2, np.float32)
    choices = choose(
        device,
        logits,
        [SamplingParams(), SamplingParams(), *[SamplingParams(temperature=1, top_k=2, top_p=0.5)] * 2],
    )
    assert choices["token"].tolist() == [0] * 4
    assert not np.isfinite(choices["score"]).any()


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(temperature=1),
        SamplingParams(temperature=0.6, top_k=5),
        SamplingParams(temperature=1.5, top_p=0.8),
        SamplingParams(temperature=2, top_k=9, top_p=0.7),
        SamplingParams(temperature=1, min_p=0.2),
        SamplingParams(temperature=1, top_p=0),
        SamplingParams(temperature=1, top_k=1000),
    ],
)
def test_draws_follow_the_distribution(device, params):
    draws = 2000
    logits = np.random.default_rng(1).normal(10, 1.5, 24).astype(np.float32)
    logits[3] = -np.inf
    row_params = [params._replace(seed=index % 40, draw=index // 40) for index in range(draws)]
    counts = np.bincount(choose(device, np.tile(logits, (draws, 1)), row_params)["token"], minlength=24)
    expected = draws * probabilities(logits, params._replace(top_p=max(params.top_p, 1e-9)))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize(
    "params", [SamplingParams(temperature=900, top_k=6), SamplingParams(temperature=0.01, top_p=0.6)]
)
def test_cutoffs_are_exact_among_close_logits_of_a_large_vocabulary(device, params):
    random = np.random.default_rng(2)
    logits = random.normal(0, 1, 50_000).astype(np.float32)
    logits[random.choice(50_000, 8, replace=False)] = 9 + 1e-3 * np.arange(8)
    tokens = choose(device, np.tile(logits, (80, 1)), [params._replace(seed=seed) for seed in range(80)])[
        "token"
    ]
    assert set(tokens) == set(np.flatnonzero(probabilities(logits, params)))


@pytest.mark.parametrize("spread", [0.01, 1, 8])  # with the first, too many tokens lie near a cutoff to list
def test_a_cutoff_keeps_what_a_sort_would(device, spread):
    logits = np.random.default_rng(6).normal(5, spread, 150_001).astype(np.float32)
    filters = [
        (50, 1, 0),
        (0, 0.9, 0),
        (0, 0.05, 0),
        (40, 0.8, 0),
        (20_000, 0.95, 0),
        (0, 1, 0.1),
        (9, 1, 0.5),
    ]
    row_params = [SamplingParams(0, 0, 0.7, *each) for each in filters]
    sampler = Sampler(device, len(logits), len(filters))
    choose(device, np.tile(logits, (len(filters), 1)), row_params, sampler=sampler)
    cutoffs = device.download(sampler._cutoffs, (len(filters),), [("peak", "f4"), ("deepest", "u4")])
    for params, (peak, deepest) in zip(row_params, cutoffs.tolist(), strict=True):
        depths = (peak - logits.astype(np.float64)) / params.temperature
        expected = min(depths[probabilities(logits, params) > 0].max(), 32)
        kept = min(depths[depths <= deepest / 2**25 + 1e-5].max(), 32)
        # Rounding may move top-p's cutoff past tokens that have a millionth of the probability together.
        between = (depths > min(kept, expected) + 2e-5) & (depths <= max(kept, expected))
        assert np.exp(-depths[between]).sum() <= (params.top_p < 1) * 1e-6 * np.exp(-depths).sum()


def test_a_row_does_not_depend_on_its_neighbours(device):
    logits = np.random.default_rng(3).normal(0, 1, (4, 5000)).astype(np.float32)
    row_params = [
        SamplingParams(),
        SamplingParams(7, 1, 1.0),
        SamplingParams(7, 2, 1.0, top_p=0.9),
        SamplingParams(8, 2, 1.0, top_k=40, top_count=2),
    ]
    alone = [
        choose(device, row[None], [params])["token"][0]
        for row, params in zip(logits, row_params, strict=True)
    ]
    assert choose(device, logits, row_params)["token"].tolist() == alone


def test_log_probabilities(device):
    logits = np.random.default_rng(4).normal(20, 3, (2, 5000)).astype(np.float32)
    logits[0, [9, 4000]] = 40
    choices = choose(
        device, logits, [SamplingParams(top_count=20), SamplingParams(seed=1, temperature=50, top_count=0)]
    )
    for row, choice in zip(logits, choices, strict=True):
        assert choice["log_probability"] == pytest.approx(log_softmax(row)[choice["token"]], abs=2e-5)
    [given] = choose(device, logits[:1], [SamplingParams(top_count=0, given_token=77)])
    assert given["log_probability"] == pytest.approx(log_softmax(logits[0])[77], abs=2e-5)
    order = np.argsort(-logits[0], kind="stable")[:20]
    assert choices["top_tokens"][0].tolist() == order.tolist()
    np.testing.assert_allclose(choices["top_log_probabilities"][0], log_softmax(logits[0])[order], atol=2e-5)


def test_a_bias_comes_before_the_penalties(device):
    logits = np.array([[3, 2, -1, 1, -2]] * 2, np.float32)
    seen = np.array([[0, 0], [1, 2], [2, 0], [5, 1]], np.int32)
    params = SamplingParams(repetition=2, presence=0.5, frequency=0.25, top_count=5)
    adjustments = Adjustments(seen, bias_table({2: 4, 4: -0.5, 6: 1}))
    plain, adjusted = choose(device, logits, [params] * 2, {1: adjustments})
    for choice, expected in (plain, logits[0]), (adjusted, [3 / 2, 2 / 2 - 0.5 - 2 * 0.25, 3 / 2, 1, -2.5]):
        expected = log_softmax(np.array(expected))[choice["top_tokens"][:5]]
        np.testing.assert_allclose(choice["top_log_probabilities"][:5], expected, atol=1e-5)


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(3, 0, 1.0, top_k=5, top_p=0.9)])
def test_a_mask_is_like_logits_of_minus_infinity(device, params):
    random = np.random.default_rng(5)
    logits = random.normal(0, 1, (24, 5001)).astype(np.float32)
    allowed = random.random((24, 5024)) < np.geomspace(0.002, 0.9, 24)[:, None]
    allowed[0], allowed[1], allowed[2, 64:], allowed[2, 63] = True, False, False, True
    masks = list(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    masks[0], masks[2] = None, masks[2][:2]
    masked = choose(device, logits, [params] * 24, dict(enumerate(Adjustments(mask=each) for each in masks)))
    expected = choose(device, np.where(allowed[:, :5001], logits, -np.inf), [params] * 24)
    assert masked[["token", "score"]].tolist() == expected[["token", "score"]].tolist()
    assert np.isfinite(masked["score"]).tolist() == [row != 1 for row in range(24)]


def test_feed_replaces_only_the_placeholders(device):
    sampler = Sampler(device, 9, 2)
    choose(device, np.eye(9, dtype=np.float32)[[7, 3]], [SamplingParams()] * 2, sampler=sampler)
    ids = device.upload(np.array([4, 0, 0, 5, 0, 0], np.int32))
    sampler.feed(ids, [UnreadToken(1, row=1), UnreadToken(4, row=0)])
    assert device.download(ids, (6,), np.int32).tolist() == [4, 3, 0, 5, 7, 0]
