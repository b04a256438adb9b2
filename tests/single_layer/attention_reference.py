"""Attention in float64, and random paged steps to compare the kernels with it."""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.backends import usable_backends
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES

# Of a row: |result - exact| / |exact|. bf16 has three bits fewer than f16.
TOLERANCE = {"f32": 1e-4, "f16": 1e-2, "bf16": 2e-2}
BACKENDS = usable_backends(pagedcl.get_device().caps)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def attend(query, key, value, past=0, causal=True, mask=None, scale=None, sliding_window=0,
           alibi_slopes=None, softcap=None, sinks=None):  # fmt: skip
    """One sequence, as [heads, length, size]. Gives the result and the log-sum-exp."""
    query, key, value = (np.asarray(tensor).astype(np.float64) for tensor in (query, key, value))
    heads, length, size = query.shape
    grouped = query.reshape(len(key), -1, size)
    scores = (grouped @ key.swapaxes(1, 2)).reshape(heads, length, key.shape[1])
    scores *= size**-0.5 if scale is None else scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    distance = past + np.arange(length)[:, None] - np.arange(key.shape[1])
    if alibi_slopes is not None:
        scores -= np.asarray(alibi_slopes, np.float64)[:, None, None] * distance
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float64)
    if causal:
        scores = np.where(distance >= 0, scores, -np.inf)
    if sliding_window:
        scores = np.where(distance < sliding_window, scores, -np.inf)
    sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    scores = np.concatenate([scores, np.broadcast_to(sink[:, None, None], (heads, length, 1))], axis=2)
    highest = np.nan_to_num(scores.max(axis=2, keepdims=True), neginf=0)
    weights = np.exp(scores - highest)
    total = weights.sum(axis=2, keepdims=True)
    weights = (weights[:, :, :-1] / np.where(total == 0, 1, total)).reshape(*grouped.shape[:2], key.shape[1])
    with np.errstate(divide="ignore"):
        return (weights @ value).reshape(heads, length, value.shape[2]), (highest + np.log(total))[:, :, 0]


def assert_rows_close(result, exact, tolerance):
    """The last axis is a row. NaN never passes."""
    assert result.shape == exact.shape
    error = np.linalg.norm(result.astype(np.float64) - exact, axis=-1)
    worst = (error / np.maximum(np.linalg.norm(exact, axis=-1), 1e-3)).max(initial=0)
    assert worst <= tolerance, f"a row is off by {worst:.2e}"


def random_tensor(rng, shape, dtype, mean=0.0):
    return (rng.standard_normal(shape, np.float32) + np.float32(mean)).astype(FLOAT_TYPES[dtype])


