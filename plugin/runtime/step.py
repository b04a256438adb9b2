"""The one description of a step of a paged model."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pagedcl.cache.block_manager import Chunk
from pagedcl.transformations import LOGIT_ROWS, PADDED_POSITIONS, TOKEN_POSITIONS

Values: TypeAlias = Sequence[int] | np.ndarray

POSITIONS = ("position_ids", TOKEN_POSITIONS, PADDED_POSITIONS)


@dataclass
class StepInputs:
    """The new tokens of several sequences, one sequence after another, and where they lie in the cache."""

    tokens: Mapping[str, Values]  # [tokens, ...] by the name of the model's input: ids, embeddings, ...
    past_lens: Values  # [sequences]: how many tokens of each are cached
    subsequence_begins: Values  # [sequences + 1]: where each one's new tokens start
    block_tables: Sequence[Values] | np.ndarray  # for each cache group, the blocks of all sequences
    block_table_begins: Values  # [sequences + 1]: where each one's blocks start, in any group's table
    positions: Values = ()  # [tokens], for those inputs of POSITIONS that `tokens` lacks
    logit_rows: Values = ()  # the tokens whose logits are wanted, if the model lets one choose
    block_copies: Sequence[tuple[int, int]] = ()  # (source, target), made before the tokens are written
    # For recurrent layers, [sequences, 2]: the slot that each one's state is read from, or NO_SLOT for
    # zeros, and the slot that it is written to. No sequence writes to a slot that another uses.
    state_slots: Sequence[tuple[int, int]] | np.ndarray = ()
    # [tokens], if any is in an image: how many later tokens each one sees, in the layers that let it.
    sees_ahead: np.ndarray | None = None
    shares_new_keys: bool = False  # whether one sequence may attend to a key that another writes in this step

    @classmethod
    def of(
        cls, chunks: Collection[Chunk], groups: int, tokens: Mapping[str, Values], logit_rows: Values = ()
    ) -> "StepInputs":
        """The step that computes these chunks."""
        past_lens, token_begins, block_begins = [], [0], [0]
        blocks = array("i")
        positions: list[int] = []
        copies: list[tuple[int, int]] = []
        for chunk in chunks:
            past_lens.append(chunk.start)
            positions += range(chunk.start, chunk.end)
            token_begins.append(len(positions))
            blocks += chunk.sequence.blocks
            block_begins.append(len(blocks) // groups)
            copies += chunk.copies
        tables = np.ascontiguousarray(np.frombuffer(blocks, np.int32).reshape(-1, groups).T)
        step = cls(tokens, past_lens, token_begins, tables, block_begins, positions, logit_rows, copies)
        if past_lens and chunk.state:
            step.state_slots = [each.state for each in chunks if each.state]
        return step

    @property
    def num_tokens(self) -> int:
        return int(self.subsequence_begins[-1])

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has exactly one token, whose key no other sequence reads."""
        one_each = self.num_tokens == len(self.past_lens) == len(set(self.subsequence_begins)) - 1
        return one_each and not self.shares_new_keys

    def masks(self) -> list[np.ndarray | None] | None:
        """Which of each sequence's new tokens see which, or None where that is causal."""
        if self.sees_ahead is None:
            return None
        masks: list[np.ndarray | None] = []
        for ahead in np.split(self.sees_ahead, self.subsequence_begins[1:-1]):
            places = np.arange(len(ahead))
            masks.append(places <= (places + ahead)[:, None] if ahead.any() else None)
        return masks

    def value_of(self, input: str) -> Values:
        if input in self.tokens:
            return self.tokens[input]
        return self.logit_rows if input == LOGIT_ROWS else self.positions
