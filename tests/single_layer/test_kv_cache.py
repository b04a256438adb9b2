"""The KV cache and the block table, and the input that attention refuses."""

import numpy as np
import pytest

import pagedcl
from tests.single_layer.attention_reference import PagedStep


@pytest.fixture(params=[(16, None), (4, "i8")], ids=str)
def cache(request):
    block_size, kv_dtype = request.param
    cache = pagedcl.PagedAttention(2, 2, 24, 40, block_size, kv_dtype=kv_dtype).new_cache(6)
    rng = np.random.default_rng(0)
    cache.write(
        *(rng.standard_normal((cache.num_slots, 2 * size)).astype(np.float16) for size in (24, 40)),
        range(cache.num_slots),
    )
    return cache


def blocks_of(cache):
    return np.hstack(cache.read(range(cache.num_slots))).reshape(cache.num_blocks, cache.block_size, -1)


def test_a_slot_of_minus_one_is_skipped(cache):
    expected = blocks_of(cache)
    cache.write(np.zeros((3, 48), np.float16), np.zeros((3, 80), np.float16), [-1, 2, -1])
    expected[0, 2] = 0
    np.testing.assert_array_equal(blocks_of(cache), expected)


def test_copies_read_before_they_write(cache):
    before = blocks_of(cache)
    cache.copy_blocks([0, 0], [4, 5])
    cache.copy_blocks([1, 2, 3], [2, 1, 0])
    np.testing.assert_array_equal(blocks_of(cache), before[[3, 2, 1, 3, 0, 0]])


def test_swapping_to_the_host_and_back(cache):
    before = blocks_of(cache)
    swapped = cache.swap_out([5, 1])
    cache.copy_blocks([0, 0], [1, 5])
    cache.swap_in(swapped, [2, 3])
    np.testing.assert_array_equal(blocks_of(cache), before[[0, 0, 5, 1, 4, 0]])


def test_resizing_keeps_the_contents(cache):
    np.testing.assert_array_equal(blocks_of(cache.resized(9))[:6], blocks_of(cache))
    np.testing.assert_array_equal(blocks_of(cache.resized(3)), blocks_of(cache)[:3])


def test_a_block_table_sends_only_what_changed(device):
    table = pagedcl.BlockTable(4, 8)
    table.append(0, [5, 6, 7])
    table.append(2, [1])
    assert (table.commit(), table.commit()) == (4, 0)
    table.append(0, [9])
    assert table.commit() == 1
    table.swap(0, 2)
    table.move(0, 3)
    table.append(1, [4, 4])
    table.clear(1)
    assert table.commit() == 5
    assert [table[row] for row in range(4)] == [[], [], [5, 6, 7, 9], [1]]
    on_device = device.download(table.buffer, (4, 8), np.int32)
    assert (on_device[2, :4].tolist(), on_device[3, 0]) == ([5, 6, 7, 9], 1)
    with pytest.raises(pagedcl.CapacityError, match="row 2"):
        table.append(2, range(5))


def test_plans_from_a_block_table():
    step = PagedStep([(100, 1), (7, 30)], 2, 1, 16, 16)
    past, begins, blocks, block_begins = step.description
    table = pagedcl.BlockTable(3, 8)
    table.append(2, blocks[: block_begins[1]])
    table.append(0, blocks[block_begins[1] :])
    step.check(
        step.attention.plan(past, begins, table, [2, 0], into=step.attention.reserve_plan(40, 2, table))
    )
    plan = step.attention.plan(past, begins, table, [2, 0])
    step.check(plan)
    table.swap(0, 2)
    with pytest.raises(pagedcl.Error, match="moved or cleared"):
        step.run(plan)


@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(20, 0), (0, 0)]])
def test_empty_batches_and_sequences(lengths):
    out, lse = PagedStep(lengths, 2, 1, 16, 16).run()
    assert (out.shape, lse.shape) == ((0, 32), (0, 2))


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


