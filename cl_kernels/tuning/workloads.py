"""The problems of search.py as work that can be timed and checked. Each follows the device's tuning."""

import math
from typing import Protocol

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.attention import PagedAttention
from pagedcl.cl_kernels.attention.kernel import attention_kernels
from pagedcl.cl_kernels.attention.paged import KV_FORMATS
from pagedcl.cl_kernels.attention.tiling import AttentionProblem
from pagedcl.cl_kernels.checks.experts import RandomExperts
from pagedcl.cl_kernels.checks.paged_step import PagedStep
from pagedcl.cl_kernels.checks.reference import TOLERANCE, random_matrix, random_tensor, row_error
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.experts.tiling import ExpertsProblem
from pagedcl.cl_kernels.launch import Launch, Rows, replay
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.linear.tiling import LinearProblem
from pagedcl.cl_kernels.pieces import ceil_div, round_up

_DISTINCT = 251  # random rows, which are then repeated. A prime, so that no tile meets the same ones twice.
_BEYOND_CACHE = 128 << 20  # a GPU's last cache must not hold the weights, as it cannot hold a model's


class Workload(Protocol):
    def bind(self) -> list[Launch]: ...

    def is_right(self, launches: list[Launch]) -> bool: ...


class AttentionWorkload:
    """A short and a long sequence, decoding or reading a prompt. They grow with the device."""

    def __init__(self, device: Device, problem: AttentionProblem) -> None:
        geometry = problem.geometry
        self._device, self._geometry, self._wide = device, geometry, problem.wide
        stored = {format: name for name, format in KV_FORMATS.items()}.get(geometry.format.name)
        self._sizes = (geometry.heads, geometry.kv_heads, geometry.k_size, geometry.v_size)
        self._options: dict = {
            "block_size": geometry.block_size,
            "dtype": geometry.dtype,
            "kv_dtype": stored or geometry.format.name,
            "latent": geometry.v_in_k,
        }
        cores, rng = device.caps.cores, np.random.default_rng(0)
        new = np.array([1, 3]) * min(max(4 * cores, 32), 512) if problem.wide else np.array([1, 1])
        past = np.array([1, 3]) * (64 if problem.wide else min(max(64 * cores, 512), 8192))
        attention = self._attention()
        blocks = np.cumsum([0, *-(-(past + new) // attention.block_size)])
        self._description = (past, np.cumsum([0, *new]), rng.permutation(blocks[-1]), blocks)
        self._cache = attention.new_cache(int(blocks[-1]))
        key, value = (
            _repeated(rng, self._cache.num_slots, geometry.kv_heads * size, geometry.dtype)
            for size in (geometry.k_size, geometry.v_size)
        )
        self._cache.write(key, None if geometry.v_in_k else value, np.arange(self._cache.num_slots))
        query = _repeated(rng, new.sum(), geometry.heads * geometry.k_size, geometry.dtype)
        self._query = Rows(device.upload(query), geometry.dtype, query.shape[1])
        self._out = _Result(device, (len(query), geometry.heads * geometry.v_size), geometry.dtype)
        self._expected = self._out.after(self.bind())  # of the built-in tiling

    def bind(self) -> list[Launch]:
        attention = self._attention()
        return attention.bind(
            attention.plan(*self._description), self._query, None, None, self._cache, self._out.rows
        )

    def is_right(self, launches: list[Launch]) -> bool:
        """The timed work agrees with the built-in tiling, and a ragged step with float64."""
        tolerance = TOLERANCE[self._geometry.dtype]
        lengths = [(0, 35), (150, 19)] if self._wide else [(599, 1), (16, 1), (0, 1)]
        step = PagedStep(self._device, lengths, *self._sizes, **self._options)
        result, exact = step.run()[0], step.exact(from_cache=True)[0]
        errors = (
            row_error(result.reshape(exact.shape), exact),
            row_error(self._out.after(launches), self._expected),
        )
        return max(errors) <= tolerance

    def _attention(self) -> PagedAttention:
        attention_kernels.cache_clear()  # a kernel keeps the tiling that it was made with
        return PagedAttention(*self._sizes, device=self._device, **self._options)


class LinearWorkload:
    def __init__(self, device: Device, problem: LinearProblem) -> None:
        format, group_size, inputs, stacked, gated, rows = problem
        rng, dtype = np.random.default_rng(0), format.operand
        groups = inputs // group_size if group_size else 1
        matrix, weights = random_matrix(rng, _DISTINCT, inputs, format.name, groups)
        order = np.arange(stacked) % _DISTINCT
        stack = [matrix.select(order)]
        size = round_up(stacked, 16) * format.row_bytes(inputs)
        copies = min(ceil_div(_BEYOND_CACHE, size), 16) if device.caps.is_gpu and rows < 256 else 1
        self._layers = [Linear(device, stack, dtype, gate="relu" if gated else None) for _ in range(copies)]

        x, outputs = _repeated(rng, rows, inputs, dtype), self._layers[0].outputs
        sums = (x[:_DISTINCT].astype(np.float64) @ weights.T).astype(np.float32)[:, order]
        self._exact = np.maximum(sums[:, :outputs], 0) * sums[:, outputs:] if gated else sums
        self._x = Rows(device.upload(x), dtype, inputs)
        self._out = _Result(device, (rows, outputs), dtype)
        self._scratch = device.allocate(self._layers[0].scratch_bytes(rows))
        self._rows = rows

    def bind(self) -> list[Launch]:
        arguments = (self._rows, self._x, self._out.rows, self._scratch)
        return [launch for layer in self._layers for launch in layer.bind(*arguments)]

    def is_right(self, launches: list[Launch]) -> bool:
        result, tolerance = self._out.after(launches), TOLERANCE[self._x.dtype]
        parts = (result[first : first + _DISTINCT] for first in range(0, self._rows, _DISTINCT))
        return all(row_error(part, self._exact[: len(part)]) <= tolerance for part in parts)


class ExpertsWorkload:
    """A layer whose other product is small. Calls with few tokens take turns at the experts, as layers do."""

    def __init__(self, device: Device, problem: ExpertsProblem) -> None:
        expert, experts, top_k, tokens = problem
        format, dtype = expert.format, expert.format.operand
        sizes = (
            (expert.inputs, expert.stacked // 2, 32) if expert.gated else (32, expert.inputs, expert.stacked)
        )
        random = RandomExperts(
            device, experts, top_k, sizes, format.name, dtype, expert.group_size, distinct=2
        )
        calls = min(ceil_div(experts, tokens * top_k), 16) if device.caps.is_gpu else 1
        choices = [random.random_choices(tokens) for _ in range(calls)]
        x, (ids, weights) = _repeated(random.rng, tokens, sizes[0], "f32"), choices[-1]
        self._checked = slice(None, None, ceil_div(tokens, _DISTINCT))
        self._exact = random.exact(x[self._checked], ids[self._checked], weights[self._checked])
        self._ids = [Rows(device.upload(each.astype(np.int32)), "i32", top_k) for each, _ in choices]
        self._weights = Rows(device.upload(weights.astype(np.float32)), "f32", top_k)
        self._x = Rows(device.upload(x), "f32", sizes[0])
        self._out = _Result(device, (tokens, sizes[2]), "f32")
        self._scratch = device.allocate(random.layer.scratch_bytes(tokens))
        self._layer, self._tokens, self._tolerance = random.layer, tokens, TOLERANCE[dtype]

    def bind(self) -> list[Launch]:
        others = (self._weights, self._out.rows, self._scratch)
        return [each for ids in self._ids for each in self._layer.bind(self._tokens, self._x, ids, *others)]

    def is_right(self, launches: list[Launch]) -> bool:
        return row_error(self._out.after(launches)[self._checked], self._exact) <= self._tolerance


class _Result:
    def __init__(self, device: Device, shape: tuple[int, int], dtype: str) -> None:
        self._device, self._shape, self._type = device, shape, FLOAT_TYPES[dtype]
        self.rows = Rows(device.allocate(math.prod(shape) * self._type.itemsize), dtype, shape[1])

    def after(self, launches: list[Launch]) -> np.ndarray:
        """What these launches write. The rest is NaN, whatever an earlier run left there."""
        device, buffer = self._device, self.rows.buffer
        cl.enqueue_fill_buffer(device.queue, buffer, np.uint8(0xFF), 0, buffer.size)
        replay(device.queue, launches)
        return device.download(buffer, self._shape, self._type)


def _repeated(rng: np.random.Generator, rows: int, width: int, dtype: str) -> np.ndarray:
    return np.resize(random_tensor(rng, (_DISTINCT, width), dtype), (rows, width))
