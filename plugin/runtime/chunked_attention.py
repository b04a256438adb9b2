"""Attention within chunks of the context, planned as causal attention over each chunk by itself."""

from itertools import pairwise

import numpy as np

from pagedcl.errors import InputError
from pagedcl.runtime.buckets import Bucket
from pagedcl.runtime.step import StepInputs, Values


def bucket_of(step: StepInputs, has_chunks: bool) -> Bucket:
    """A mixed bucket has more tokens than sequences, even once those are split at their chunks."""
    sequences = len(step.past_lens)
    if not has_chunks or step.is_decode or step.num_tokens > 2 * sequences:
        return Bucket.of(step)
    sizes = step.num_tokens + 1, sequences, len(step.block_tables[0]), len(step.logit_rows)
    return Bucket.holding(*sizes, is_decode=False)


def most_sequences(bucket: Bucket, chunk_size: int) -> int:
    """How many `table_of` can give for a step in this bucket."""
    if not chunk_size or bucket.tokens == bucket.sequences:
        return bucket.sequences
    return min(2 * bucket.sequences + bucket.tokens // chunk_size, bucket.tokens - 1)


def table_of(step: StepInputs, group: int, chunk_size: int, block_size: int) -> tuple[Values, ...]:
    """A cache group's block table. With chunks, each one that has new tokens is a sequence of its own."""
    blocks = step.block_tables[group]
    if not chunk_size:
        table = step.past_lens, step.subsequence_begins, blocks, step.block_table_begins
        # The planner takes int32 arrays as they are, and would pass over a list three times.
        return tuple(np.array(each, np.int32) if isinstance(each, list) else each for each in table)
    if chunk_size % block_size:
        raise InputError(f"the model attends within chunks of {chunk_size}, not whole blocks of {block_size}")
    pasts, token_begins, tables = [], [0], []
    ranges = zip(pairwise(step.subsequence_begins), pairwise(step.block_table_begins), strict=True)
    for past, ((first, last), own) in zip(step.past_lens, ranges, strict=True):
        own_blocks, end = blocks[slice(*own)], past + last - first
        for start in range(past - past % chunk_size, end, chunk_size) if last > first else ():
            stop = min(start + chunk_size, end)
            pasts.append(max(past - start, 0))
            token_begins.append(first + stop - past)
            tables.append(own_blocks[start // block_size : -(-stop // block_size)])
    block_begins = np.cumsum([0, *map(len, tables)])
    return pasts, token_begins, np.concatenate([[], *tables]).astype(np.int32), block_begins
