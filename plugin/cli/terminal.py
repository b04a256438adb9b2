"""Progress and answers, as the commands show them."""

import sys
import time
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from pagedcl.cli.escapes import escaped
from pagedcl.engine import Completion


def progress_bar() -> Progress:
    """A bar on stderr that disappears when it stops, and draws nothing unless that is a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # a terminal shows both streams, so print above the bar
        disable=not console.is_terminal,
    )


def print_answer(deltas: Iterable[Completion]) -> str:
    """Print one answer as it arrives, then its speed on stderr. Returns its text."""
    started, deltas = time.perf_counter(), iter(deltas)
    with progress_bar() as bar:
        bar.add_task("Reading the prompt (a first run also compiles kernels)", total=None)
        answer = next(deltas)
    first = time.perf_counter()
    _print_delta(answer, Completion())
    for delta in deltas:
        _print_delta(delta, answer)
        answer.extend(delta)
    print(flush=True)
    count = len(answer.token_ids)
    report = f"{answer.prompt_tokens} prompt tokens in {first - started:.2f} s; {count} new"
    if count > 1:
        report += f", {(count - 1) / (time.perf_counter() - first):.1f} tokens/s"
    if answer.finish_reason == "length":
        report += "; cut off at the length limit"
    print(f"[{report}]", file=sys.stderr)
    return answer.text


def _print_delta(delta: Completion, before: Completion) -> None:
    """Reasoning goes to stderr, so that a pipe gets only the answer."""
    _print_piece(delta.reasoning, sys.stderr)
    if delta.text and not before.text and (before.reasoning or delta.reasoning):
        _print_piece("\n\n", sys.stderr)
    _print_piece(delta.text, sys.stdout)


def _print_piece(text: str, file: TextIO) -> None:
    """A file or a pipe gets the text as the model wrote it."""
    print(escaped(text.replace("\r", "")) if file.isatty() else text, end="", file=file, flush=True)


def prefill_line(tokens: int, seconds: float) -> str:
    return f"prefill  {tokens / seconds:,.1f} tokens/s ({tokens} tokens in {1000 * seconds:,.1f} ms)"
