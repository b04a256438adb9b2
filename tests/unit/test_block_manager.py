import math

import pytest

import pagedcl
from pagedcl.cache.block_manager import BlockList, BlockManager
from pagedcl.cache.groups import LayerMemory, group_layers
from pagedcl.cache.prefixes import PrefixHashes


def digests(manager, tokens):
    hashes = PrefixHashes(manager.block_size)
    for token in tokens:
        hashes.extend([token])
    return hashes.digests


def filled(manager, tokens):
    sequence = BlockList()
    manager.append(sequence, len(tokens))
    manager.publish(sequence, digests(manager, tokens))
    return sequence


def match(manager, tokens):
    return manager.match(digests(manager, tokens))


def test_a_fork_copies_only_the_block_that_it_writes_to():
    manager = BlockManager(4, block_size=4)
    parent = filled(manager, range(6))
    child = manager.fork(parent)
    assert (manager.pool.num_free, manager.blocks_needed(child, 1), manager.room_for(child)) == (2, 1, 6)
    assert manager.append(child, 3).copies == [(1, 2)]
    assert manager.append(parent, 1).copies == []
    assert (list(parent.blocks), list(child.blocks)) == ([0, 1], [0, 2, 3])
    manager.release(parent)
    assert manager.pool.num_free == 1
    manager.release(child)
    assert (manager.pool.num_free, child.length) == (4, 0)


def test_a_full_pool_changes_nothing_and_can_grow():
    manager = BlockManager(2, block_size=4)
    sequence = filled(manager, range(3))
    with pytest.raises(pagedcl.CapacityError):
        manager.append(sequence, 6)
    assert (sequence.length, manager.pool.num_free) == (3, 1)
    manager.pool.grow(3)
    manager.append(sequence, 6)
    assert list(sequence.blocks) == [0, 1, 2]


def test_a_block_matches_only_after_the_same_prefix():
    manager = BlockManager(8, block_size=2)
    filled(manager, [1, 2, 3, 4])
    filled(manager, [5, 6])
    assert [
        match(manager, tokens).length for tokens in ([1, 2, 3, 4, 5], [1, 2, 3], [5, 6, 3, 4], [3, 4])
    ] == [4, 2, 2, 0]


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    manager = BlockManager(4, block_size=1)
    for tokens in [1, 2], [3, 4]:
        manager.release(filled(manager, tokens))
    manager.release(match(manager, [1, 2]))
    filled(manager, [9])
    assert (match(manager, [1, 2]).length, match(manager, [3, 4]).length) == (2, 1)


@pytest.mark.parametrize(("window", "free"), [(1, 2), (2, 1), (5, 1), (6, 0)])
def test_a_block_is_freed_once_the_next_token_cannot_see_it(window, free):
    manager = BlockManager(2, block_size=4, windows=[window])
    sequence = filled(manager, range(8))
    manager.release_behind(sequence)
    assert manager.pool.num_free == free
    manager.release(manager.fork(sequence))
    manager.release(sequence)
    assert manager.pool.num_free == 2


def test_a_sequence_gives_tokens_back_in_every_group():
    manager = BlockManager(8, block_size=4, windows=[2, 0])
    sequence = filled(manager, range(3))
    kept = list(sequence.blocks)
    manager.append(sequence, 10)
    manager.truncate(sequence, 4)
    assert (list(sequence.blocks), sequence.length, manager.pool.num_free) == (kept, 4, 6)


@pytest.mark.parametrize("windows", [[0], [5], [6], [9, 0], [1, 4, 0], [3, 7], [40, 2]])
@pytest.mark.parametrize("num_blocks", [3, 6, 11])
def test_the_capacity_is_the_length_at_which_a_sequence_gets_stuck(windows, num_blocks):
    manager, sequence = BlockManager(num_blocks, 4, windows), BlockList()
    while manager.room_for(sequence) and sequence.length < 200:
        manager.append(sequence, manager.room_for(sequence))
        manager.release_behind(sequence)
    assert manager.capacity == (sequence.length if sequence.length < 200 else math.inf)


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([0] * 32, [(0, 32)]),
        ([4096] * 32, [(4096, 32)]),
        ([128, 0] * 12, [(128, 12), (0, 12)]),  # gpt-oss
        (([1024] * 5 + [0]) * 8, [(1024, 8)] * 5 + [(0, 8)]),  # Gemma 3 12B
        ((([512] * 5 + [0]) * 5)[:26], [(512, 4)] * 5 + [(512, 2), (0, 4)]),  # Gemma 3 1B
        ([0] * 27 + [4096], [(0, 28)]),  # one layer is not worth the pages that its group would leave empty
    ],
)
def test_layers_are_grouped_by_what_they_remember(windows, expected):
    groups = group_layers([LayerMemory(window, "page") for window in windows])
    assert [(group.window, len(group.layers)) for group in groups] == expected
    assert sorted(layer for group in groups for layer in group.layers) == list(range(len(windows)))
    assert all(group.window in (0, windows[layer]) for group in groups for layer in group.layers)


def test_layers_with_different_pages_never_share_memory():
    assert group_layers([LayerMemory(8, "small"), LayerMemory(0, "large")]) == [(0, (0, 1))]
