"""What `PagedAttention.plan` costs the host, checks and upload included: python -m benchmarks.planner"""

import timeit
from functools import partial

import numpy as np

import pagedcl


def microseconds(attention: pagedcl.PagedAttention, sequences: int, prefills: int) -> float:
    """Of a step whose sequences have up to 4,096 tokens; `prefills` of them bring 512 new ones."""
    rng = np.random.default_rng(0)
    new, seconds = np.where(np.arange(sequences) < prefills, 512, 1), []
    for _ in range(300):  # each is new, since the planner remembers parts of its last plans
        past = rng.integers(1, 4096, sequences, np.int32)
        block_begins = np.cumsum([0, *-(-(past + new) // 16)], dtype=np.int32)
        blocks = rng.permutation(block_begins[-1]).astype(np.int32)
        plan = partial(attention.plan, past, np.cumsum([0, *new], dtype=np.int32), blocks, block_begins)
        seconds.append(timeit.timeit(plan, attention.queue.finish, number=1))
    assert plan().tokens == new.sum()
    return float(np.median(seconds)) * 1e6


def main() -> None:
    attention = pagedcl.PagedAttention(32, 8, 128, 128)
    print(
        attention.device.caps.name,
        "\n\n| Step | 256 sequences, us | 2,560 | Growth |\n| --- | --- | --- | --- |",
    )
    for name, prefills in [("decode", 0), ("decode and one prefill", 1)]:
        few, many = (microseconds(attention, sequences, prefills) for sequences in (256, 2560))
        print(f"| {name} | {few:,.0f} | {many:,.0f} | {many / few:.1f} |")


if __name__ == "__main__":
    main()
