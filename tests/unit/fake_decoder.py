"""A stand-in for PagedDecoder whose logits are a hash of what a sequence can see through its blocks.

Any wrong block, slot or position changes the tokens, and `solo` gives the right ones without a cache.
"""

from unittest import mock

import numpy as np

import pagedcl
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
    context_limit = 100_000

    def __init__(self, block_size, window, vocabulary):
        self.device = pagedcl.get_device()
        self.block_size, self.window, self.vocabulary = block_size, window, vocabulary
        self.batches = []

    def scratch_bytes(self, max_tokens, max_logit_rows):
        return 0

    def resize_cache(self, num_blocks):
        self.num_blocks = num_blocks
        self.cache = np.full((num_blocks, self.block_size), -1)

    def copy_blocks(self, sources, targets):
        assert not set(sources) & set(targets)
        self.cache[targets] = self.cache[sources]

    def step(self, batch, feed=None):
        self.batches = [*self.batches[-99:], batch]
        ids = np.array(batch.token_ids, np.int32)
        if feed:
            buffer = self.device.upload(ids)
            feed(buffer, 0)
            ids = self.device.download(buffer, ids.shape, np.int32)
        assert (ids >= 0).all()
        size, tables = self.block_size, []
        for index, past in enumerate(batch.past_lens):
            table = np.array(batch.block_indices[slice(*batch.block_indices_begins[index : index + 2])])
            rows = range(*batch.subsequence_begins[index : index + 2])
            positions = past + np.arange(len(rows))
            assert batch.positions[rows.start : rows.stop] == positions.tolist()
            self.cache[table[positions // size], positions % size] = ids[rows]
            tables += [table] * len(rows)
        logits = []
        for row in batch.logit_rows:
            tokens = self.cache[tables[row]].ravel()[: batch.positions[row] + 1]
            logits.append(self.logits(tokens.tolist()))
        return Rows(self.device.upload(np.array(logits, np.float32)), "f32", self.vocabulary)

    def logits(self, tokens):
        return logits_after(tokens, self.window, self.vocabulary)


def fake_llm(block_size=16, window=0, vocabulary=VOCABULARY, source=None, **settings):
    """An LLM with the real scheduler and sampler, and its decoder."""
    decoder = FakeDecoder(block_size, window, vocabulary)
    with mock.patch("pagedcl.engine.llm.PagedDecoder", return_value=decoder):
        return pagedcl.LLM(source or ModelSource(graph=None), **{"num_blocks": 64, **settings}), decoder
