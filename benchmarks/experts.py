"""One layer of experts with its routing, by default of Qwen3-30B-A3B's shape, on random weights and logits.

    python -m benchmarks.experts
    python -m benchmarks.experts --experts 8 --top-k 2 --sizes 4096 14336 --formats int4 --tokens 1 512

A call's time includes the host's launches; the last column has each kernel's own. The floor is the longer of
reading the chosen experts once and multiplying by them. Some outputs are checked against float64.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np
import pyopencl as cl

import pagedcl
from benchmarks.attention_report import Ceilings
from pagedcl.cl_kernels import Device, Launch
from pagedcl.cl_kernels.checks.experts import RandomExperts, route
from pagedcl.cl_kernels.checks.reference import TOLERANCE, random_tensor, row_error
from pagedcl.cl_kernels.experts import Router, Routing
from pagedcl.cl_kernels.launch import Rows, replay

FORMATS = {"f16": "f16", "int8": "u8", "int4": "u4"}
_ROUTINGS = 8  # that take turns, so that a call does not find its experts in the last cache
_CHECKED_TOKENS = 48
_BURST_SECONDS = 0.02


class Call(NamedTuple):
    launches: list[Launch]
    experts_read: int


def checked_calls(device: Device, random: RandomExperts, tokens: int) -> list[Call]:
    """They share their tensors, but for the logits."""
    layer, rng = random.layer, random.rng
    routing = Routing(layer.experts, layer.top_k, normalise="sum")
    x = random_tensor(rng, (tokens, layer.inputs), "f32")  # also the residual
    x_rows, out = (Rows(device.upload(each), "f32", layer.inputs) for each in (x, x * np.nan))
    ids, weights = (Rows(device.allocate(4 * tokens * layer.top_k), t, layer.top_k) for t in ("i32", "f32"))
    scratch = device.allocate(layer.scratch_bytes(tokens))
    products = layer.bind(tokens, x_rows, ids, weights, out, scratch, x_rows)
    calls = []
    for turn in range(_ROUTINGS):
        logits = random_tensor(rng, (tokens, layer.experts), "f32")
        on_device = Rows(device.upload(logits), "f32", layer.experts)
        exact_ids, exact_weights = route(routing, logits)
        launches = [*Router(device, routing).bind(tokens, on_device, ids, weights), *products]
        calls.append(Call(launches, len(np.unique(exact_ids))))
        if turn in (0, _ROUTINGS - 1):
            replay(device.queue, launches)
            some = rng.permutation(tokens)[:_CHECKED_TOKENS]
            result = device.download(out.buffer, x.shape, np.float32) - x
            error = row_error(result[some], random.exact(x[some], exact_ids[some], exact_weights[some]))
            if not (error <= TOLERANCE["f16"] and np.isfinite(result).all()):
                raise SystemExit(f"the output for {tokens} tokens is off by {error:.2g}, or not finite")
    return calls


def seconds_a_call(device: Device, calls: list[Call], rounds: int) -> float:
    launches = [launch for call in calls for launch in call.launches]

    def burst(repeats: int) -> float:
        start = time.perf_counter()
        replay(device.queue, launches * repeats)
        device.queue.finish()
        return (time.perf_counter() - start) / repeats

    repeats = max(1, round(_BURST_SECONDS / min(burst(1), burst(1))))
    return statistics.median(burst(repeats) for _ in range(rounds)) / len(calls)


def kernel_times(device: Device, calls: list[Call]) -> str:
    queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    events = [[launch.enqueue(queue) for launch in call.launches] for call in calls]
    queue.finish()
    times = np.median([[each.profile.end - each.profile.start for each in call] for call in events], axis=0)
    names = (launch.name.removeprefix("experts_").partition("_")[0] for launch in calls[0].launches)
    return ", ".join(f"{name} {each / 1e3:,.1f}" for name, each in zip(names, times, strict=True))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--sizes", type=int, nargs=2, default=[2048, 768], metavar=("HIDDEN", "WIDTH"))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["f16", "int4"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 2048])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bandwidth", type=float, help="the device's GB/s, for the floor (an H100: 3150)")
    parser.add_argument("--tflops", type=float, help="its f16 TFLOP/s, for the floor (an H100: 798)")
    options = parser.parse_args(argv)

    device, (hidden, width) = pagedcl.get_device(options.device), options.sizes
    known = Ceilings(3150, 798) if "H100" in device.caps.name else Ceilings(0, 0)
    ceilings = Ceilings(options.bandwidth or known.gigabytes, options.tflops or known.teraflops)
    print(f"{device.caps.name}, back end {device.backend.name}\n")
    print("| Format | Tokens | Experts read | us | GB/s | TFLOP/s | Of the floor | Kernels, in us |")
    print("|---" * 8 + "|")
    for format in options.formats:
        group_size = int(np.gcd.reduce([hidden, width, 128])) if format == "int4" else 0
        random = RandomExperts(
            device, options.experts, options.top_k, (hidden, width, hidden), FORMATS[format],
            group_size=group_size, fused=True, distinct=5,
        )  # fmt: skip
        for tokens in options.tokens:
            calls = checked_calls(device, random, tokens)
            seconds = seconds_a_call(device, calls, options.rounds)
            read = statistics.mean(call.experts_read for call in calls)
            gigabytes = read / options.experts * random.layer.nbytes / seconds / 1e9
            teraflops = 6 * hidden * width * options.top_k * tokens / seconds / 1e12
            floor = f"{max(np.divide((gigabytes, teraflops), ceilings)):.0%}" if all(ceilings) else ""
            print(
                f"| {format} | {tokens:,} | {read:.0f} | {seconds * 1e6:,.1f} | {gigabytes:,.0f} "
                f"| {teraflops:.3g} | {floor} | {kernel_times(device, calls)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
