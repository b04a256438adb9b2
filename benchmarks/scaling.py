"""Whether time and memory grow faster than the job: python -m benchmarks.scaling

Each job of `scaling_jobs` runs at its usual size and at ten times that, in a new process each time. After a
warm-up, the process may take only so much more memory (RLIMIT_DATA). The memory that is reported is how far
its resident set rose at the peak. This needs Linux.
"""

import argparse
import gc
import multiprocessing
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.scaling_jobs import JOBS

MIB = 2**20


class Cost(NamedTuple):
    seconds: float
    memory: int
    is_right: bool


def status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def measure(name: str, size: int, cap: int) -> Cost:
    run = JOBS[name].prepare()
    run(1)
    gc.collect()
    limit = status_bytes("VmData") + cap
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    resident, start = status_bytes("VmRSS"), time.perf_counter()
    is_right = run(size)
    return Cost(time.perf_counter() - start, max(status_bytes("VmHWM") - resident, 0), is_right)


def measure_apart(name: str, size: int, cap: int) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, name, size, cap).result()


def row(name: str, size: int, cap: int) -> list[str]:
    head = [JOBS[name].title, f"{size:,}"]
    try:
        usual, tenfold = (measure_apart(name, each, cap) for each in (size, 10 * size))
    except Exception as error:  # at the cap, Python raises MemoryError and native code may abort
        return [*head, *[""] * 5, f"FAILED: {type(error).__name__}"]
    times = [f"{usual.seconds:.3f}", f"{tenfold.seconds:.3f}", f"{tenfold.seconds / usual.seconds:.1f}"]
    memory = [f"{cost.memory / MIB:.1f}" for cost in (usual, tenfold)]
    return [*head, *times, *memory, "right" if usual.is_right and tenfold.is_right else "WRONG"]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=JOBS, help="run this job, and no others")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the sizes by this")
    parser.add_argument("--cap", type=int, default=1024, metavar="MIB", help="of more memory (default: 1024)")
    options = parser.parse_args(arguments)
    print("| Job | Usual size | Seconds | At 10x | Growth | Peak MiB added | At 10x | Result |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    results = set()
    for name in options.only or JOBS:
        cells = row(name, max(JOBS[name].usual_size // options.shrink, 1), options.cap * MIB)
        print(f"| {' | '.join(cells)} |", flush=True)
        results.add(cells[-1])
    return int(results != {"right"})


if __name__ == "__main__":
    raise SystemExit(main())
