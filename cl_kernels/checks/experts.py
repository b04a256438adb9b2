"""One random layer of experts, its exact results, and routing in float64."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pagedcl.cl_kernels.checks.reference import ACTIVATIONS, random_matrix, random_tensor, sigmoid
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.experts import ClampedGate, Experts, Router, Routing
from pagedcl.cl_kernels.launch import Rows, replay


def route(
    routing: Routing, logits: np.ndarray, bias: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the weights."""
    score: dict[str, Callable] = {"softmax": _softmax, "sigmoid": sigmoid, "logits": np.asarray}
    scores = score[routing.scores](logits.astype(np.float64))
    keys = scores + (0 if bias is None else bias)
    by_group = np.where(np.isnan(keys), -np.inf, keys).reshape(len(keys), routing.groups, -1)
    group_keys = np.sort(by_group)[..., -2 if routing.group_score == "top2" else -1 :].sum(axis=-1)
    is_kept = _best_first(group_keys).argsort() < routing.top_groups
    keys = np.where(is_kept[..., None], by_group, routing.dropped_key).reshape(keys.shape)
    ids = _best_first(keys)[:, : routing.top_k]
    weights = np.take_along_axis(scores, ids, axis=-1)
    if routing.normalise == "sum":
        weights /= weights.sum(axis=-1, keepdims=True) + routing.epsilon
    return ids, routing.scale * (_softmax(weights) if routing.normalise == "softmax" else weights)


def run_router(router: Router, device: Device, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same on the device, from f32 logits."""
    shape = (len(logits), router.routing.top_k)
    ids, weights = (Rows(device.allocate(4 * shape[0] * shape[1]), each, shape[1]) for each in ("i32", "f32"))
    on_device = Rows(device.upload(logits), "f32", logits.shape[1])
    replay(device.queue, router.bind(len(logits), on_device, ids, weights))
    return device.download(ids.buffer, shape, np.int32), device.download(weights.buffer, shape, np.float32)


def gated(gate: str | ClampedGate, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if isinstance(gate, str):
        return ACTIVATIONS[gate](first) * second
    first = np.minimum(first, gate.limit)
    return first * sigmoid(gate.alpha * first) * (np.clip(second, -gate.limit, gate.limit) + gate.offset)


class RandomExperts:
    """If `fused`, it has a norm, biases and a residual. Codes are in groups of `group_size` where that fits.

    If only so many experts are `distinct`, their matrices repeat.
    """

    def __init__(
        self,
        device: Device,
        experts: int,
        top_k: int,
        sizes: tuple[int, int, int],  # inputs, width, outputs
        kind: str = "f16",
        dtype: str = "f16",
        group_size: int = 0,
        fused: bool = False,
        gate: str | ClampedGate = "silu",
        distinct: int | None = None,
    ) -> None:
        self._device, self._fused, self._gate = device, fused, gate
        self.rng = rng = np.random.default_rng(0)
        inputs, width, outputs = sizes
        count = min(distinct or experts, experts)
        matrices, self._weights, self._biases = [], [], []
        for rows, columns in [(width, inputs), (width, inputs), (outputs, width)]:
            groups = columns // group_size if group_size and columns % group_size == 0 else 1
            drawn = [random_matrix(rng, rows, columns, kind, groups) for _ in range(count)]
            stored = [replace(each, values=np.ascontiguousarray(each.values)) for each, _ in drawn]
            matrices.append([stored[expert % count] for expert in range(experts)])
            self._weights.append([drawn[expert % count][1] for expert in range(experts)])
            self._biases.append(rng.standard_normal((experts, rows), np.float32) * fused)
        self._norm = (rng.uniform(0.5, 2, inputs).astype(np.float32), 1e-2) if fused else None
        gates, ups, downs = matrices
        gate_bias, up_bias, down_bias = (bias if fused else None for bias in self._biases)
        self.layer = Experts(
            device, gates, ups, downs, top_k, dtype, gate, gate_bias, up_bias, down_bias, self._norm
        )

    def random_choices(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        routing = Routing(self.layer.experts, self.layer.top_k, normalise="sum")
        return route(routing, self.rng.standard_normal((tokens, routing.experts)))

    def run(
        self, ids: np.ndarray, weights: np.ndarray, x: np.ndarray | None = None, outer_type: str = "f32"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The result, followed by one row that should still be NaN, and the exact result."""
        device, layer, tokens = self._device, self.layer, len(ids)
        x = random_tensor(self.rng, (tokens, layer.inputs), outer_type) if x is None else x
        residual = random_tensor(self.rng, (tokens, layer.outputs), outer_type)
        poison = np.full((tokens + 1, layer.outputs), np.nan, residual.dtype)
        x_rows, out, added = (Rows(device.upload(t), outer_type, t.shape[1]) for t in (x, poison, residual))
        id_rows = Rows(device.upload(ids.astype(np.int32)), "i32", layer.top_k)
        weight_rows = Rows(device.upload(weights.astype(np.float32)), "f32", layer.top_k)
        scratch = device.upload(np.full(layer.scratch_bytes(tokens), 0xFF, np.uint8))  # NaN in every type
        launches = layer.bind(
            tokens, x_rows, id_rows, weight_rows, out, scratch, added if self._fused else None
        )
        replay(device.queue, launches)
        result = device.download(out.buffer, poison.shape, poison.dtype).astype(np.float64)
        return result, self.exact(x, ids, weights) + (residual if self._fused else 0)

    def exact(self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Without the residual."""
        x = x.astype(np.float64)
        if self._norm:
            x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + self._norm[1]) * self._norm[0]

        def product(which: int, expert: int, rows: np.ndarray) -> np.ndarray:
            return rows @ self._weights[which][expert].T + self._biases[which][expert]

        out = np.zeros((len(x), self.layer.outputs))
        for expert in np.intersect1d(ids, range(self.layer.experts)):
            tokens, choices = np.nonzero(ids == expert)
            hidden = gated(self._gate, product(0, expert, x[tokens]), product(1, expert, x[tokens]))
            np.add.at(out, tokens, weights[tokens, choices, None] * product(2, expert, hidden))
        return out


def _best_first(keys: np.ndarray) -> np.ndarray:
    return np.argsort(-keys, kind="stable")


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
