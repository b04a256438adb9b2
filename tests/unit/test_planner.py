"""Properties of plans, on the host alone."""

from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedcl.cl_kernels.attention.planner import ITEM_FIELDS, Planner, Sequences

Item = namedtuple("Item", [*ITEM_FIELDS, "worker", "steps"])
DECODE = Planner(group=4, kv_heads=8, rows=16, keys=64, workers=264, wide=False, causal=True, window=2**30)
PREFILL = replace(DECODE, rows=128, keys=128, workers=132, wide=True)


def schedule(planner, lengths):
    past, queries = np.array(lengths).T
    index = np.arange(len(past))
    keys = past + queries
    result = planner.schedule(Sequences(index, index, past, index, queries, keys))
    items, workers = planner.expand(result)
    return result, np.rec.fromarrays([*items.T, workers, planner.steps(items)], names=Item._fields)


def loads(planner, lengths):
    _, items = schedule(planner, lengths)
    return np.bincount(items.worker, items.steps + 1)


planners = st.builds(
    Planner,
    group=st.integers(1, 9),
    kv_heads=st.integers(1, 4),
    rows=st.sampled_from([1, 8, 16, 128]),
    keys=st.sampled_from([16, 64]),
    workers=st.integers(1, 70),
    wide=st.booleans(),
    causal=st.booleans(),
    window=st.one_of(st.just(2**30), st.integers(1, 300)),
)
batches = st.lists(st.tuples(st.integers(0, 1500), st.integers(1, 40)), min_size=1, max_size=6)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(planners, batches)
def test_each_visible_pair_is_covered_exactly_once(planner, lengths):
    result, items = schedule(planner, lengths)
    for sequence, (past, new) in enumerate(lengths):
        distance = past + np.arange(new * planner.group)[:, None] // planner.group - np.arange(past + new)
        visible = (distance < planner.window) & ((distance >= 0) | (not planner.causal))
        covered = np.zeros((planner.kv_heads, *visible.shape), np.int8)
        for item in map(Item._make, items[items.sequence == sequence].tolist()):
            area = np.s_[item.first_row : item.first_row + item.rows, item.key_begin : item.key_end]
            covered[item.kv_head][area] += 1
            assert visible[area].any(axis=0).all(), "an item holds keys that none of its rows can see"
        assert (covered[:, visible] == 1).all()

    assert result.begins[0] == 0
    assert (
        result.begins[-1]
        == len(result.items)
        <= planner.max_items(sum(new for _, new in lengths), len(lengths))
    )
    assert items.worker.max() < planner.workers
    assert sorted(items.part[items.part >= 0]) == list(range(result.parts * planner.team_size))
    assert result.parts <= planner.max_parts
    # The reduction looks for the first part of each split job among the workers' last items.
    is_first_part = (items.part >= 0) & (items.part == items.first_part)
    assert np.diff(items.worker, append=-1)[is_first_part].all()
    assert items.parts[is_first_part].sum() == (items.part >= 0).sum()


def test_one_long_sequence_among_short_ones_leaves_no_worker_idle():
    load = loads(DECODE, [(65535, 1), *[(1023, 1)] * 63])
    assert len(load) == DECODE.workers
    assert load.max() <= 1.06 * load.mean()


@pytest.mark.parametrize("lengths", [[(0, 8192)], [(0, 512)] * 16, [(0, 3000), (0, 100), (9000, 700)]])
def test_prefill_is_level(lengths):
    load = loads(PREFILL, lengths)
    assert load.max() <= 1.08 * load.mean()


def test_sequences_of_one_length_are_cut_alike():
    for batch in (1, 8, 64):
        _, items = schedule(DECODE, [(8191, 1)] * batch)
        assert len(set(items.steps)) == 1


def test_the_device_decides_whether_to_split():
    assert schedule(replace(DECODE, workers=8), [(32767, 1)])[0].parts == 0
    assert schedule(replace(DECODE, workers=64), [(32767, 1)])[1].parts.tolist() == [8] * 64
    assert schedule(DECODE, [(40, 1)])[0].parts == 0


def test_a_long_prefill_is_level_across_its_sections():
    load = loads(PREFILL, [(0, 8192)])
    assert load.max() <= 1.01 * load.mean()
