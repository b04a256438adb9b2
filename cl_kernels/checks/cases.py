"""Single layers on random inputs: a few for a back end's first use, and more for `pagedcl selftest`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pagedcl.cl_kernels.attention import sdpa
from pagedcl.cl_kernels.checks.experts import RandomExperts, route, run_router
from pagedcl.cl_kernels.checks.layer import RandomLayer
from pagedcl.cl_kernels.checks.paged_step import PagedStep
from pagedcl.cl_kernels.checks.raw_step import RawStep
from pagedcl.cl_kernels.checks.recurrent_step import KnownLayer, RecurrentStep
from pagedcl.cl_kernels.checks.reference import TOLERANCE, attend, random_tensor, row_error
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.experts import ClampedGate, Router, Routing

# Cached and new tokens: decode, prefill, and prefill over cached blocks. Five workers split the long ones.
# The last fills a tile of rows, as Intel's loop without masks needs.
RAGGED = ((599, 1), (0, 35), (150, 19), (16, 1), (70, 100))
DECODES = ((599, 1), (0, 1), (16, 1), (31, 1))


class Outcome(NamedTuple):
    result: np.ndarray
    exact: np.ndarray
    tolerance: float

    @property
    def error(self) -> float:
        return row_error(self.result, self.exact)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


Case = Callable[[Device], Outcome]


def paged(device: Device, sizes: tuple[int, int], dtype: str = "f16", **options: Any) -> Outcome:
    step = PagedStep(device, RAGGED, 4, 2, *sizes, dtype, workers=5, **options)
    result, exact = step.run()[0], step.exact(from_cache="kv_dtype" in options)[0]
    return Outcome(result.reshape(exact.shape), exact, TOLERANCE[dtype])


def raw_heads(device: Device, lengths: Sequence[tuple[int, int]]) -> Outcome:
    step = RawStep(device, lengths, 4, 2, 64, 64, workers=5, normed=2, rotary=64)
    return Outcome(step.run_raw()[0], step.exact()[0], TOLERANCE["f16"])


def dense(device: Device, sizes: tuple[int, int], queries: int, masked: bool = False) -> Outcome:
    rng, keys = np.random.default_rng(0), 300
    shapes = [(1, 4, queries, sizes[0]), (1, 2, keys, sizes[0]), (1, 2, keys, sizes[1])]
    query, key, value = (random_tensor(rng, shape, "f16") for shape in shapes)
    mask = rng.random((queries, keys)) < 0.7 if masked else None
    exact, _ = attend(query[0], key[0], value[0], causal=False, mask=mask)
    return Outcome(sdpa(query, key, value, mask, device=device, workers=5)[0], exact, TOLERANCE["f16"])


def linear(
    device: Device, rows: int, kind: str, dtype: str = "f16", inputs: int = 288, **options: Any
) -> Outcome:
    result, exact = RandomLayer(device, inputs, [104, 104], kind, dtype, **options).run(rows)
    return Outcome(result[:rows], exact, TOLERANCE[dtype])


def output_bounds(device: Device) -> Outcome:
    layer = RandomLayer(device, 288, [104], "u4", groups=3, fused=True)
    return Outcome(np.asarray(layer.linear.output_bounds()), layer.exact_bounds(), TOLERANCE["f16"])


def routing(device: Device) -> Outcome:
    """The ids count as results too."""
    grouped = Routing(128, 8, normalise="sum", groups=8, top_groups=4, group_score="top2")
    logits = random_tensor(np.random.default_rng(0), (9, 128), "f32")
    result, exact = run_router(Router(device, grouped), device, logits), route(grouped, logits)
    return Outcome(np.stack(result), np.stack(exact), TOLERANCE["f32"])


def experts(device: Device, tokens: int) -> Outcome:
    layer = RandomExperts(device, 16, 2, (64, 96, 40), "u4", group_size=32, fused=True, gate=ClampedGate(1.5))
    result, exact = layer.run(*layer.random_choices(tokens))
    return Outcome(result[:tokens], exact, TOLERANCE["f16"])


def recurrent(device: Device, layer: Callable[..., KnownLayer], sizes: tuple[int, ...]) -> Outcome:
    step = RecurrentStep(layer(device, *sizes), RAGGED)
    return Outcome(step.run(), step.exact()[0], TOLERANCE["f32"])


_FUSED: dict[str, Any] = {"fused": True, "gate": "silu"}
# Between them they use every operation of the tile layer, every kernel and loader of attention and of a
# linear layer, and the back end that stands in for f32.
FIRST_USE: dict[str, Case] = {
    "paged attention, heads of 64/64": partial(paged, sizes=(64, 64)),
    "paged attention, 8-bit cache": partial(paged, sizes=(64, 64), kv_dtype="i8"),
    "norms and RoPE inside decode": partial(raw_heads, lengths=DECODES),
    "sdpa, one query": partial(dense, sizes=(192, 128), queries=1),
    "sdpa, many queries and a mask": partial(dense, sizes=(64, 128), queries=100, masked=True),
    "GEMM, 4-bit weights": partial(linear, rows=21, kind="u4", groups=3),
    "GEMM, 8-bit weights, fused": partial(linear, rows=150, kind="i8", **_FUSED),
    "GEMV, 4-bit weights, fused": partial(linear, rows=3, kind="u4", inputs=576, groups=9, **_FUSED),
    "GEMV, nf4 weights": partial(linear, rows=2, kind="nf4", groups=3),
    "GEMM, FP4 weights": partial(linear, rows=21, kind="e2m1", groups=9),
    "GEMV, f16 weights": partial(linear, rows=1, kind="f16"),
    "bounds of a layer's outputs": output_bounds,
    "GEMM in f32": partial(linear, rows=21, kind="f32", dtype="f32"),
}
SELFTEST: dict[str, Case] = {
    **FIRST_USE,
    **{
        f"paged attention, heads of {k_size}/{v_size}": partial(paged, sizes=(k_size, v_size))
        for k_size, v_size in [(128, 128), (192, 128), (64, 128), (80, 96)]
    },
    "norms and RoPE before prefill": partial(raw_heads, lengths=RAGGED),
    "paged attention in bf16": partial(paged, sizes=(64, 64), dtype="bf16"),
    "paged attention in f32": partial(paged, sizes=(64, 64), dtype="f32"),
    "paged attention, window, ALiBi, cap and sinks": partial(
        paged,
        sizes=(64, 64),
        sliding_window=250,
        alibi_slopes=[0.1, 0.05, 0.02, 0.01],
        softcap=20,
        sinks=[1, 0, -1, 2],
    ),
    "GEMV, 8-bit weights": partial(linear, rows=2, kind="u8", inputs=576),
    "GEMM of 6 rows, 4-bit weights": partial(linear, rows=6, kind="i4", groups=9),
    "GEMM of 12 rows in bf16": partial(linear, rows=12, kind="bf16", dtype="bf16"),
    "GEMM, f16 weights": partial(linear, rows=2000, kind="f16"),
    "GEMV, FP8 weights": partial(linear, rows=1, kind="e4m3"),
    "routing to experts": routing,
    "experts for one token": partial(experts, tokens=1),
    "experts for many tokens": partial(experts, tokens=23),
    "short convolution": partial(recurrent, layer=KnownLayer.convolution, sizes=(96, 4)),
    "gated delta rule": partial(recurrent, layer=KnownLayer.delta_rule, sizes=(4, 2, 32, 48)),
    "Mamba-2's scan": partial(recurrent, layer=KnownLayer.selective_scan, sizes=(4, 2, 16, 32)),
}
