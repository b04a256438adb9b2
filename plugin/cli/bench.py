"""Measure how fast a model reads a prompt (prefill) and generates tokens (decode).

On a GPU, OpenVINO's own GPU plugin is measured too, where it works.
"""

import argparse
import gc

from pagedcl.cli import flags, gpu_plugin, llm_arguments
from pagedcl.cli.speed import decode_tokens_per_second, prefill_seconds
from pagedcl.cli.terminal import prefill_line
from pagedcl.engine.memory import SLOTS_WITH_SNAPSHOTS, describe_size
from pagedcl.engine.options import checked_number
from pagedcl.errors import CapacityError
from pagedcl.runtime.paged_runner import BLOCK_SIZE

_COUNTS = {
    "prompt_tokens": (512, "the length of each prompt"),
    "new_tokens": (32, "tokens to generate after it"),
    "batch": (1, "sequences to decode together"),
    "repeats": (3, "timed runs, of which the median is reported"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    llm_arguments.add_model_arguments(parser)
    for name, (default, summary) in _COUNTS.items():
        parser.add_argument(
            flags.flag(name), type=int, default=default, metavar="N", help=f"{summary} (default: {default})"
        )


def run(arguments: argparse.Namespace) -> None:
    tokens, new_tokens, batch, repeats = (
        checked_number(name, getattr(arguments, name), int, 1) for name in _COUNTS
    )
    if arguments.num_blocks is None and arguments.cache_size is None:  # the default may not hold the batch
        arguments.num_blocks = (batch + 1) * ((tokens + new_tokens) // BLOCK_SIZE + 2)
    llm = llm_arguments.open_llm(arguments, max_sequences=batch, num_slots=SLOTS_WITH_SNAPSHOTS * batch)
    if tokens + new_tokens > llm.context_limit:
        raise CapacityError(
            f"--prompt-tokens and --new-tokens add up to {tokens + new_tokens:,}; "
            f"the model's context is {llm.context_limit:,}"
        )
    print(f"device   {llm.device.caps.name} ({llm.device.backend.name})")
    print(f"weights  {describe_size(llm.stats()['weight_bytes'])}", flush=True)
    print(prefill_line(tokens, prefill_seconds(llm, tokens, repeats)), flush=True)
    rate = decode_tokens_per_second(llm, tokens, new_tokens, batch, repeats)
    print(f"decode   {rate:,.1f} tokens/s (batch {batch}, {tokens} tokens cached)", flush=True)
    caps = llm.device.caps
    del llm  # the plugin needs the memory
    if caps.is_gpu:
        gc.collect()
        counts = (tokens, new_tokens, batch, repeats)
        for line in gpu_plugin.compare(arguments.model, caps.name, arguments.precision, *counts):
            print(line, flush=True)
