"""What choosing tokens costs, beside the greedy choice: python -m benchmarks.sampling

The device's time is what a call adds to a queue that is already busy, with its upload and its read-back. On a
processor it is simply the time of a call. Each row's token is checked against a sort in float64.
"""

import argparse
import statistics
import time

import numpy as np
import pyopencl as cl

import pagedcl
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Rows
from pagedcl.cl_kernels.sampling import Adjustments, Sampler, SamplingParams

CASES = {
    "greedy": SamplingParams(),
    "temperature": SamplingParams(temperature=0.8),
    "top-k 50": SamplingParams(temperature=0.8, top_k=50),
    "top-p 0.9": SamplingParams(temperature=0.8, top_p=0.9),
    "top-k and top-p": SamplingParams(temperature=0.8, top_k=50, top_p=0.9),
    "those and penalties": SamplingParams(temperature=0.8, top_k=50, top_p=0.9, repetition=1.000001),
    "those and a mask": SamplingParams(temperature=0.8, top_k=50, top_p=0.9, repetition=1.000001),
}
_SEEN_TOKENS = 2000
_CALLS = 6  # in a round; more uploads than that would wait for each other
_BALLAST_BYTES, _BALLAST_FILLS = 256 << 20, 64


def is_kept(logits: np.ndarray, params: SamplingParams, token: int) -> bool:
    if not params.temperature:
        return token == logits.argmax()
    kept = np.sort(logits.astype(np.float64))[::-1][: params.top_k or None]
    mass = np.exp((kept - kept[0]) / params.temperature)
    above = mass[kept > logits[token]].sum() / mass.sum()
    return logits[token] >= kept[-1] and above < params.top_p + 1e-5


def measure(device: Device, name: str, rows: int, vocabulary: int, rounds: int) -> tuple[float, float]:
    """The seconds that a call takes on the device, and on the host."""
    random, params = np.random.default_rng(0), CASES[name]
    logits = Rows(device.upload(random.standard_normal((rows, vocabulary), np.float32)), "f32", vocabulary)
    adjustments = {}
    if params.repetition != 1:
        seen = np.ones((min(_SEEN_TOKENS, vocabulary), 2), np.int32)
        seen[:, 0] = random.choice(vocabulary, len(seen), replace=False)
        mask = random.integers(2**32, size=-(-vocabulary // 32), dtype=np.uint32) if "mask" in name else None
        adjustments = dict.fromkeys(range(rows), Adjustments(seen, mask=mask))
    sampler = Sampler(device, vocabulary, rows)
    steps = [[params._replace(seed=row, draw=draw) for row in range(rows)] for draw in range(_CALLS)]
    if not params.temperature:
        steps = [[params] * rows] * _CALLS
    ballast = device.allocate(_BALLAST_BYTES)

    def timed(calls: list[list[SamplingParams]]) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(_BALLAST_FILLS if device.caps.is_gpu else 0):  # so that the host gets ahead
            cl.enqueue_fill_buffer(device.queue, ballast, np.uint32(0), 0, ballast.size)
        calling = time.perf_counter()
        for row_params in calls:
            sampler.sample(logits, row_params, adjustments)
        called = time.perf_counter()
        device.queue.finish()
        return time.perf_counter() - start, called - calling

    timed(steps)  # builds the kernels
    times = [(*timed(steps), timed([])[0]) for _ in range(rounds)]
    tokens = sampler.sample(logits, steps[0], adjustments).wait()["token"]
    adjusted = device.download(logits.buffer, (rows, vocabulary), np.float32)
    if not all(is_kept(row, params, token) for row, token in zip(adjusted, tokens, strict=True)):
        raise SystemExit(f"{name}: a token was drawn that the filters rule out")
    whole, host, idle = (statistics.median(each) / _CALLS for each in zip(*times, strict=True))
    return whole - idle, host


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(arguments)
    device = pagedcl.get_device(options.device)
    print(f"{device.caps.name}, a vocabulary of {options.vocabulary:,}\n")
    print("| Rows | Case | Device, us | More than greedy | Host, us |\n|---|---|---|---|---|")
    for rows in options.rows:
        times = {name: measure(device, name, rows, options.vocabulary, options.rounds) for name in CASES}
        for name, (whole, host) in times.items():
            extra = whole - times["greedy"][0]
            print(f"| {rows} | {name} | {1e6 * whole:,.0f} | {1e6 * extra:+,.0f} | {1e6 * host:,.0f} |")


if __name__ == "__main__":
    main()
