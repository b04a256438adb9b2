"""Time an 8B model's MLP in compressed formats, against int4 in groups of 128. Each output is checked.

python -m benchmarks.formats                            one format for each way of decoding
python -m benchmarks.formats nvfp4 codebook             these formats; `all` names every one
python -m benchmarks.formats --shrink 4 --rows 1 8 64   for a processor, which is timed by its CPU time
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pagedcl
from benchmarks.attention_runners import typical_times
from pagedcl.cl_kernels.checks.reference import ACTIVATIONS, TOLERANCE, random_matrix, row_error
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows, replay
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.linear.scaling import activation_factor
from pagedcl.cli.typical_model import HIDDEN, MLP
from pagedcl.config import Config
from pagedcl.weight import Weight

_DISTINCT = 61  # random rows, which are then repeated. A prime, so that no tile meets the same ones twice.
_EPSILON = 1e-5
_BURST_SECONDS = 0.005
_ROUNDS = 11


class Format(NamedTuple):
    kind: str  # as random_matrix takes it
    group_size: int  # 0 for whole rows
    zero_point_shift: float = 0


FORMATS = {
    "int4": Format("u4", 128),
    "nf4": Format("nf4", 128),
    "mxfp4": Format("e2m1", 32),
    "fp8": Format("e4m3", 0),
    "int8": Format("u8", 0),
    "int4-g32": Format("u4", 32),
    "int4-fractional": Format("u4", 128, 0.375),
    "nvfp4": Format("e2m1", 16),
    "mxfp8": Format("e4m3", 32),
    "codebook": Format("table4", 128),
}


class Mlp:
    """x + down(silu(gate(norm(x))) * up(norm(x))), bound as a model binds it, in the default precision."""

    def __init__(self, device: Device, format: Format, hidden: int, width: int) -> None:
        rng, self._device = np.random.default_rng(0), device
        self._dtype = dtype = Config().dtype(device)
        (gate, self._gate), (up, self._up) = _random_weights(rng, format, 2, width, hidden)
        [(down, self._down)] = _random_weights(rng, format, 1, hidden, width)
        norm = np.ones(hidden, np.float32), _EPSILON
        # A GPU's last cache must not hold the weights, as it cannot hold a model's.
        self._copies = [
            (Linear(device, [gate, up], dtype, norm=norm, gate="silu"), Linear(device, [down], dtype))
            for _ in range(2 if device.caps.is_gpu else 1)
        ]
        bounds = self._copies[0][0].output_bounds()
        self._factor = 1.0 if bounds is None else activation_factor(bounds) or 1.0
        self._x = rng.standard_normal((_DISTINCT, hidden), np.float32)
        self.nbytes = sum(layer.nbytes for layer in self._copies[0])
        self.copies = len(self._copies)

    def checked_launches(self, rows: int) -> list[Launch]:
        """Of all the copies."""
        device, (first, second) = self._device, self._copies[0]
        x = Rows(device.upload(np.resize(self._x, (rows, first.inputs))), "f32", first.inputs)
        between = Rows(device.allocate(4 * rows * first.outputs), self._dtype, first.outputs)
        out = Rows(device.zeros(4 * rows * second.outputs), "f32", second.outputs)
        scratch = device.allocate(max(first.scratch_bytes(rows), second.scratch_bytes(rows)))
        launches = []
        for first, second in self._copies:
            launches += first.bind(rows, x, between, scratch, out_factor=self._factor)
            launches += second.bind(rows, between, out, scratch, x, x_factor=self._factor)
        replay(device.queue, launches)
        result = device.download(out.buffer, (rows, second.outputs), np.float32)
        added = result - np.resize(self._x, result.shape)
        error = row_error(added, np.resize(self._exact(self._x[:rows]), result.shape))
        if not error <= TOLERANCE[self._dtype]:
            raise SystemExit(f"the output at {rows} rows is off by {error:.2g}")
        return launches

    def _exact(self, x: np.ndarray) -> np.ndarray:
        """Without the residual."""
        x = x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=1, keepdims=True) + _EPSILON)
        between = ACTIVATIONS["silu"](x @ self._gate.T) * (x @ self._up.T)
        sums = between[:, np.arange(self._down.shape[1]) % _DISTINCT] @ self._down.T
        return sums[:, np.arange(x.shape[1]) % _DISTINCT]


def _random_weights(
    rng: np.random.Generator, format: Format, count: int, outputs: int, inputs: int
) -> list[tuple[Weight, np.ndarray]]:
    """Matrices of one format, each with its distinct rows in float64."""
    groups = inputs // (format.group_size or inputs)
    weight, _ = random_matrix(rng, count * _DISTINCT, inputs, format.kind, groups)
    weight = replace(weight, zero_points=weight.zero_points + format.zero_point_shift)
    exact = np.split(weight.floats().astype(np.float64), count)
    return [
        (weight.select(np.arange(outputs) % _DISTINCT + _DISTINCT * at), exact[at]) for at in range(count)
    ]


def time_in_turns(device: Device, works: Sequence[list[Launch]]) -> list[float]:
    """The seconds that each takes."""
    clock: Callable[[], float] = time.process_time if device.caps.is_cpu else time.perf_counter

    def seconds(launches: list[Launch], calls: int) -> float:
        start = clock()
        replay(device.queue, launches * calls)
        device.queue.finish()
        return (clock() - start) / calls

    device.queue.finish()
    once = [seconds(each, 1) for each in works]
    calls = max(1, round(_BURST_SECONDS / once[0]))
    return typical_times(np.array([[seconds(each, calls) for each in works] for _ in range(_ROUNDS)]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("formats", nargs="*", default=["nf4", "mxfp4", "fp8"], help=", ".join(FORMATS))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 2048])
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4, 8, 16], help="divide the sizes")
    parser.add_argument("--device")
    options = parser.parse_args(argv)
    names = list(FORMATS) if options.formats == ["all"] else list(dict.fromkeys(["int4", *options.formats]))
    if unknown := set(names) - set(FORMATS):
        parser.error(f"there is no format {min(unknown)!r}; there are {', '.join(FORMATS)}")
    if min(options.rows) < 1:
        parser.error("--rows must be at least 1")

    device, hidden, width = (
        pagedcl.get_device(options.device),
        HIDDEN // options.shrink,
        MLP // options.shrink,
    )
    print(f"{device.caps.name}, back end {device.backend.name}, {hidden} x {width}: microseconds (x int4)\n")
    print(f"| Format | Bits a weight | {' | '.join(f'{rows} rows' for rows in options.rows)} |")
    print("|---" * (2 + len(options.rows)) + "|")
    baseline: list[list[Launch]] = []
    for name in names:
        mlp = Mlp(device, FORMATS[name], hidden, width)
        works = [mlp.checked_launches(rows) for rows in options.rows]
        baseline = baseline or works
        times = [time_in_turns(device, pair) for pair in zip(baseline, works, strict=True)]
        cells = [f"{own / mlp.copies * 1e6:,.0f} ({own / int4:.2f})" for int4, own in times]
        print(f"| {name} | {8 * mlp.nbytes / (3 * hidden * width):.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
