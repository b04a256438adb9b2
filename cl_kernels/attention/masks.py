"""Masks among a sequence's new tokens, checked and packed as scoring.cl reads them.

    for each token of the step, an int32: where its row starts, in 16-bit words | the rows

A row has a bit for each key, set if the token sees it. It begins at the cache tile of the first new key.
"""

from typing import Any, NamedTuple

import numpy as np

from pagedcl.cl_kernels.arrays import on_host
from pagedcl.cl_kernels.attention.planner import Sequences
from pagedcl.cl_kernels.pieces import ceil_div
from pagedcl.errors import InputError


class Masks(NamedTuple):
    is_masked: np.ndarray  # for each sequence
    reach: np.ndarray  # for each token: no token up to it sees more new keys than these
    packed: np.ndarray  # int32
    largest: int  # the most new tokens in one mask


def read_masks(masks: Any, sequences: Sequences) -> Masks | None:
    """From bool [new, new], or None, for each sequence. Gives None if none has a mask."""
    count = len(sequences.past)
    if not hasattr(masks, "__len__") or len(masks) != count:
        raise InputError(f"mask must be a list with a mask or None for each of the {count} sequences")
    tokens = int(sequences.queries.sum())
    is_masked, (starts, reach) = np.zeros(count, bool), np.zeros((2, tokens), np.int32)
    rows, end = [], 2 * tokens
    for number, given in enumerate(masks):
        if given is None:
            continue
        mask, new = on_host(given, f"mask {number}"), int(sequences.queries[number])
        if mask.dtype != bool or mask.shape != (new, new):
            raise InputError(
                f"mask {number} must be bool of shape {(new, new)}, not {mask.dtype} of shape {mask.shape}"
            )
        if not new:
            continue
        cached = int(sequences.past[number]) % 16
        seen = np.ones((new, 16 * ceil_div(cached + new, 16)), bool)
        seen[:, cached : cached + new] = mask
        rows.append(np.packbits(seen, bitorder="little"))

        own = slice(sequences.origin[number], sequences.origin[number] + new)
        starts[own] = end + np.arange(new) * (seen.shape[1] // 16)
        reach[own] = np.maximum.accumulate(new - mask[:, ::-1].argmax(axis=1))
        is_masked[number], end = True, end + seen.size // 16
    if not rows:
        return None
    packed = np.concatenate([starts.view(np.uint8), *rows, np.zeros(end % 2 * 2, np.uint8)]).view(np.int32)
    return Masks(is_masked, reach, packed, int(sequences.queries[is_masked].max()))


def most_packed_ints(tokens: int, largest: int) -> int:
    return tokens * (1 + ceil_div(15 + largest, 32))
