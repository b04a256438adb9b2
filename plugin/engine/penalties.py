"""The tokens that a request's penalties apply to, as the sampler's `seen`: int32 [token, times generated]."""

from collections.abc import Sequence

import numpy as np


def seen_in_prompt(prompt: Sequence[int]) -> np.ndarray:
    tokens = np.unique(prompt)
    return np.stack([tokens, np.zeros_like(tokens)], axis=1).astype(np.int32)


def with_generated(seen: np.ndarray, token: int) -> np.ndarray:
    """A new array, since forks share the old one."""
    matches = seen[:, 0] == token
    if not matches[at := matches.argmax()]:
        return np.concatenate([seen, np.array([[token, 1]], np.int32)])
    seen = seen.copy()
    seen[at, 1] += 1
    return seen
