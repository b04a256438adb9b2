"""A stand-in for PagedDecoder whose logits are a hash of what a sequence can see through its blocks.

Any wrong block, slot or position changes the tokens, and `solo` gives the right ones without a cache.
With `bytes_per_slot` it has a recurrent state too, which is the list of the tokens that went into it.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np

import pagedcl
from pagedcl.cache.block_manager import NO_SLOT
from pagedcl.cl_kernels import Rows
from pagedcl.loading import ModelSource

VOCABULARY = 50


def logits_after(tokens, window=0, vocabulary=VOCABULARY):
    first = max(len(tokens) - window, 0) if window else 0
    return np.random.default_rng([first, *tokens[first:]]).normal(0, 2, vocabulary).astype(np.float32)


def solo(prompt, count, window=0):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens, window).argmax()))
    return tokens[len(prompt) :]


class FakeDecoder:
    bytes_per_block = 1024
    weight_bytes = 0
    context_limit = most_slots = 100_000
    limit_reason = position_switch = None

    def __init__(self, block_size, windows, vocabulary, bytes_per_slot):
        self.device = pagedcl.get_device()
        self.bytes_per_slot = bytes_per_slot
        self.block_size, self.windows, self.vocabulary = block_size, windows, vocabulary
        self.window = max(windows) if all(windows) else 0
        self.steps = []

    def scratch_bytes(self, max_tokens, max_logit_rows):
        return 0

    def resize_cache(self, num_blocks, num_slots):
        self.states = [None] * num_slots
        self.cache = np.full((num_blocks, self.block_size, 3), -1)  # a token, its position and its group

    def bind_all(self, *limits):
        pass

    def rehearse(self):
        self.is_warm = True

    def prepare(self, step):
        self.steps = [*self.steps[-99:], step]
        sources, targets = np.array(step.block_copies, int).reshape(-1, 2).T
        self.cache[targets] = self.cache[sources]
        return SimpleNamespace(token_ids=self.device.upload(np.array(step.tokens["input_ids"], np.int32)))

    def run(self, prepared):
        step, size, tables = self.steps[-1], self.block_size, []
        ids = self.device.download(prepared.token_ids, (step.num_tokens,), np.int32)
        for index, past in enumerate(step.past_lens):
            by_group = step.block_tables[:, slice(*step.block_table_begins[index : index + 2])]
            rows = range(*step.subsequence_begins[index : index + 2])
            positions = past + np.arange(len(rows))
            assert step.positions[rows.start : rows.stop] == positions.tolist()
            for group, table in enumerate(by_group):
                entries = np.column_stack(np.broadcast_arrays(ids[rows], positions, group))
                self.cache[table[positions // size], positions % size] = entries
            tables += [by_group] * len(rows)
            if self.states:
                self.advance_state(step, index, ids[rows].tolist(), by_group)
        logits = [self.logits(self.read(tables[row], step.positions[row] + 1)) for row in step.logit_rows]
        return Rows(self.device.upload(np.array(logits, np.float32)), "f32", self.vocabulary)

    def advance_state(self, step, index, new_tokens, tables):
        source, target = step.state_slots[index]
        assert [target in pair for pair in step.state_slots].count(True) == 1  # sequences run in any order
        state = self.states[target] = ([] if source == NO_SLOT else self.states[source]) + new_tokens
        assert len(state) == step.past_lens[index] + len(new_tokens)
        assert state[-self.window :] == self.read(tables, len(state))[-self.window :]

    def read(self, tables, length):
        """The sequence's tokens, on which all groups must agree as far as each can see."""
        entries = self.cache[tables].reshape(len(tables), -1, 3)[:, :length]
        tokens = entries[self.windows.index(self.window), :, 0]
        for group, window in enumerate(self.windows):
            expected = np.column_stack(np.broadcast_arrays(tokens, np.arange(length), group))
            assert (entries[group] == expected)[-window:].all()
        return tokens.tolist()

    def logits(self, tokens):
        return logits_after(tokens, self.window, self.vocabulary)


def fake_llm(block_size=16, windows=(0,), vocabulary=VOCABULARY, source=None, bytes_per_slot=0, **settings):
    """An LLM with the real scheduler and sampler, and its decoder."""
    decoder = FakeDecoder(block_size, windows, vocabulary, bytes_per_slot)
    with mock.patch("pagedcl.engine.llm.PagedDecoder", return_value=decoder):
        return pagedcl.LLM(source or ModelSource(graph=None), **{"num_blocks": 64, **settings}), decoder
