"""The sizes that steps are padded to, so that a few sets of bound launches serve them all."""

from functools import lru_cache
from typing import NamedTuple

from pagedcl.runtime.step import StepInputs


class Bucket(NamedTuple):
    """Upper bounds on a step. With as many sequences as tokens, each sequence has exactly one."""

    tokens: int
    sequences: int
    blocks: int
    logit_rows: int
    has_masks: bool = False  # they take more launches, which other steps are spared

    @classmethod
    def of(cls, step: StepInputs) -> "Bucket":
        sizes = step.num_tokens, len(step.past_lens), len(step.block_tables[0]), len(step.logit_rows)
        bucket = cls.holding(*sizes, step.is_decode)
        return bucket if step.sees_ahead is None else bucket._replace(has_masks=True)

    @classmethod
    def holding(cls, tokens: int, sequences: int, blocks: int, logit_rows: int, is_decode: bool) -> "Bucket":
        blocks = _power_of_two(max(blocks, 1 << 16))  # room for block ids costs next to nothing
        if is_decode:
            return cls(rounded(tokens), rounded(tokens), blocks, rounded(max(tokens, logit_rows)))
        # Mixed steps vary in every way at once, so all but their tokens are rounded coarsely.
        room = rounded(max(tokens, sequences + 1))
        rows = 4 ** (_power_of_two(logit_rows).bit_length() // 2)
        return cls(
            room, min(room - 1, _power_of_two(max(sequences, 256))), blocks, min(rows, max(room, logit_rows))
        )

    @classmethod
    def all_up_to(cls, max_tokens: int, max_sequences: int, max_logit_rows: int) -> list["Bucket"]:
        """Those of all steps within these limits that hold no more blocks than usual, smallest first."""
        buckets = {cls.holding(tokens, tokens, 0, tokens, True) for tokens in _ends(max_sequences)}
        buckets |= {
            cls.holding(tokens, sequences, 0, logit_rows, False)
            for tokens in _ends(max_tokens)
            for sequences in _ends(min(max_sequences, tokens - 1))
            for logit_rows in _ends(min(max_logit_rows, tokens))
        }
        return sorted(buckets)


def _ends(most: int) -> list[int]:
    """The largest of the counts up to `most` that are rounded to each size."""
    ends = [0]
    while ends[-1] < most:
        ends.append(min(rounded(ends[-1] + 1), most))
    return ends[1:]


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@lru_cache(maxsize=4096)
def rounded(count: int) -> int:
    """1, 2, 4, ..., 32, 48, 64, 80, ...: four buckets in each doubling, so little work goes to padding."""
    step = min(_power_of_two(count), max(16, _power_of_two(count) // 8))
    return max(1, -(-count // step)) * step
