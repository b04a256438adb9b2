"""What choosing tokens costs, beside the greedy choice: python -m benchmarks.sampling

A time is that of one call among many that follow each other, with the upload and the read-back. It is the
longer of the host's and the device's. Each row's token is checked against a sort in float64.
"""

import argparse
import statistics
import time

import numpy as np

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


def is_kept(logits: np.ndarray, params: SamplingParams, token: int) -> bool:
    if not params.temperature:
        return token == logits.argmax()
    kept = np.sort(logits.astype(np.float64))[::-1][: params.top_k or None]
    mass = np.exp((kept - kept[0]) / params.temperature)
    above = mass[kept > logits[token]].sum() / mass.sum()
    return logits[token] >= kept[-1] and above < params.top_p + 1e-5


def measure(device: Device, name: str, rows: int, vocabulary: int, calls: int) -> tuple[float, float]:
    """The seconds of a call, and the host's share of them."""
    random, params = np.random.default_rng(0), CASES[name]
    logits = Rows(device.upload(random.standard_normal((rows, vocabulary), np.float32)), "f32", vocabulary)
    adjustments = {}
    if params.repetition != 1:
        seen = np.ones((min(_SEEN_TOKENS, vocabulary), 2), np.int32)
        seen[:, 0] = random.choice(vocabulary, len(seen), replace=False)
        mask = random.integers(2**32, size=-(-vocabulary // 32), dtype=np.uint32) if "mask" in name else None
        adjustments = dict.fromkeys(range(rows), Adjustments(seen, mask=mask))
    sampler = Sampler(device, vocabulary, rows)
    steps = [[params._replace(seed=row, draw=draw) for row in range(rows)] for draw in range(calls)]
    if not params.temperature:
        steps = [[params] * rows] * calls

    whole, host = [], []
    for _ in range(6):  # the first builds the kernels
        start, working = time.perf_counter(), time.thread_time()
        for row_params in steps:
            choices = sampler.sample(logits, row_params, adjustments)
        host.append(time.thread_time() - working)
        tokens = choices.wait()["token"]
        whole.append(time.perf_counter() - start)
    adjusted = device.download(logits.buffer, (rows, vocabulary), np.float32)
    if not all(is_kept(row, params, token) for row, token in zip(adjusted, tokens, strict=True)):
        raise SystemExit(f"{name}: a token was drawn that the filters rule out")
    return statistics.median(whole[1:]) / calls, statistics.median(host[1:]) / calls


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--calls", type=int, default=50)
    options = parser.parse_args(arguments)
    device = pagedcl.get_device(options.device)
    print(f"{device.caps.name}, a vocabulary of {options.vocabulary:,}\n")
    print("| Rows | Case | us | More than greedy | The host's thread, us |\n|---|---|---|---|---|")
    for rows in options.rows:
        times = {name: measure(device, name, rows, options.vocabulary, options.calls) for name in CASES}
        for name, (whole, host) in times.items():
            extra = whole - times["greedy"][0]
            print(f"| {rows} | {name} | {1e6 * whole:,.0f} | {1e6 * extra:+,.0f} | {1e6 * host:,.0f} |")


if __name__ == "__main__":
    main()
