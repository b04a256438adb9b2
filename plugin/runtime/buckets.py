"""The sizes that steps are padded to, so that a few sets of bound launches serve them all."""

import itertools
from typing import NamedTuple

from pagedcl.runtime.step import StepInputs


class Bucket(NamedTuple):
    """Upper bounds on a step. With as many sequences as tokens, each sequence has exactly one."""

    tokens: int
    sequences: int
    blocks: int
    logit_rows: int

    @classmethod
    def of(cls, step: StepInputs) -> "Bucket":
        sizes = step.num_tokens, len(step.past_lens), len(step.block_tables[0]), len(step.logit_rows)
        return cls.holding(*sizes, step.is_decode)

    @classmethod
    def holding(cls, tokens: int, sequences: int, blocks: int, logit_rows: int, is_decode: bool) -> "Bucket":
        blocks = _power_of_two(max(blocks, 1 << 16))  # room for block ids costs next to nothing
        if is_decode:
            return cls(_rounded(tokens), _rounded(tokens), blocks, _rounded(logit_rows))
        # Mixed steps vary in every way at once, so all but their tokens are rounded coarsely.
        room = _rounded(max(tokens, sequences + 1))
        rows = next(4**power for power in itertools.count() if 4**power >= logit_rows)
        return cls(
            room, min(room - 1, _power_of_two(max(sequences, 256))), blocks, min(rows, max(room, logit_rows))
        )


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _rounded(count: int) -> int:
    """1, 2, 4, ..., 32, 48, 64, 80, ...: four buckets in each doubling, so little work goes to padding."""
    step = min(_power_of_two(count), max(16, _power_of_two(count) // 8))
    return max(1, -(-count // step)) * step
