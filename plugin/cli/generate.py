"""Answer a prompt, printing the text as it is generated, or answer a file of prompts in one batch."""

import argparse
import json
import sys
import time
from typing import Any

from pagedcl.cli import llm_arguments, terminal
from pagedcl.cli.prompt_file import read_prompts, read_text
from pagedcl.engine import LLM, Completion
from pagedcl.errors import CapacityError, InputError, ModelError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    llm_arguments.add_model_arguments(parser)
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the text to answer; - reads standard input"
    )
    parser.add_argument(
        "-f", "--prompts", metavar="FILE", help="one prompt a line, as text or .jsonl; prints JSON lines"
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    llm_arguments.add_sampling_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options = llm_arguments.sampling_options(arguments)
    if (arguments.prompt is None) == (arguments.prompts is None):
        raise InputError("after the MODEL, give either a PROMPT or --prompts FILE")
    if arguments.prompts is not None:
        prompts = read_prompts(arguments.prompts)
        _answer_all(llm_arguments.open_llm(arguments), prompts, arguments, options)
        return
    text = read_text("-").removesuffix("\n") if arguments.prompt == "-" else arguments.prompt
    if not text.strip():
        raise InputError("the prompt is empty")
    llm = llm_arguments.open_llm(arguments)
    terminal.print_answer(llm.stream(_templated(llm, text, arguments), **options))


def _templated(llm: LLM, prompt: Any, arguments: argparse.Namespace) -> Any:
    if not isinstance(prompt, str):
        return prompt
    if llm.tokenizer is None:
        raise ModelError(f"{arguments.model} has no tokenizer.json, so it cannot read text")
    if llm.tokenizer.chat_template and not arguments.raw:
        return [*llm_arguments.system_messages(arguments), {"role": "user", "content": prompt}]
    if arguments.system is not None:
        raise InputError("--system needs a chat template: the model has none, or --raw turns it off")
    return prompt


def _answer_all(
    llm: LLM, prompts: dict[int, Any], arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    """Print each answer once those before it are done, so that an interrupted run keeps what it has."""
    started, bar = time.perf_counter(), terminal.progress_bar()
    task = bar.add_task(f"Answering {len(prompts)} prompts", total=len(prompts))

    def count_finished(piece: Completion) -> None:
        if piece.finish_reason:
            bar.advance(task)

    answers = {}
    for line, prompt in prompts.items():
        try:
            [request] = llm.submit(_templated(llm, prompt, arguments), count_finished, **options)
        except (InputError, CapacityError) as error:
            raise InputError(f"{arguments.prompts}, line {line}: {error}") from error
        answers[line] = request.completion
    with bar:
        for line, answer in answers.items():
            while not answer.finish_reason:
                llm.step()
            if answer.error:
                raise answer.error
            record = {"prompt": prompts[line], "text": answer.text, "finish_reason": answer.finish_reason}
            print(json.dumps(record, ensure_ascii=sys.stdout.encoding.lower() != "utf-8"), flush=True)
    tokens, seconds = sum(len(answer.token_ids) for answer in answers.values()), time.perf_counter() - started
    print(f"[{len(answers)} prompts; {tokens} new tokens, {tokens / seconds:.1f} tokens/s]", file=sys.stderr)
