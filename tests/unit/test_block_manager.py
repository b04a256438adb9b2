import pytest

import pagedcl
from pagedcl.cache.block_manager import BlockList, BlockManager


def filled(manager, tokens):
    sequence = BlockList()
    manager.append(sequence, len(tokens))
    manager.publish(sequence, tokens)
    return sequence


def test_a_fork_copies_only_the_block_that_it_writes_to():
    manager = BlockManager(4, block_size=4)
    parent = filled(manager, range(6))
    child = manager.fork(parent)
    assert (manager.num_free, manager.blocks_needed(child, 1), manager.room_for(child)) == (2, 1, 6)
    assert manager.append(child, 3) == [(1, 2)]
    assert manager.append(parent, 1) == []
    assert (parent.blocks, child.blocks) == ([0, 1], [0, 2, 3])
    manager.release(parent)
    assert manager.num_free == 1
    manager.release(child)
    assert (manager.num_free, child) == (4, BlockList())


def test_a_full_pool_changes_nothing_and_can_grow():
    manager = BlockManager(2, block_size=4)
    sequence = filled(manager, range(3))
    with pytest.raises(pagedcl.CapacityError):
        manager.append(sequence, 6)
    assert (sequence.length, manager.num_free) == (3, 1)
    manager.grow(3)
    manager.append(sequence, 6)
    assert sequence.blocks == [0, 1, 2]


def test_a_block_matches_only_after_the_same_prefix():
    manager = BlockManager(8, block_size=2)
    filled(manager, [1, 2, 3, 4])
    filled(manager, [5, 6])
    assert [
        manager.match(tokens).length for tokens in ([1, 2, 3, 4, 5], [1, 2, 3], [5, 6, 3, 4], [3, 4])
    ] == [4, 2, 2, 0]


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    manager = BlockManager(4, block_size=1)
    for tokens in [1, 2], [3, 4]:
        manager.release(filled(manager, tokens))
    manager.release(manager.match([1, 2]))
    filled(manager, [9])
    assert (manager.match([1, 2]).length, manager.match([3, 4]).length) == (2, 1)


@pytest.mark.parametrize(("window", "free"), [(1, 2), (2, 1), (5, 1), (6, 0)])
def test_a_block_is_freed_once_the_next_token_cannot_see_it(window, free):
    manager = BlockManager(2, block_size=4)
    sequence = filled(manager, range(8))
    manager.release_behind(sequence, window)
    assert manager.num_free == free
    manager.release(manager.fork(sequence))
    manager.release(sequence)
    assert manager.num_free == 2
