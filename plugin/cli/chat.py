"""Hold a conversation. /reset forgets it, /exit or Ctrl-D ends it, and Ctrl-C stops an answer."""

import argparse
import contextlib
import sys
from typing import Any

from pagedcl.cli import llm_arguments, terminal
from pagedcl.cli.escapes import tell
from pagedcl.engine import LLM
from pagedcl.errors import CapacityError, InputError, ModelError

Turns = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    llm_arguments.add_model_arguments(parser)
    llm_arguments.add_sampling_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options = llm_arguments.sampling_options(arguments)
    llm = llm_arguments.open_llm(arguments)
    if llm.tokenizer is None or llm.tokenizer.chat_template is None:
        raise ModelError(f"{arguments.model} has no chat template; `pagedcl generate` can continue a text")
    system = llm_arguments.system_messages(arguments.system)
    llm.render([*system, {"role": "user", "content": "Hello"}])  # a template may refuse a system message
    options = llm_arguments.with_answer_length(options, llm)
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        print(__doc__, file=sys.stderr)
    turns: Turns = []
    while (line := _ask("\n> " if interactive else "")) != "/exit":
        if line == "/reset":
            turns = []
        elif line:
            try:
                turns = _answer(llm, system, turns, line, options)
            except KeyboardInterrupt:
                print("\n[stopped; this turn is forgotten]", file=sys.stderr)
            except (CapacityError, InputError) as error:
                tell(f"[{error}]")


def _ask(prompt: str) -> str:
    try:
        return input(prompt).removeprefix("\ufeff").strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not {error.encoding}") from error


def _answer(llm: LLM, system: Turns, turns: Turns, question: str, options: dict[str, Any]) -> Turns:
    """The turns with one more exchange, less the oldest ones if there would be no room for its answer."""
    kept = [*turns, {"role": "user", "content": question}]
    room = llm.max_prompt_tokens - min(options["max_new_tokens"], llm.max_prompt_tokens // 4)
    while len(llm.encode(system + kept)) > room and len(kept) > 1:
        kept = kept[2:]
    deltas = llm.stream(system + kept, **options)
    if len(kept) <= len(turns):
        print("[the context is full, so the oldest turns are forgotten]", file=sys.stderr)
    return [*kept, {"role": "assistant", "content": terminal.print_answer(deltas)}]
