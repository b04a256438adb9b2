"""A random step of a recurrent layer, and what it should give in float64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pagedcl.cl_kernels.checks.reference import ACTIVATIONS, row_error
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Rows, replay
from pagedcl.cl_kernels.recurrent import Convolution, DeltaRule, Recurrence, SelectiveScan, StatePlan

# Each takes one sequence's state and then its inputs, and gives its output and its new state.
Formula = Callable[..., tuple[np.ndarray, np.ndarray]]


def convolve(
    state: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, silu: bool
) -> tuple[np.ndarray, np.ndarray]:
    rows, taps = np.vstack([state, x]), weight.shape[1]
    windows = np.lib.stride_tricks.sliding_window_view(rows, taps, axis=0)[-len(x) :]
    out = bias + np.einsum("tcj,cj->tc", windows, weight)
    return ACTIVATIONS["silu"](out) if silu else out, rows[-len(state) :]


def delta_rule(
    state: np.ndarray, *inputs: np.ndarray, scale: float, epsilon: float | None
) -> tuple[np.ndarray, np.ndarray]:
    (query, key, value, log_decay, beta), (heads, k_size, _) = inputs, state.shape
    query, key = (_by_head(each, heads, k_size) for each in (query, key))
    if epsilon is not None:
        query, key = (each / np.sqrt((each * each).sum(-1, keepdims=True) + epsilon) for each in (query, key))
    value, out = value.reshape(len(value), heads, -1), []
    for t in range(len(value)):
        state = state * np.exp(log_decay[t])[:, None, None]
        update = beta[t, :, None, None] * (value[t, :, None] - key[t, :, None] @ state)
        state += key[t, :, :, None] * update
        out.append(scale * (query[t, :, None] @ state).ravel())
    return np.array(out), state


def selective_scan(state: np.ndarray, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (x, b, c, log_decay, dt), (heads, _, state_size) = inputs, state.shape
    b, c = (_by_head(each, heads, state_size) for each in (b, c))
    x, out = x.reshape(len(x), heads, -1) * dt[:, :, None], []
    for t in range(len(x)):
        state = np.exp(log_decay[t])[:, None, None] * state + x[t, :, :, None] * b[t, :, None]
        out.append((state @ c[t, :, :, None]).ravel())
    return np.array(out), state


def _by_head(shared: np.ndarray, heads: int, size: int) -> np.ndarray:
    split = shared.reshape(len(shared), -1, size)
    return split.repeat(heads // split.shape[1], axis=1)


class KnownLayer(NamedTuple):
    """A layer, with the formula that it computes."""

    layer: Recurrence
    formula: Formula

    @classmethod
    def convolution(
        cls, device: Device, channels: int, taps: int, silu: bool = True, history: int | None = None
    ) -> "KnownLayer":
        random = np.random.default_rng(0).standard_normal((channels, taps + 1), np.float32)
        weight, bias = random[:, :taps], random[:, taps]
        layer = Convolution(device, weight, bias, silu, history)
        return cls(layer, partial(convolve, weight=weight, bias=bias, silu=silu))

    @classmethod
    def delta_rule(
        cls,
        device: Device,
        heads: int,
        key_heads: int,
        k_size: int,
        v_size: int,
        epsilon: float | None = 1e-6,
    ) -> "KnownLayer":
        layer = DeltaRule(device, heads, key_heads, k_size, v_size, k_size**-0.5, epsilon)
        return cls(layer, partial(delta_rule, scale=k_size**-0.5, epsilon=epsilon))

    @classmethod
    def selective_scan(cls, device: Device, *sizes: int) -> "KnownLayer":
        return cls(SelectiveScan(device, *sizes), selective_scan)


class RecurrentStep:
    """Sequences of (past, new tokens), with their inputs as column slices of one matrix, as in a model.

    Sequence i has slot i, which holds NaN if it has no past. `spare` adds tokens, sequences and slots that
    nobody has, and `shift` moves the inputs off their alignment.
    """

    def __init__(
        self, known: KnownLayer, sequences: Sequence[tuple[int, int]], spare: int = 0, shift: int = 0
    ) -> None:
        (layer, self._formula), rng = known, np.random.default_rng(len(sequences))
        self.layer, device = layer, layer.device
        self.past_lens = [past for past, _ in sequences]
        self.begins = np.cumsum([0, *(tokens for _, tokens in sequences)])
        tokens, slots = int(self.begins[-1]) + spare, len(sequences) + spare

        *widths, self._out_width = layer.widths
        starts = np.cumsum([shift, *widths]).tolist()
        matrix = rng.standard_normal((tokens, -(-starts[-1] // 4) * 4), np.float32)
        self.inputs = [matrix[:, start : start + width] for start, width in zip(starts, widths, strict=False)]
        if isinstance(layer, DeltaRule):
            _, key, _, log_decay, beta = self.inputs
            key *= 0.7 * layer.state_shape[1] ** -0.5  # longer keys would make the delta rule diverge
            log_decay[:], beta[:] = -np.exp(2 * log_decay - 3), 1 / (1 + np.exp(-beta))
        buffer = device.upload(matrix)
        self._out = device.upload(np.full((tokens, self._out_width), np.nan, np.float32))
        matrices = [Rows(buffer, "f32", matrix.shape[1], start) for start in starts[:-1]]

        self.before = rng.standard_normal((slots, *layer.state_shape), np.float32)
        self.before[[index for index, (past, tokens) in enumerate(sequences) if tokens and not past]] = np.nan
        self.states = layer.new_states(slots)
        self.plan = StatePlan(device, tokens, slots)
        self.launches = layer.bind(self.plan, self.states, *matrices, Rows(self._out, "f32", self._out_width))

    def run(self, slots: Sequence[int] | None = None, sources: Sequence[int] | None = None) -> np.ndarray:
        """The output, with NaN where it is not written. Each run starts from the states `before`."""
        device = self.layer.device
        self._slots = list(range(len(self.past_lens)) if slots is None else slots)
        self._sources = self._slots if sources is None else list(sources)
        self.states.write(range(len(self.before)), self.before)
        self.plan.update(self.past_lens, self.begins, self._slots, sources)
        replay(device.queue, self.launches)
        return device.download(self._out, (len(self.inputs[0]), self._out_width), np.float32)

    def exact(self) -> tuple[np.ndarray, np.ndarray]:
        """What the last run should have given, and what it should have left in the slots."""
        exact, after = np.empty((self.begins[-1], self._out_width)), self.before.astype(np.float64)
        for index, past in enumerate(self.past_lens):
            if (tokens := slice(*self.begins[index : index + 2])).stop > tokens.start:
                state = self.before[self._sources[index]] if past else np.zeros(self.layer.state_shape)
                operands = (each.astype(np.float64) for each in (state, *(x[tokens] for x in self.inputs)))
                exact[tokens], after[self._slots[index]] = self._formula(*operands)
        return exact, after

    def error(self, out: np.ndarray) -> float:
        """Of the last run: the worst `row_error` among its tokens and among all slots."""
        exact, after = self.exact()
        states = self.states.read(range(len(after))).reshape(len(after), -1)
        return max(row_error(out[: len(exact)], exact), row_error(states, after.reshape(states.shape)))