GOOD_STEP = {
    "past_lens": [16, 0], "subsequence_begins": [0, 1, 3],
    "block_indices": [0, 1, 2], "block_indices_begins": [0, 2, 3],
    "query": ones(3, 32), "key": ones(3, 16), "value": ones(3, 16), "out": None,
}  # fmt: skip


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"subsequence_begins": [0, 4, 3]}, "goes backwards"),
        ({"subsequence_begins": [1, 2, 3]}, "start at 0"),
        ({"subsequence_begins": [0, 3]}, "3 offsets"),
        ({"block_indices_begins": [0, 3, 2]}, "goes backwards"),
        ({"block_indices_begins": [0, 2, 4]}, "past the 3"),
        ({"block_indices_begins": [0, 1, 3]}, "too few blocks"),
        ({"block_indices": [0, 1, 4]}, "block 4 is out of range"),
        ({"block_indices": [0, -1, 2]}, "-1, which is out of range"),
        ({"block_indices": [0, 1, 2**32 + 2]}, "out of range"),
        ({"block_indices": [0, 1, 1]}, "one slot"),
        ({"block_indices": [0.0, 1.5, 2.0]}, "integers"),
        ({"past_lens": [16, -1]}, "past_lens"),
        ({"past_lens": [[16], [0, 1]]}, "past_lens"),
        ({"query": ones(3, 16)}, "shape"),
        ({"query": [[1.0] * 32] * 3}, "array"),
        ({"key": ones(3, 16, dtype=np.float32)}, "type f16"),
        ({"value": None}, "value"),
        ({"out": ones(3, 16)}, "out"),
    ],
)
def test_a_bad_step_leaves_the_cache_as_it_was(change, cause):
    attention = pagedcl.PagedAttention(2, 1, 16, 16)
    cache = attention.new_cache(4)
    *description, query, key, value, out = (GOOD_STEP | change).values()
    with pytest.raises(pagedcl.Error, match=cause):
        attention.run(attention.plan(*description), query, key, value, cache, out)
    assert not blocks_of(cache).any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_kv_heads": 3}, "do not divide"),
        ({"k_head_size": 577}, "k_head_size"),
        ({"v_head_size": 0}, "v_head_size"),
        ({"block_size": 12}, "power of two"),
        ({"block_size": 512}, "block_size"),
        ({"dtype": "f64"}, "dtype"),
        ({"kv_dtype": "i3"}, "kv_dtype"),
        ({"scale": float("nan")}, "scale"),
        ({"sliding_window": -1}, "sliding_window"),
        ({"softcap": -1.0}, "softcap"),
        ({"alibi_slopes": [1.0]}, "4 heads"),
        ({"sinks": "high"}, "sinks"),
        ({"latent": True, "v_head_size": 32}, "does not fit"),
        ({"device": "OCL.99"}, "no OpenCL device"),
    ],
)
def test_bad_settings(change, cause):
    with pytest.raises(pagedcl.Error, match=cause):
        pagedcl.PagedAttention(
            **{"num_heads": 4, "num_kv_heads": 2, "k_head_size": 16, "v_head_size": 16} | change
        )


def test_what_does_not_fit_or_belong_is_refused():
    attention, other = pagedcl.PagedAttention(2, 1, 16, 16), pagedcl.PagedAttention(2, 1, 16, 32)
    plan, cache = attention.plan([0], [0, 1], [0], [0, 1]), attention.new_cache(1)
    for cause, call in {
        "KV cache": lambda: attention.new_cache(10**12),
        "workspace": lambda: attention.reserve_plan(2**31 - 1, 2**31 - 1, 2**31 - 1),
        "reserved for 1 tokens": lambda: attention.plan(
            [0], [0, 2], [0], [0, 1], into=attention.reserve_plan(1, 1, 1)
        ),
        "the plan must": lambda: other.run(plan, ones(1, 32), None, None, other.new_cache(1)),
        "the cache must": lambda: attention.run(plan, ones(1, 32), None, None, other.new_cache(1)),
        "slot_mapping holds 16": lambda: cache.write(ones(2, 16), ones(2, 16), [0, 16]),
        "different blocks": lambda: cache.copy_blocks([0, 0], [0, 0]),
    }.items():
        with pytest.raises(pagedcl.Error, match=cause):
            call()
    assert not blocks_of(cache).any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"key": ones(1, 2, 5, 8)}, "one head size"),
        ({"value": ones(1, 2, 6, 16)}, "one length"),
        ({"query": ones(1, 3, 4, 16)}, "do not divide"),
        ({"query": ones(4, 16)}, "batch, heads"),
        ({"query": ones(1, 2, 4, 16, dtype=np.float64)}, "float64"),
        ({"mask": ones(4, 4)}, "broadcast"),
        ({"mask": ones(4, 5, dtype=np.int32)}, "boolean or floating"),
    ],
)
def test_bad_dense_input(change, cause):
    with pytest.raises(pagedcl.Error, match=cause):
        pagedcl.sdpa(
            **{"query": ones(1, 2, 4, 16), "key": ones(1, 2, 5, 16), "value": ones(1, 2, 5, 16)} | change
        )
