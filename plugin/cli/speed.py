"""Measuring an `LLM` as its callers see it: through `generate`, with all the host's work included."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from pagedcl.engine.llm import LLM
from pagedcl.engine.memory import SLOTS_WITH_SNAPSHOTS
from pagedcl.errors import CapacityError


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    """After one run that is not timed, in which kernels are compiled and bound."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """New ones at each call, which the prefix cache has not seen."""
    return np.random.default_rng().integers(llm.vocabulary, size=(count, length)).tolist()


def prefill_seconds(llm: LLM, tokens: int, repeats: int = 3) -> float:
    """The time from submitting a prompt to receiving its first token."""
    prompts = random_prompts(llm, repeats + 1, tokens)
    return median_seconds(lambda: llm.generate([prompts.pop()], 1, temperature=0), repeats)


def decode_tokens_per_second(
    llm: LLM, cached: int, new_tokens: int, batch: int = 1, repeats: int = 3, **sampling: Any
) -> float:
    """Of `batch` different sequences, each with `cached` tokens in the prefix cache. Greedy by default."""
    stats, length = llm.stats(), cached + new_tokens
    blocks = batch * (length // stats["block_size"] + 2)
    if blocks > stats["num_blocks"] or length > llm.context_limit:
        raise CapacityError(
            f"a batch of {batch}, {length:,} tokens long, needs {blocks:,} blocks; the cache has "
            f"{stats['num_blocks']:,}, and the model's context is {llm.context_limit:,} tokens"
        )
    if 0 < stats["num_slots"] < (slots := SLOTS_WITH_SNAPSHOTS * batch):
        raise CapacityError(
            f"a batch of {batch} needs {slots:,} state slots to stay cached; there are {stats['num_slots']:,}"
        )
    prompts = random_prompts(llm, batch, cached + 1)
    llm.generate(prompts, 1)

    def decode() -> None:
        options = {"temperature": 0, "repetition_penalty": 1, "stop": [], **sampling}
        llm.generate(prompts, new_tokens, ignore_eos=True, **options)

    return batch * new_tokens / median_seconds(decode, repeats)
