"""The recurrent kernels on one layer of Qwen3.5-4B and of Granite-4.0-H-Tiny, each checked against float64.

    python -m benchmarks.recurrent
    python -m benchmarks.recurrent --batch 8 --prefill 512

A time is that of a launch among others that are enqueued back to back, so it includes the gap between two.
GB/s counts each input, output and state once.
"""

import argparse
import time

import pagedcl
from pagedcl.cl_kernels.checks.recurrent_step import KnownLayer, RecurrentStep
from pagedcl.cl_kernels.checks.reference import TOLERANCE
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import replay

_SECONDS = 0.05  # of launches for each row


def layers(device: Device, divisor: int) -> dict[str, KnownLayer]:
    return {
        "convolution": KnownLayer.convolution(device, 8192 // divisor, 4),
        "delta rule": KnownLayer.delta_rule(device, 32 // divisor, 16 // divisor, 128, 128),
        "Mamba-2 scan": KnownLayer.selective_scan(device, 48 // divisor, 1, 64, 128),
    }


def seconds_a_step(step: RecurrentStep) -> float:
    def timed(count: int) -> float:
        started = time.perf_counter()
        replay(queue, step.launches * count)
        queue.finish()
        return (time.perf_counter() - started) / count

    queue = step.layer.device.queue
    return timed(min(1000, 1 + int(_SECONDS / timed(2))))


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a result is wrong."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--batch", type=int, default=64, help="sequences in the larger decode step")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the prompt")
    parser.add_argument("--divide-heads", type=int, choices=[1, 2, 4, 8, 16], default=1, metavar="N")
    options = parser.parse_args(argv)
    device = pagedcl.get_device(options.device)
    steps = {
        "decode 1": [(1, 1)],
        f"decode {options.batch}": [(1, 1)] * options.batch,
        f"prefill {options.prefill}": [(0, options.prefill)],
    }
    print(f"{device.caps.name}, {device.backend.name}\n{'':28}{'us':>12}{'GB/s':>9}{'error':>10}")
    right = True
    for kind, known in layers(device, options.divide_heads).items():
        for name, sequences in steps.items():
            step = RecurrentStep(known, sequences)
            out = step.run()
            error, seconds = step.error(out), seconds_a_step(step)
            states = sum(1 + bool(past) for past, _ in sequences) * known.layer.bytes_per_slot
            speed = (4 * len(out) * sum(known.layer.widths) + states) / seconds / 1e9
            verdict = "right" if error <= TOLERANCE["f32"] else "WRONG"
            right &= verdict == "right"
            print(
                f"{kind:14}{name:14}{1e6 * seconds:12,.1f}{speed:9,.0f}{error:10.1e}  {verdict}", flush=True
            )
    return 0 if right else 1


if __name__ == "__main__":
    raise SystemExit(main())
