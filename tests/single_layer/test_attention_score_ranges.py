"""Scores that rise, fall and leap along the keys, which a running maximum and a soft cap have to follow.

On Hopper these reach each branch of hopper/mainloop.cl, and each way in which hopper/producer.cl copies.
"""

import numpy as np
import pyopencl.array
import pytest

import pagedcl
from tests.single_layer.attention_reference import (
    PagedStep,
    assert_rows_close,
    attend,
    check_sdpa,
    random_tensor,
)

KEYS, QUERIES, SIZE = 700, 40, 64
ALONG = np.linspace(0, 1, KEYS)
# What is added to each key's score.
PROFILES = {
    "level": 0 * ALONG,
    "rising": 60 * ALONG,
    "falling": -60 * ALONG,
    "falling gently": 14 - 14 * ALONG,
    "high": 12 + 4 * ALONG,
    "low": -25 - 4 * ALONG,
    "deep troughs": -300.0 * (np.arange(KEYS) % 3 > 0),
    "a leap early in a step": 200.0 * (np.arange(KEYS) == 260),
    "a leap late in a step": 25.0 * (np.arange(KEYS) == 380),
    # These span more powers of 2 than a float has, even under a cap of 50.
    "a leap from the depths": 400.0 * (np.arange(KEYS) == 261) - 200,
    "peaks and troughs": 300 - 600.0 * (np.arange(KEYS) % 3 > 0),
}


def check(query, key, value, mask=None, lse_tolerance=1e-4, **options):
    out, lse = pagedcl.sdpa(query, key, value, mask, return_lse=True, workers=1, **options)
    exact, exact_lse = attend(query[0], key[0], value[0], causal=False, mask=mask, **options)
    assert_rows_close(out[0], exact, 3e-3)
    np.testing.assert_allclose(lse[0], exact_lse, rtol=lse_tolerance, atol=3e-3)


def tensors_with_scores(profile):
    rng, keys = np.random.default_rng(0), len(profile)
    query, key, value = (random_tensor(rng, (1, 2, length, SIZE), "f16") for length in (QUERIES, keys, keys))
    query[..., 0], key[..., 0] = SIZE**0.5, profile
    return query, key, value


@pytest.mark.parametrize("softcap", [None, 5.0, 50.0, 1e9])
@pytest.mark.parametrize("profile", PROFILES)
def test_scores_of_any_profile(profile, softcap):
    check(*tensors_with_scores(PROFILES[profile]), softcap=softcap)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_many_steps_in_which_only_some_rows_change(softcap):
    query, key, value = tensors_with_scores(np.linspace(45, -5, 5001))
    query[:, :, :16, 0] = 0  # one subgroup's rows stay level
    check(query, key, value, softcap=softcap)


@pytest.mark.parametrize("softcap", [None, 5.0, 30.0])
def test_rows_that_meet_their_first_key_late_or_never(softcap):
    positions, rows = np.arange(KEYS), np.arange(QUERIES)[:, None]
    mask = np.where(rows % 2, positions < 17 * rows, positions >= KEYS - 17 * rows)
    check(*tensors_with_scores(PROFILES["level"]), mask, softcap=softcap)


def test_a_cap_over_whole_tiles_of_queries():
    rng = np.random.default_rng(0)
    check(*(random_tensor(rng, (1, 2, 400, SIZE), "f16") for _ in range(3)), softcap=30.0)


@pytest.mark.parametrize(("dtype", "size"), [("bf16", 128), ("f16", 256)])
def test_a_cap_in_other_types_and_sizes(dtype, size):
    check_sdpa(1, 1, 1, 130, 500, size, size, dtype, workers=1, softcap=3.0)


def test_a_cap_over_a_negative_scale():
    check(*tensors_with_scores(PROFILES["rising"]), softcap=30.0, scale=-0.125)


@pytest.mark.parametrize("block_size", [8, 16, 64])
def test_whole_steps_between_ragged_ends(block_size):
    PagedStep(
        [(900, 40), (0, 30), (283, 20)], 2, 1, 64, 64, block_size=block_size, sliding_window=411
    ).check()


@pytest.mark.parametrize("window", [2207, 2208, 2209])
def test_a_long_window_that_ends_within_a_key_of_a_step(window):
    PagedStep([(2400, 128)], 1, 1, 64, 64, workers=1, sliding_window=window).check()


def test_a_cap_keeps_the_bits_of_small_queries_beside_large_keys():
    query, key, value = tensors_with_scores(PROFILES["level"])
    check(query / np.float16(8192), key * np.float16(8192), value, softcap=50.0)


@pytest.mark.parametrize("queries", [1, QUERIES])
@pytest.mark.parametrize("level", [300, 800, 2000, 4000, 6000])
def test_a_large_cap_does_not_magnify_an_error_of_tanh(level, queries):
    query, key, value = tensors_with_scores(np.full(KEYS, level))
    check(query[:, :, :queries], key, value, lse_tolerance=1e-6, softcap=3000.0)


@pytest.mark.parametrize("softcap", [None, 5.0, 50.0])
@pytest.mark.parametrize("spoilt", [300, 301, KEYS - 1])
def test_a_key_that_holds_nan_spoils_the_rows_that_see_it(spoilt, softcap):
    query, key, value = tensors_with_scores(PROFILES["high"] + 30)
    key[0, 0, spoilt, 5] = np.nan
    [[first_head, second_head]] = pagedcl.sdpa(query, key, value, softcap=softcap, workers=1)
    assert np.isnan(first_head).all() and np.isfinite(second_head).all()


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"workers": 3}, {"workers": 1, "sinks": [0, 1]}], ids=str
)
@pytest.mark.parametrize("highest", [np.s_[::7], np.s_[:400:7]], ids=["from the start", "after a leap"])
def test_scores_in_the_billions(highest, options):
    """They are exact in f32 and tie, so the result is the mean of those keys' values."""
    query, key, value = tensors_with_scores(PROFILES["level"])
    query[..., :8] = key[..., :8] = key[:, :, highest] = 0
    key[:, :, highest, :8] = 60_000
    query[:, :, 3:, :8] = 1024 * np.arange(3, QUERIES)[:, None]  # three rows stay ordinary
    exact, _ = attend(query[0], key[0], value[0], causal=False, sinks=options.get("sinks"))
    assert_rows_close(pagedcl.sdpa(query, key, value, **options)[0], exact, 3e-3)


@pytest.mark.parametrize(
    "view", [np.s_[:, 1:, :, :SIZE], np.s_[:, :2, ::2, SIZE:], np.s_[:, :2, ::-1, :SIZE]]
)
def test_tensors_that_are_views(view, device):
    rng = np.random.default_rng(0)
    wholes = [random_tensor(rng, (1, length, 3, 2 * SIZE), "f16") for length in (300, KEYS)]
    query, keys = (
        pyopencl.array.to_device(device.queue, each).transpose((0, 2, 1, 3))[view] for each in wholes
    )
    out = pagedcl.sdpa(query, keys, keys, workers=2).get()
    query, keys = (each.swapaxes(1, 2)[view][0] for each in wholes)
    assert_rows_close(out[0], attend(query, keys, keys, causal=False)[0], 3e-3)
