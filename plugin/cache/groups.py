"""What each layer remembers, and how layers that remember different things share one pool of blocks.

A block has a page of `block_size` tokens for each layer of one group. All groups have room for equally many
layers, so any block can serve any group. Ten layers with a window and two without make six groups of two:

    group      0     1     2     3     4     5
    window  1024  1024  1024  1024  1024     0
    layers  0, 1  2, 3  4, 6  7, 8  9, 10  5, 11
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

_MOST_GROUPS = 8  # each has a block table, which the host fills at every step


class LayerMemory(NamedTuple):
    """What one layer keeps of a sequence."""

    window: int  # how many tokens back it reads, counting the new one; 0 for all of them
    page: Hashable  # the sizes and types of its keys and values; only equal pages can share memory


class CacheGroup(NamedTuple):
    """Layers that have one block table, and whose blocks are given back together."""

    window: int
    layers: tuple[int, ...]


def group_layers(layers: Sequence[LayerMemory]) -> list[CacheGroup]:
    """The groups in which a sequence of several windows takes the least memory."""
    windows = [layer.window for layer in layers]
    candidates = [[CacheGroup(max(windows) if all(windows) else 0, tuple(range(len(layers))))]]
    if len({layer.page for layer in layers}) == 1:
        candidates += [_groups_of_size(windows, size) for size in range(1, len(layers))]
    length = 4 * max(windows) or 1

    def cost(groups: list[CacheGroup]) -> tuple[int, int]:
        pages_in_a_block = max(len(group.layers) for group in groups)
        return pages_in_a_block * sum(group.window or length for group in groups), len(groups)

    return min((groups for groups in candidates if len(groups) <= _MOST_GROUPS), key=cost)


def most_blocks_held(windows: Iterable[int], block_size: int, length: int, chunk: int = 1) -> int:
    """By one sequence in these groups, on its way to `length` tokens in steps of up to `chunk`."""
    whole = -(-length // block_size)
    # A step reads window - 1 + chunk tokens, which may begin anywhere in a block.
    return sum(
        min(whole, -(-(window + chunk - 2) // block_size) + 1) if window else whole for window in windows
    )


def _groups_of_size(windows: list[int], size: int) -> list[CacheGroup]:
    groups = []
    for window in dict.fromkeys(windows):
        layers = tuple(layer for layer, each in enumerate(windows) if each == window)
        groups += [CacheGroup(window, layers[first : first + size]) for first in range(0, len(layers), size)]
    return groups
