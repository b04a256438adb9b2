"""Every variant of attention against float64: one by one, and in seeded random combinations."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array
import pytest

import pagedcl
from pagedcl.cl_kernels.arrays import to_device
from pagedcl.cl_kernels.launch import replay
from tests.single_layer.attention_reference import (
    BACKENDS,
    PagedStep,
    assert_rows_close,
    attend,
    check_sdpa,
    each_backend,
    random_masks,
    random_tensor,
)

# Each seed builds kernels of its own, which takes a processor seconds.
SEEDS = range(24 if pagedcl.get_device().caps.is_gpu else 12)
MIXED = [(300, 1), (0, 21), (5, 0), (0, 0), (130, 18)]
# The error of a row against the unquantised cache. A code of b bits is off by up to 2^-b of the range.
QUANTISATION_ERROR = {"i8": 4e-2, "f8e4m3": 0.12, "f8e5m2": 0.25, "u4": 0.4}


def random_variant(rng):
    kv_heads, group = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 3, 4, 7, 8, 20]))
    heads = kv_heads * group
    k_size, v_size = (int(rng.choice([rng.integers(1, 100), 8 * rng.integers(1, 34)])) for _ in range(2))
    scoring = {
        "scale": float(rng.uniform(0.3, 2)) / k_size**0.5,
        "sliding_window": int(rng.integers(1, 200)),
        "alibi_slopes": rng.uniform(0, 0.05, heads),
        "softcap": float(rng.uniform(1, 30)),
        "sinks": rng.uniform(-2, 4, heads),
    }
    return {
        "heads": heads, "kv_heads": kv_heads, "k_size": k_size, "v_size": v_size,
        "dtype": str(rng.choice(["f16", "f16", "bf16", "f32"])),
        # Half of the cases go to the back end that the device prefers.
        "backend": [None, BACKENDS[rng.integers(len(BACKENDS))]][rng.integers(2)],
        "workers": [None, 1, 3, 11][rng.integers(4)],
        **{name: value for name, value in scoring.items() if rng.random() < 0.4},
    }  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_random_paged_steps(seed):
    rng = np.random.default_rng(seed)
    lengths = [
        (int(rng.choice([0, rng.integers(400)])), int(rng.choice([0, 1, 1, 2, rng.integers(30)])))
        for _ in range(5)
    ]
    kv_dtype = [None, None, None, *QUANTISATION_ERROR][rng.integers(7)]
    step = PagedStep(
        lengths, block_size=2 ** int(rng.integers(9)), kv_dtype=kv_dtype, seed=seed, **random_variant(rng)
    )
    if seed % 2:  # all sequences have a mask or none has, unless kernels are quick to build
        kinds = ["tree", "spans", "scattered", *[None] * step.attention.device.caps.is_gpu]
        step.masks = random_masks(rng, lengths, rng.choice(kinds, 5))
    step.check(from_cache=kv_dtype is not None, score_window=None if seed % 3 else rng.integers(0, 9, 5))
    if kv_dtype == "i8":
        step.check(tolerance=QUANTISATION_ERROR["i8"])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_dense_calls(seed):
    rng = np.random.default_rng(1000 + seed)
    variant = random_variant(rng)
    batch, queries, keys = (
        int(rng.integers(1, 3)),
        int(rng.choice([1, rng.integers(1, 40)])),
        int(rng.integers(1, 300)),
    )
    masking = [
        {},
        {"causal": True},
        {"mask": rng.random((batch, 1, queries, keys)) < 0.7},
        {"mask": rng.standard_normal((variant["heads"], 1, keys), np.float32)},
    ][rng.integers(4)]
    check_sdpa(batch, queries=queries, keys=keys, seed=seed, **masking, **variant)


@each_backend
def test_all_score_variants_at_once(backend):
    PagedStep(
        MIXED, 3, 1, 40, 24, backend=backend, workers=6, sliding_window=250,
        alibi_slopes=[0.5, 0.02, 0.001], softcap=3.0, sinks=[0.0, 4.0, -np.inf],
    ).check()  # fmt: skip


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scales_that_are_not_positive(scale):
    PagedStep(MIXED, 2, 1, 16, 16, scale=scale, alibi_slopes=[0.1, 0.01]).check()


@pytest.mark.parametrize("block_size", [1, 4, 32, 256])
def test_block_sizes(block_size):
    PagedStep(MIXED, 2, 1, 16, 16, block_size=block_size, workers=4).check()


@pytest.mark.parametrize(("kv_dtype", "error"), QUANTISATION_ERROR.items())
def test_quantised_caches(kv_dtype, error):
    step = PagedStep(MIXED, 4, 2, 128, 80, kv_dtype=kv_dtype, workers=4)
    step.check(tolerance=error)
    step.check(from_cache=True)


@each_backend
def test_dequantising_on_each_back_end(backend):
    PagedStep([(140, 1), (30, 18)], 2, 1, 48, 64, kv_dtype="u4", backend=backend).check(from_cache=True)


def test_a_16_bit_cache_under_f32():
    PagedStep(MIXED, 2, 1, 16, 16, "f32", kv_dtype="f16").check(from_cache=True)


@pytest.mark.parametrize(("heads", "kv_dtype"), [(16, None), (128, None), (16, "i8")])
def test_latent_attention(heads, kv_dtype):
    step = PagedStep([(200, 1), (20, 5)], heads, 1, 576, 512, kv_dtype=kv_dtype, latent=True, workers=4)
    assert step.attention.bytes_per_block == 16 * (576 + 4 if kv_dtype else 2 * 576)
    step.check(tolerance=QUANTISATION_ERROR.get(kv_dtype))


@pytest.mark.parametrize("mask_type", [bool, np.float16, np.float64])
def test_every_broadcast_of_a_mask(mask_type):
    rng, scores = np.random.default_rng(0), (2, 4, 19, 23)
    for rank in range(5):
        for shape in itertools.product(*((1, extent) for extent in scores[4 - rank :])):
            mask = np.asarray(rng.standard_normal(shape))
            check_sdpa(
                2,
                4,
                2,
                19,
                23,
                16,
                16,
                mask=np.asarray(mask > -0.5) if mask_type is bool else mask.astype(mask_type),
            )


def test_causal_replaces_the_mask_and_batches_broadcast():
    rng = np.random.default_rng(0)
    query, key, value = (
        random_tensor(rng, shape, "f16") for shape in [(2, 4, 19, 16), (1, 2, 23, 16), (2, 1, 23, 16)]
    )
    out = pagedcl.sdpa(query, key, value, mask=np.zeros((19, 23), bool), causal=True)
    assert_rows_close(out, np.stack([attend(query[b], key[0], value[b, [0, 0]])[0] for b in range(2)]), 1e-2)


def test_merging_two_halves_gives_the_whole():
    rng = np.random.default_rng(0)
    query, key, value = (random_tensor(rng, (1, 2, length, 16), "f32") for length in (3, 50, 50))
    halves = [
        pagedcl.sdpa(query, key[:, :, part], value[:, :, part], return_lse=True)
        for part in (slice(7), slice(7, 50))
    ]
    out, lse = pagedcl.merge_states(*halves[0], *halves[1])
    exact, exact_lse = attend(query[0], key[0], value[0], causal=False)
    assert_rows_close(out[0], exact, 1e-5)
    np.testing.assert_allclose(lse[0], exact_lse, rtol=1e-5)


def test_results_repeat_bit_for_bit():
    step = PagedStep([(3000, 1), (900, 40), (50, 1)], 4, 2, 128, 128, workers=40)
    plan = step.attention.plan(*step.description)
    first = step.run(plan)
    for again in [step.run(plan) for _ in range(5)] + [step.run()]:
        assert all(a.tobytes() == b.tobytes() for a, b in zip(first, again, strict=True))


def test_threads_that_call_sdpa_with_one_shape_keep_their_own_results():
    rng = np.random.default_rng(0)
    calls = [[random_tensor(rng, (1, 1, length, 16), "f16") for length in (1, 2000, 2000)] for _ in range(4)]
    alone = [pagedcl.sdpa(*tensors, workers=4) for tensors in calls]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda tensors: pagedcl.sdpa(*tensors, workers=4), calls * 50))
    np.testing.assert_array_equal(together, alone * 50)


def test_device_arrays_stay_on_the_device():
    step = PagedStep(MIXED, 2, 1, 16, 16)
    attention, expected = step.attention, step.run()[0]
    stacked = pyopencl.array.to_device(attention.queue, np.hstack([step.query, *step.tokens(step.new)]))
    plan = attention.plan(*step.description)
    out = attention.run(plan, stacked[:, :32], stacked[:, 32:48], stacked[:, 48:], step.cache)
    np.testing.assert_array_equal(out.get(), expected)
    given = pyopencl.array.empty_like(out)
    assert attention.run(plan, stacked[:, :32], None, None, step.cache, out=given) is given
    np.testing.assert_array_equal(given.get(), expected)

    tokens_first = random_tensor(np.random.default_rng(0), (1, 19, 4, 16), "f16")
    on_device = pyopencl.array.to_device(attention.queue, tokens_first).transpose((0, 2, 1, 3))
    np.testing.assert_array_equal(
        pagedcl.sdpa(*[on_device] * 3).get(), pagedcl.sdpa(*[tokens_first.swapaxes(1, 2)] * 3)
    )


@pytest.mark.parametrize("max_sequences", [5, 64])
def test_bound_launches_serve_every_refill_of_a_reserved_plan(max_sequences, device):
    steps = [
        PagedStep(lengths, 2, 1, 16, 16, workers=7) for lengths in (MIXED, [(400, 1), (3, 1)], [], [(0, 64)])
    ]
    attention = steps[0].attention
    plan, cache = attention.reserve_plan(64, max_sequences, 40), attention.new_cache(40)
    query, key, value, out = (
        to_device(device, np.zeros((64, width), np.float16)).as_rows() for width in (32, 16, 16, 32)
    )
    launches = attention.bind(plan, query, key, value, cache, out)
    for step in steps:
        cache.swap_in(step.cache.swap_out(range(step.cache.num_blocks)), range(step.cache.num_blocks))
        for rows, tensor in zip((query, key, value), (step.query, *step.tokens(step.new)), strict=True):
            device.write(rows.buffer, tensor)
        assert attention.plan(*step.description, into=plan) is plan
        replay(device.queue, launches)
        assert_rows_close(
            device.download(out.buffer, (plan.tokens, 2, 16), np.float16), step.exact()[0], 1e-2
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k_size", "v_size", "dtype"), [(128, 128, "f16"), (192, 128, "bf16"), (256, 256, "f16")]
)
def test_steps_that_fill_a_gpu(k_size, v_size, dtype):
    PagedStep([(0, 900), (3000, 300), (20000, 1), *[(300, 1)] * 40], 8, 2, k_size, v_size, dtype).check()
    check_sdpa(20, 8, 2, 300, 300, k_size, v_size, dtype, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (128, {}),
        (128, {"workers": 3, "dtype": "bf16", "scale": 0.4}),  # scores that outgrow a stale maximum
        (24, {"block_size": 4, "sliding_window": 300, "sinks": np.ones(24)}),
    ],
)
def test_latent_steps_that_fill_a_gpu(heads, options):
    decodes = [(5000, 1), (0, 1), (63, 1), *[(300, 1)] * 70]
    for lengths in decodes, [(0, 70), (700, 9), *decodes[:4]]:
        PagedStep(lengths, heads, 1, 576, 512, latent=True, **options).check(score_window=1)