class PagedStep:
    """Random sequences of (cached, new) tokens in shuffled blocks, in a cache that is otherwise NaN."""

    def __init__(self, lengths, heads, kv_heads, k_size, v_size, dtype="f16", block_size=16, seed=0,
                 kv_dtype=None, latent=False, workers=None, backend=None, **scoring):  # fmt: skip
        rng = np.random.default_rng(seed)
        self.lengths, self.heads, self.kv_heads, self.dtype = lengths, heads, kv_heads, dtype
        self.k_size, self.v_size, self.latent, self.scoring = k_size, v_size, latent, scoring
        self.attention = pagedcl.PagedAttention(
            heads, kv_heads, k_size, v_size, block_size, dtype, kv_dtype, latent=latent, workers=workers,
            device=pagedcl.get_device(backend=backend), **scoring,
        )  # fmt: skip
        counts = [-(-(past + new) // block_size) for past, new in lengths]
        self.cache = self.attention.new_cache(sum(counts) + 1)
        blocks, block_begins = rng.permutation(sum(counts) + 1)[:-1], np.cumsum([0, *counts])
        self.begins = np.cumsum([0, *(new for _, new in lengths)])
        self.description = ([past for past, _ in lengths], self.begins, blocks, block_begins)

        # A short row of values could sum to nearly nothing, which no relative error survives.
        mean = 3.0 if v_size < 16 else 0.0
        self.keys = random_tensor(rng, (self.cache.num_slots, kv_heads * k_size), dtype, mean * latent)
        self.values = random_tensor(rng, (self.cache.num_slots, kv_heads * v_size), dtype, mean)
        self.query = random_tensor(rng, (self.begins[-1], heads * k_size), dtype)
        self.slots = []
        for (past, new), first in zip(lengths, block_begins, strict=False):
            positions = np.arange(past + new)
            self.slots.append(blocks[first + positions // block_size] * block_size + positions % block_size)
        nothing = np.zeros(0, int)
        cached = np.concatenate(
            [nothing, *(s[:past] for s, (past, _) in zip(self.slots, lengths, strict=True))]
        )
        self.new = np.concatenate(
            [nothing, *(s[past:] for s, (past, _) in zip(self.slots, lengths, strict=True))]
        )
        everywhere = np.arange(self.cache.num_slots)
        self.cache.write(
            *(None if t is None else np.full_like(t, np.nan) for t in self.tokens(everywhere)), everywhere
        )
        self.cache.write(*self.tokens(cached), cached)

    def tokens(self, slots):
        return self.keys[slots], None if self.latent else self.values[slots]

    def run(self, plan=None):
        plan = plan or self.attention.plan(*self.description)
        return self.attention.run(plan, self.query, *self.tokens(self.new), self.cache, return_lse=True)

    def exact(self, from_cache=False):
        """As [tokens, heads, size] and [tokens, heads]. `from_cache` leaves out the error of quantising."""
        results = [(np.zeros((self.heads, 0, self.v_size)), np.zeros((self.heads, 0)))]
        for (past, new), slots, begin in zip(self.lengths, self.slots, self.begins, strict=False):
            keys, values = self.cache.read(slots) if from_cache else self.tokens(slots)
            keys = keys.reshape(len(slots), self.kv_heads, self.k_size).swapaxes(0, 1)
            if self.latent:
                values = keys[:, :, : self.v_size]
            else:
                values = values.reshape(len(slots), self.kv_heads, self.v_size).swapaxes(0, 1)
            query = self.query[begin : begin + new].reshape(new, self.heads, self.k_size).swapaxes(0, 1)
            if new:
                results.append(attend(query, keys, values, past, **self.scoring))
        return tuple(np.concatenate(each, axis=1).swapaxes(0, 1) for each in zip(*results, strict=True))

    def check(self, plan=None, tolerance=None, from_cache=False):
        out, lse = self.run(plan)
        exact, exact_lse = self.exact(from_cache)
        tolerance = tolerance or TOLERANCE[self.dtype]
        assert_rows_close(out.reshape(exact.shape), exact, tolerance)
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=tolerance)


def check_sdpa(batch, heads, kv_heads, queries, keys, k_size, v_size, dtype="f16", seed=0, backend=None,
               workers=None, causal=False, mask=None, **scoring):  # fmt: skip
    rng = np.random.default_rng(seed)
    query = random_tensor(rng, (batch, heads, queries, k_size), dtype)
    key = random_tensor(rng, (batch, kv_heads, keys, k_size), dtype)
    value = random_tensor(rng, (batch, kv_heads, keys, v_size), dtype, 3.0 if v_size < 16 else 0.0)
    device = pagedcl.get_device(backend=backend)
    out, lse = pagedcl.sdpa(
        query, key, value, mask, causal, return_lse=True, device=device, workers=workers, **scoring
    )
    assert out.dtype == query.dtype
    masks = [None] * batch if mask is None else np.broadcast_to(mask, (batch, heads, queries, keys))
    for b in range(batch):
        exact, exact_lse = attend(query[b], key[b], value[b], 0, causal, masks[b], **scoring)
        assert_rows_close(out[b], exact, TOLERANCE[dtype])
        np.testing.assert_allclose(lse[b], exact_lse, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
