"""Quantised caches under keys with a large bias in a few channels, as Qwen2's have."""

import numpy as np
import pyopencl.array
import pytest

import pagedcl
from tests.single_layer.attention_reference import BACKENDS, PagedStep

LENGTHS = [(140, 1), (60, 1), (3, 1)]
BIAS = np.zeros((2, 32))
BIAS[0, [3, 14, 31]], BIAS[1, 9] = (150, -160, 40), 150


def key_error(step, cache, slots):
    return np.std(cache.read(slots)[0].astype(float) - step.keys[slots])


# The second figure is the error of keys with no bias, whose standard deviation is 1.
@pytest.mark.parametrize(
    ("kv_dtype", "unbiased"), [("i8", 0.0047), ("f8e4m3", 0.024), ("f8e5m2", 0.048), ("u4", 0.08)]
)
def test_a_bias_costs_each_type_little_precision(kv_dtype, unbiased):
    step = PagedStep(LENGTHS, 4, 2, 32, 32, "f32", kv_dtype=kv_dtype, key_bias=BIAS)
    assert key_error(step, step.cache, np.concatenate([slots[:-1] for slots in step.slots])) < 1.2 * unbiased
    if kv_dtype == "u4":  # three digits; the next test has two
        step.check(from_cache=True, tolerance=1e-3)  # scores are near 100, and summed in f32


@pytest.mark.parametrize("backend", BACKENDS if pagedcl.get_device().caps.is_gpu else ["xmx16-emulated"])
def test_digits_in_f16_on_other_layouts_with_scores(backend):
    lengths = [*LENGTHS, (20, 150)] if pagedcl.get_device().caps.is_gpu else LENGTHS
    step = PagedStep(lengths, 4, 2, 32, 32, kv_dtype="i8", key_bias=BIAS, backend=backend)
    step.check(tolerance=4e-2, score_window=2)


def test_one_key_at_position_0_reveals_the_partners_too_and_blocks_move_between_caches(device):
    step = PagedStep(LENGTHS, 4, 2, 32, 32, "f32", kv_dtype="i8", key_bias=BIAS)
    attention, slots = step.attention, np.arange(16)
    cache, blank = attention.new_cache(2), attention.new_cache(2)
    plain_bytes = cache.nbytes
    cache.write(np.zeros((1, 64), np.float32), np.zeros((1, 64), np.float32), [0])  # a trial run
    stacked = pyopencl.array.to_device(device.queue, np.tile(np.float32(BIAS.ravel() + 1), (2, 2)))
    cache.write(stacked[:, :64], stacked[:, 64:], [0, -1])
    assert cache.nbytes > plain_bytes
    cache.write(step.keys[slots], step.values[slots], slots)
    cache.copy_blocks([0], [1])

    other = pagedcl.PagedAttention(4, 2, 32, 32, 16, "f32", "i8", key_magnitudes=BIAS)
    assert other.new_cache(2).nbytes == 2 * other.bytes_per_block == cache.nbytes
    for target in blank, other.new_cache(1), cache.resized(3):
        target.swap_in(cache.swap_out([1]), [0])
        assert key_error(step, target, slots) < 0.01


def test_ordinary_keys_and_small_biases_change_nothing():
    step = PagedStep(LENGTHS, 4, 2, 32, 32, "f32", kv_dtype="i8", key_bias=BIAS / 16)
    assert step.cache.nbytes == step.cache.num_blocks * 16 * 2 * 2 * (32 + 8)
    told = pagedcl.PagedAttention(4, 2, 32, 32, 16, "f32", "i8", key_magnitudes=0 * BIAS)
    assert not told.new_cache(1).is_undecided
    with pytest.raises(pagedcl.InputError, match="each of the 64 channels"):
        pagedcl.PagedAttention(4, 2, 32, 32, kv_dtype="i8", key_magnitudes=BIAS[0])
