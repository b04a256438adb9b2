"""The reference for a shape with experts: its forward pass in numpy, in f32, an expert at a time.

The CPU plugin would run every expert on every token. This also shows how the tokens spread over the experts.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.model_checks import Generated
from pagedcl.loading import LlamaConfig, ModelSource
from pagedcl.loading.families.weights import StoredTensor
from pagedcl.weight import Weight

BATCH = 64


class ExpertsReference:
    """For stacked experts in every layer, with no biases or windows."""

    def __init__(self, source: ModelSource) -> None:
        self._config, self._weights = LlamaConfig.parse(source.config), source.weights
        self._shares: list[float] = []

    @property
    def spread(self) -> float:
        """The share of a layer's experts that the last BATCH tokens of a sequence chose, on average."""
        return float(np.mean(self._shares))

    def __call__(self, sequence: Generated) -> np.ndarray:
        prompt, new = sequence
        logits = self.logits(prompt + new[:-1], len(new))
        return logits.max(axis=1) - logits[np.arange(len(new)), new]

    def logits(self, ids: list[int], last: int) -> np.ndarray:
        x = _floats(_matrices(self._weights["model.embed_tokens.weight"]).select(np.array(ids)))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for layer in (f"model.layers.{index}" for index in range(len(self._config.windows))):
                x += self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", pool)
                x += self._experts(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", pool)
        return self._linear(self._norm(x[-last:], "model.norm"), "lm_head")

    def _attention(self, x: np.ndarray, name: str, pool: ThreadPoolExecutor) -> np.ndarray:
        config = self._config
        query, key, value = (
            self._linear(x, f"{name}.{letter}_proj").reshape(len(x), -1, config.head_size) for letter in "qkv"
        )
        query, key = (self._rotate(self._norm(y, f"{name}.{n}_norm")) for y, n in ((query, "q"), (key, "k")))
        mask = np.where(np.tri(len(x), dtype=bool), np.float32(0), np.float32(-np.inf))

        def attend(head: int) -> np.ndarray:
            group = head * config.kv_heads // config.heads
            return _softmax(query[:, head] @ key[:, group].T / config.head_size**0.5 + mask) @ value[:, group]

        return self._linear(np.hstack(list(pool.map(attend, range(config.heads)))), f"{name}.o_proj")

    def _experts(self, x: np.ndarray, name: str, pool: ThreadPoolExecutor) -> np.ndarray:
        config = self._config.experts
        assert config
        scores = _softmax(self._linear(x, f"{name}.gate"))
        ids = np.argsort(-scores)[:, : config.top_k]
        if config.normalised:
            scores /= np.take_along_axis(scores, ids, 1).sum(1, keepdims=True)
        if len(ids) >= BATCH:
            self._shares.append(len(np.unique(ids[-BATCH:])) / config.count)
        first, second = (_matrices(self._weights[f"{name}.experts.{n}_proj"]) for n in ("gate_up", "down"))

        def run(expert: int) -> tuple[np.ndarray, np.ndarray]:
            rows = np.nonzero(ids == expert)[0]
            gate, up = np.split(x[rows] @ _floats(first.expert(expert)).T, 2, axis=1)
            result = (gate / (1 + np.exp(-gate)) * up) @ _floats(second.expert(expert)).T
            return rows, result * scores[rows, expert, None]

        total = np.zeros_like(x)
        for rows, result in pool.map(run, np.unique(ids)):
            total[rows] += result
        return total

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        angles = np.arange(len(x))[:, None, None] * np.array(self._config.frequencies)
        cos, sin, (first, second) = np.cos(angles), np.sin(angles), np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1, dtype=np.float32)

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        size = np.sqrt(np.square(x).mean(-1, keepdims=True) + self._config.epsilon)
        return x / size * np.asarray(self._weights[f"{name}.weight"], np.float32)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ _floats(_matrices(self._weights[f"{name}.weight"])).T


def _matrices(tensor: StoredTensor) -> Weight:
    return tensor if isinstance(tensor, Weight) else Weight(tensor)


def _floats(matrix: Weight) -> np.ndarray:
    return matrix.floats().astype(np.float32)


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
