"""One random step of paged attention, and its exact result."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pagedcl.cl_kernels.attention import PagedAttention, Plan
from pagedcl.cl_kernels.checks.reference import attend, random_tensor, weigh_keys
from pagedcl.cl_kernels.device import Device


class PagedStep:
    """Random sequences of (cached, new) tokens in shuffled blocks, in a cache that is otherwise NaN.

    `key_bias` is added to the keys, each pair of its channels turned by a random angle as RoPE would.
    """

    def __init__(
        self,
        device: Device,
        lengths: Sequence[tuple[int, int]],
        heads: int,
        kv_heads: int,
        k_size: int,
        v_size: int,
        dtype: str = "f16",
        block_size: int = 16,
        seed: int = 0,
        kv_dtype: str | None = None,
        latent: bool = False,
        workers: int | None = None,
        masks: Sequence[np.ndarray | None] | None = None,
        key_bias: np.ndarray | None = None,
        **scoring: Any,
    ) -> None:
        rng = np.random.default_rng(seed)
        self.lengths, self.heads, self.kv_heads, self.dtype = lengths, heads, kv_heads, dtype
        self.k_size, self.v_size, self.latent, self.scoring = k_size, v_size, latent, scoring
        self.masks = masks
        self.attention = PagedAttention(
            heads, kv_heads, k_size, v_size, block_size, dtype, kv_dtype, latent=latent, workers=workers,
            device=device, **scoring,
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
        if key_bias is not None:
            turned = _turned(rng, key_bias.reshape(kv_heads, k_size), len(self.keys))
            self.keys = (self.keys + turned.reshape(self.keys.shape)).astype(self.keys.dtype)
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
        nan_values = None if latent else np.full_like(self.values, np.nan)
        self.cache.write(np.full_like(self.keys, np.nan), nan_values, np.arange(self.cache.num_slots))
        self.cache.write(*self.tokens(cached), cached)

    def tokens(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return self.keys[slots], None if self.latent else self.values[slots]

    def plan(self, **options: Any) -> Plan:
        return self.attention.plan(*self.description, mask=self.masks, **options)

    def run(self, plan: Plan | None = None, **options: Any) -> tuple[np.ndarray, ...]:
        tensors = self.query, *self.tokens(self.new)
        return self.attention.run(plan or self.plan(), *tensors, self.cache, return_lse=True, **options)

    def exact(self, from_cache: bool = False) -> tuple[np.ndarray, ...]:
        """As [tokens, heads, size] and [tokens, heads]. `from_cache` leaves out the error of quantising."""
        results = [(np.zeros((self.heads, 0, self.v_size)), np.zeros((self.heads, 0)))]
        for query, keys, values, options in self._sequences(from_cache):
            if query.size:
                results.append(attend(query, keys, values, **options))
        return tuple(np.concatenate(each, axis=1).swapaxes(0, 1) for each in zip(*results, strict=True))

    def exact_scores(self, windows: Any = 1, from_cache: bool = False) -> np.ndarray:
        scores, windows = [np.zeros(0)], np.broadcast_to(windows, len(self.lengths))
        for (query, keys, _, options), window in zip(self._sequences(from_cache), windows, strict=True):
            weights = weigh_keys(query, keys, **options)[0] if query.size else np.zeros((0, 0, keys.shape[1]))
            scores.append(weights[:, ::-1][:, :window].sum(axis=(0, 1)))
        return np.concatenate(scores)

    def _sequences(
        self, from_cache: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]]:
        """Each one's query, keys and values as [heads, length, size], and the reference's options for it."""
        for number, ((past, new), slots) in enumerate(zip(self.lengths, self.slots, strict=True)):
            keys, values = self.cache.read(slots) if from_cache else self.tokens(slots)
            keys = keys.reshape(len(slots), self.kv_heads, self.k_size).swapaxes(0, 1)
            if values is None or self.latent:
                values = keys[:, :, : self.v_size]
            else:
                values = values.reshape(len(slots), self.kv_heads, self.v_size).swapaxes(0, 1)
            query = self.query[self.begins[number] :][:new].reshape(new, self.heads, self.k_size)
            options = {"past": past, **self.scoring}
            if self.masks and (mask := self.masks[number]) is not None:
                options |= {"causal": False, "mask": np.hstack([np.ones((new, past), bool), mask])}
            yield query.swapaxes(0, 1), keys, values, options


def _turned(rng: np.random.Generator, vectors: np.ndarray, count: int) -> np.ndarray:
    first, second = np.split(vectors, 2, axis=-1)
    pairs = (first + 1j * second) * np.exp(2j * np.pi * rng.random((count, *first.shape)))
    return np.concatenate([pairs.real, pairs.imag], axis=-1)
