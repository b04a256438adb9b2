"""Small inputs of kinds that break attention kernels.

Unless a test says otherwise there is one head, Q is 0 so that all weights are equal, and key j has the
value j + 1.
"""

import numpy as np
import pytest

import pagedcl
from tests.single_layer.attention_reference import PagedStep, check_sdpa, each_backend

SIZE = 16


def counting(count, size=SIZE, dtype=np.float16):
    return np.repeat(np.arange(1, count + 1, dtype=dtype)[:, None], size, axis=1)


def paged(past, new, size=SIZE, backend=None, **options):
    """The first column of the result, from a cache whose other slots are NaN."""
    attention = pagedcl.PagedAttention(
        1, 1, size, size, device=pagedcl.get_device(backend=backend), **options
    )
    cache, nans = attention.new_cache(4), np.full((64, size), np.nan, np.float16)
    cache.write(nans, nans, range(64))
    keys, values = np.zeros((past + new, size), np.float16), counting(past + new, size)
    cache.write(keys[:past], values[:past], range(past))
    plan = attention.plan([past], [0, new], [0, 1, 2, 3], [0, 4])
    out = attention.run(plan, keys[past:], keys[past:], values[past:], cache)
    assert (out == out[:, :1]).all()
    return out[:, 0]


def dense(queries, keys, size=SIZE, **options):
    zeros = np.zeros((1, 1, max(queries, keys), size), np.float16)
    return pagedcl.sdpa(
        zeros[:, :, :queries], zeros[:, :, :keys], counting(keys, size)[None, None], **options
    )[0, 0, :, 0]


@each_backend
def test_unused_slots_do_not_leak_in(backend):
    assert paged(16, 1, backend=backend) == [9]
    assert paged(0, 17, backend=backend)[-1] == 9


def test_empty_partitions_merge():
    empty = np.zeros((1, SIZE), np.float32), np.full((1, 1), -np.inf, np.float32)
    out, lse = pagedcl.merge_states(*empty, *empty)
    assert (out == 0).all()
    assert lse == -np.inf


@pytest.mark.parametrize("queries", [1, 20])
def test_a_fully_masked_row_is_zero(queries):
    assert (dense(queries, 4, mask=np.zeros((queries, 4), bool)) == 0).all()
    assert (dense(queries, 4, mask=np.full((queries, 4), -np.inf, np.float32)) == 0).all()
    assert (dense(queries, 0) == 0).all()


def test_a_row_of_the_most_negative_float_is_an_average():
    assert (dense(20, 4, mask=np.full((20, 4), np.finfo(np.float32).min)) == 2.5).all()


def test_window_edge():
    assert paged(0, 4, sliding_window=2).tolist() == [1, 1.5, 2.5, 3.5]
    assert dense(4, 4, causal=True, sliding_window=2).tolist() == [1, 1.5, 2.5, 3.5]


def test_causal_alignment():
    assert dense(2, 4, causal=True).tolist() == [1, 1.5]
    assert paged(2, 2).tolist() == [2, 2.5]


@pytest.mark.parametrize("k_size", [192, 64])
def test_the_default_scale_comes_from_the_key_size(k_size):
    PagedStep([(599, 1)], 4, 2, k_size, 128).check()
    check_sdpa(1, 4, 2, 1, 600, k_size, 128)


@pytest.mark.parametrize("size", [80, 96])
def test_tile_remainders(size):
    expected = np.arange(2, 19) / 2
    np.testing.assert_allclose(paged(0, 17, size), expected, rtol=1e-3)
    np.testing.assert_allclose(dense(17, 17, size, causal=True), expected, rtol=1e-3)


@pytest.mark.parametrize("queries", [1, 20])
def test_scores_beyond_f16(queries):
    large = np.full((1, 1, 20, 128), 32, np.float16)
    out = pagedcl.sdpa(large[:, :, :queries], large[:, :, :2], counting(2, 128)[None, None])
    np.testing.assert_allclose(out, 1.5, rtol=1e-3)


@pytest.mark.parametrize("kv_dtype", ["i8", "f8e4m3", "f8e5m2", "u4"])
def test_a_tile_across_cached_and_new_tokens(kv_dtype):
    np.testing.assert_allclose(paged(15, 3, kv_dtype=kv_dtype), [8.5, 9, 9.5], rtol=2e-3)


@pytest.mark.large
def test_offsets_beyond_32_bits():
    attention = pagedcl.PagedAttention(8, 8, 128, 128)
    rng = np.random.default_rng(0)
    query, key, value = rng.standard_normal((3, 5, 1024)).astype(np.float16)
    if 131_073 * attention.bytes_per_block // 2 > attention.device.caps.max_buffer:
        with pytest.raises(pagedcl.CapacityError):
            attention.new_cache(131_073)
        return
    cache = attention.new_cache(131_073)
    last = attention.run(attention.plan([0], [0, 5], [131_072], [0, 1]), query, key, value, cache)
    assert not cache.read(range(5))[0].any()
    first = attention.run(attention.plan([0], [0, 5], [0], [0, 1]), query, key, value, cache)
    np.testing.assert_array_equal(last, first)


@pytest.mark.gpu
def test_a_million_tokens():
    PagedStep([(2**20, 1), (2**20 + 77, 20)], 2, 1, 32, 32).check()
