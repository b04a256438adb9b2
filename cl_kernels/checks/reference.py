"""What the kernels compute, in float64, and random inputs for them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.weight import CODE_TYPES, Weight

# Of `row_error`. bf16 has three bits fewer than f16.
TOLERANCE = {"f32": 1e-4, "f16": 1e-2, "bf16": 2e-2}

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def row_error(result: np.ndarray, exact: np.ndarray) -> float:
    """The worst |result - exact| / |exact| along the last axis. NaN counts as infinitely wrong."""
    exact = exact.astype(np.float64)
    error = np.linalg.norm(result.astype(np.float64) - exact, axis=-1)
    worst = (error / np.maximum(np.linalg.norm(exact, axis=-1), 1e-3)).max(initial=0)
    return math.inf if np.isnan(worst) else float(worst)


def attend(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, *arguments: Any, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """One sequence, as [heads, length, size]. Gives the result and the log-sum-exp. See `weigh_keys`."""
    weights, lse = weigh_keys(query, key, *arguments, **options)
    grouped = weights.reshape(len(key), len(query) // len(key) * query.shape[1], key.shape[1])
    return (grouped @ np.asarray(value).astype(np.float64)).reshape(*query.shape[:2], value.shape[2]), lse


def weigh_keys(
    query: np.ndarray,
    key: np.ndarray,
    past: int = 0,
    causal: bool = True,
    mask: np.ndarray | None = None,
    scale: float | None = None,
    sliding_window: int = 0,
    alibi_slopes: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The softmax of the scores, as [heads, queries, keys], and its log-sum-exp."""
    query, key = (np.asarray(tensor).astype(np.float64) for tensor in (query, key))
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
    with np.errstate(divide="ignore"):
        return weights[:, :, :-1] / np.where(total == 0, 1, total), (highest + np.log(total))[:, :, 0]


def random_tensor(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, mean: float = 0.0
) -> np.ndarray:
    return (rng.standard_normal(shape, np.float32) + np.float32(mean)).astype(FLOAT_TYPES[dtype])


def random_matrix(
    rng: np.random.Generator, outputs: int, inputs: int, kind: str, groups: int
) -> tuple[Weight, np.ndarray]:
    """A Weight of a float type or of "u8", "i4", "nf4", "e2m1" and so on, and its weights in float64."""
    if kind in FLOAT_TYPES:
        values = (rng.standard_normal((inputs, outputs)) / inputs**0.5).astype(FLOAT_TYPES[kind]).T
        return Weight(values), values.astype(np.float64)
    if kind not in ("u8", "i8", "u4", "i4"):
        return _random_coded_floats(rng, outputs, inputs, kind, groups)
    signed, bits = kind[0] == "i", int(kind[1])
    codes = rng.integers(0, 2**bits, (outputs, inputs)) - signed * 2 ** (bits - 1)
    scales = (rng.uniform(1, 4, (outputs, groups)) / 2**bits / inputs**0.5).astype(np.float16)
    zero_points = np.zeros((1, 1)) if signed else rng.integers(0, 2**bits, (outputs, groups))
    grouped = codes.reshape(outputs, groups, -1) - zero_points[:, :, None]
    stored = (codes % 2**bits).astype(np.uint8)
    if bits == 4:
        stored = stored[:, 0::2] | stored[:, 1::2] << 4
    weights = (grouped * scales[:, :, None].astype(np.float64)).reshape(outputs, inputs)
    return Weight(stored, kind, scales, zero_points), weights


def _random_coded_floats(
    rng: np.random.Generator, outputs: int, inputs: int, kind: str, groups: int
) -> tuple[Weight, np.ndarray]:
    """A "table4" or "table8" has a random codebook and zero points."""
    types = {"e2m1": "f4e2m1", "e4m3": "f8e4m3", "e5m2": "f8e5m2", "table4": "u4", "table8": "u8"}
    code_type = types.get(kind, kind)
    table, codebook, zero_points = CODE_TYPES[code_type], None, np.zeros((1, 1))
    if kind.startswith("table"):
        table = codebook = rng.standard_normal(len(table), np.float32)
        zero_points = rng.standard_normal((outputs, groups)) / 2
    codes = rng.choice(np.flatnonzero(np.isfinite(table)).astype(np.uint8), (outputs, inputs))
    entries = table[codes].astype(np.float64).reshape(outputs, groups, -1)
    scales = (rng.uniform(0.25, 1, (outputs, groups)) / entries.std() / inputs**0.5).astype(np.float32)
    stored = codes[:, 0::2] | codes[:, 1::2] << 4 if len(table) == 16 else codes
    weights = ((entries - zero_points[:, :, None]) * scales[:, :, None]).reshape(outputs, inputs)
    return Weight(stored, code_type, scales, zero_points, codebook), weights
