"""The description of a paged step, checked: which sequences have which tokens, in which blocks."""

from typing import Any, NamedTuple

import numpy as np

from pagedcl.cl_kernels.arrays import check_range, highest, integers, lowest, on_host
from pagedcl.cl_kernels.attention.block_table import BlockTable
from pagedcl.cl_kernels.attention.geometry import MAX_POSITION, Geometry
from pagedcl.cl_kernels.attention.planner import Sequences
from pagedcl.errors import CapacityError, InputError


class PagedSequences(NamedTuple):
    sequences: Sequences
    slots: np.ndarray  # of the new tokens
    blocks: np.ndarray  # what `sequences.first_block` indexes
    largest_block: int


def read_sequences(
    geometry: Geometry,
    past_lens: Any,
    subsequence_begins: Any,
    blocks: Any,
    block_begins: Any,
    *,
    window: int = MAX_POSITION,
) -> PagedSequences:
    block_size = geometry.block_size or 1
    past = integers(past_lens, "past_lens")
    token_begins, queries, tokens = _ranges(subsequence_begins, "subsequence_begins", len(past))
    if isinstance(blocks, BlockTable):
        blocks, first_block, block_counts, largest = blocks.describe(block_begins, len(past))
    else:
        if not isinstance(blocks, np.ndarray):
            blocks = on_host(blocks, "block_indices")
        if blocks.ndim == 2:
            blocks, block_begins = _list_blocks(blocks, block_begins, past, queries, block_size, window)
        blocks = integers(blocks, "block_indices")
        first_block, block_counts, end = _ranges(block_begins, "block_indices_begins", len(past))
        if end > len(blocks):
            raise InputError(f"block_indices_begins ends at {end}, past the {len(blocks)} block_indices")
        largest = highest(blocks.view(np.uint32)) if len(blocks) else -1  # one pass finds negatives too
    if (largest + 1) * block_size > 2**31:
        check_range(blocks, "block_indices", 0, 2**31 // block_size)

    keys = past + queries
    sequences = Sequences(np.arange(len(past)), token_begins, past, first_block, queries, keys)
    if not len(past):
        return PagedSequences(sequences, past, blocks, largest)
    if token_begins[0]:
        raise InputError(f"subsequence_begins must start at 0, not at {token_begins[0]}")
    if tokens * geometry.group >= MAX_POSITION:
        raise CapacityError(f"{tokens:,} tokens are too many for one step")
    check_range(past, "past_lens", 0, MAX_POSITION - tokens)
    shift = block_size.bit_length() - 1
    spare_blocks = block_counts + (-keys >> shift)
    if lowest(spare_blocks) < 0:
        index = spare_blocks.argmin()
        raise InputError(
            f"sequence {index} has too few blocks: {block_counts[index]} of {block_size} tokens "
            f"for its {keys[index]} tokens"
        )

    positions = past
    if not tokens == len(past) * lowest(queries) == len(past):  # not one token each
        positions = np.arange(tokens, dtype=np.int32) + (past - token_begins).repeat(queries)
        first_block = first_block.repeat(queries)
    slots = blocks.take(first_block + (positions >> shift)) << shift | positions & (block_size - 1)
    return PagedSequences(sequences, slots, blocks, largest)


def _list_blocks(
    table: np.ndarray, rows: Any, past: np.ndarray, queries: np.ndarray, block_size: int, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a table, as block_indices and their begins. Blocks that no query sees become 0."""
    if rows is not None:
        rows = integers(rows, "rows")
        check_range(rows, "rows", 0, len(table))
    if (count := len(table if rows is None else rows)) != len(past):
        raise InputError(f"{len(past)} sequences need as many rows of the block table, not {count}")
    counts = np.clip(-(-(past.astype(np.int64) + queries) // block_size), 0, table.shape[1])
    columns = np.arange(counts.max(initial=0))
    table = table[slice(None) if rows is None else rows, : len(columns)]
    first_seen = np.where(
        queries > 0, np.maximum(past.astype(np.int64) - window + 1, 0) // block_size, counts
    )
    if first_seen.any():
        table = table * (columns >= first_seen[:, None])
    return table[columns < counts[:, None]], np.concatenate([[0], counts.cumsum()])


def _ranges(begins: Any, name: str, count: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The starts and lengths that `count + 1` offsets describe, and where they end."""
    offsets = integers(begins, name)
    if not count and offsets.tolist() in ([], [0]):
        return offsets[:0], offsets[:0], 0
    if len(offsets) != count + 1:
        raise InputError(f"{name} must have {count + 1} offsets for {count} sequences, not {len(offsets)}")
    if offsets[0] < 0 or not count:
        raise InputError(f"{name} cannot start at {offsets[0]}")
    starts, ends = offsets[:-1], offsets[1:]
    index = (ends < starts).argmax()
    if ends[index] < starts[index]:
        raise InputError(f"{name} goes backwards, from {starts[index]} to {ends[index]}")
    return starts, ends - starts, ends.item(-1)
