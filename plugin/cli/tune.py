"""Search for the fastest tilings of a model's layers on a device, and store them for every later run."""

import argparse
import time

from pagedcl.cl_kernels import Device
from pagedcl.cl_kernels.attention import PagedAttention
from pagedcl.cl_kernels.attention.kernel import attention_kernels
from pagedcl.cl_kernels.attention.tiling import AttentionProblem
from pagedcl.cl_kernels.experts.tiling import ExpertsProblem
from pagedcl.cl_kernels.linear.tiling import LinearProblem
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.tuning.search import Finding, Problem, tune
from pagedcl.cli import flags, llm_arguments, terminal
from pagedcl.cli.speed import random_prompts
from pagedcl.config import Config
from pagedcl.engine.options import checked_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder or hub id (default: two layers of Llama-3.2-1B's shape)",
    )
    flags.add_device(parser)
    flags.add_config(parser)
    parser.set_defaults(num_blocks=None, max_batched_tokens=None, cache_size=None, context_limit=None)
    parser.set_defaults(prompt_lookup=False, draft_model=None)
    parser.add_argument(
        "--seconds",
        type=float,
        default=120,
        metavar="N",
        help="start nothing new after this long (default: 120)",
    )
    parser.add_argument(
        "--prompt-tokens", type=int, default=512, metavar="N", help="the prompt to tune for (default: 512)"
    )


def run(arguments: argparse.Namespace) -> None:
    seconds = checked_number("seconds", arguments.seconds, float, 0)
    tokens = checked_number("prompt_tokens", arguments.prompt_tokens, int, 1)
    device, problems = (_of_model if arguments.model else _typical)(arguments, tokens)
    end = time.monotonic() + seconds
    device.tuning.save()  # an unwritable folder should fail now, not after the search
    print(f"{device.caps.name} ({device.backend.name})")
    with terminal.progress_bar() as bar:
        task = bar.add_task("Tuning", total=len(problems))
        for done, problem in enumerate(problems):
            now = time.monotonic()
            if done and now > end:
                print(f"{problem}: out of time")
                continue
            finding = tune(device, problem, now + (end - now) / (len(problems) - done))
            device.tuning.save()
            print(f"{problem}: {_describe(finding)}", flush=True)
            bar.advance(task)
    print(f"stored in {device.record('tuning').path}")


def _of_model(arguments: argparse.Namespace, tokens: int) -> tuple[Device, list[Problem]]:
    """The problems that a prompt and a decode step meet, those of decoding first."""
    llm = llm_arguments.open_llm(arguments)
    prompts = random_prompts(llm, 1, max(1, min(tokens, llm.context_limit - 2)))
    llm.generate(prompts, 2, temperature=0, ignore_eos=True)
    asked = llm.device.tuning.asked
    paged = [each for each in asked if isinstance(each, AttentionProblem) and each.geometry.block_size]
    layers = [each for each in asked if isinstance(each, ExpertsProblem | LinearProblem)]
    layers.sort(key=lambda each: each.tokens if isinstance(each, ExpertsProblem) else each.rows)
    return llm.device, [*paged, *layers]


def _typical(arguments: argparse.Namespace, tokens: int) -> tuple[Device, list[Problem]]:
    config = Config.parse(flags.config_of(arguments))
    device = config.open_device(arguments.device)
    dtype, kv_dtype = config.dtype(device), config.kv_dtype(device)
    geometry = PagedAttention(32, 8, 64, 64, dtype=dtype, kv_dtype=kv_dtype, device=device).geometry
    layers = [LinearProblem(PieceFormat("f16", dtype), 0, 2048, 16384, True, rows) for rows in (1, tokens)]
    return device, [*(kernel.problem for kernel in attention_kernels(device, geometry)), *layers]


def _describe(finding: Finding) -> str:
    changes = ", ".join(f"{name}={value}" for name, value in finding.changes.items())
    verdict = (
        f"{finding.speedup:.2f} times as fast with {changes}" if changes else "the built-in tiling stays"
    )
    return f"{verdict} ({finding.tried} tried{f', {finding.wrong} rejected' if finding.wrong else ''})"
