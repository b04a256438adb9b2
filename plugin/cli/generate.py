"""Answer a prompt, printing the text as it is generated, or answer a file of prompts in one batch."""

import argparse
import re
import sys
import time
from typing import Any

from pagedcl.cli import llm_arguments, terminal
from pagedcl.cli.escapes import json_line, tell
from pagedcl.cli.prompt_file import PromptLine, blaming_line, prompt_line, read_one_prompt, read_prompts
from pagedcl.engine import LLM, Completion
from pagedcl.errors import InputError, ModelError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    llm_arguments.add_model_arguments(parser)
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the text to answer; - reads standard input"
    )
    parser.add_argument(
        "-f", "--prompts", metavar="FILE", help="one prompt a line, as text or JSON; prints JSON lines"
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    llm_arguments.add_sampling_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options = llm_arguments.sampling_options(arguments)
    if (arguments.prompt is None) == (arguments.prompts is None):
        raise InputError("after the MODEL, give either a PROMPT or --prompts FILE")
    if arguments.prompts is not None:
        lines = {}
        for number, value in read_prompts(arguments.prompts).items():
            with blaming_line(arguments.prompts, number):
                lines[number] = prompt_line(value)
    else:
        text = read_one_prompt() if arguments.prompt == "-" else arguments.prompt
        if not text.strip():
            raise InputError("the prompt is empty")
    llm = llm_arguments.open_llm(arguments)
    if llm.tokenizer and llm.tokenizer.chat_template is None and not arguments.raw and sys.stderr.isatty():
        tell("[the model has no chat template, so text is continued as it stands]")
    options = llm_arguments.with_answer_length(options, llm, is_chat=not arguments.raw)
    if arguments.prompts is not None:
        _answer_all(llm, lines, arguments, options)
    else:
        terminal.print_answer(llm.stream(_templated(llm, prompt_line(text), arguments), **options))


def _templated(llm: LLM, line: PromptLine, arguments: argparse.Namespace) -> Any:
    """The prompt as the model should get it, with all that the line and the flags say."""
    prompt, tokenizer = line.prompt, llm.tokenizer
    if line.system is not None and arguments.system is not None:
        raise InputError("the line has a system message of its own, so --system cannot apply")
    system = arguments.system if line.system is None else line.system
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ModelError(f"{arguments.model} has no tokenizer.json, so it cannot read text")
        if tokenizer.chat_template is not None and not arguments.raw:
            prompt = [{"role": "user", "content": prompt}]
    if not all(isinstance(item, dict) for item in prompt):
        if system is not None or arguments.reasoning_effort:
            flag = "--reasoning-effort" if system is None else "--system"
            raise InputError(f"{flag} needs a chat template, and text or messages, without --raw")
        return prompt
    if arguments.raw:
        raise InputError("messages need the chat template, which --raw turns off")
    if system is not None and any(message.get("role") == "system" for message in prompt):
        raise InputError("the line has a system message of its own, so another cannot apply")
    if tokenizer and tokenizer.chat_template:  # without one, the engine refuses messages
        _require_fields_used(prompt, tokenizer.chat_template)
    return [*llm_arguments.system_messages(system), *prompt]


def _require_fields_used(messages: list[dict[str, Any]], template: str) -> None:
    """A template passes over fields that it does not know."""
    given = {name for message in messages for name, value in message.items() if value}
    for name in sorted(given - {"role", "content", "tool_call_id"}):
        if not re.search(rf"\b{re.escape(name)}\b", template):
            raise InputError(f"the model's chat template has no use for a message's {name!r}")


def _answer_all(
    llm: LLM, lines: dict[int, PromptLine], arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    """Print each answer once those before it are done, so that an interrupted run keeps what it has."""
    started, bar = time.perf_counter(), terminal.progress_bar()
    task = bar.add_task(f"Answering {len(lines)} prompts", total=len(lines))

    def count_finished(delta: Completion) -> None:
        if delta.finish_reason:
            bar.advance(task)

    answers = {}
    for number, line in lines.items():
        with blaming_line(arguments.prompts, number):
            [request] = llm.submit(_templated(llm, line, arguments), count_finished, **options | line.options)
        answers[number] = request.completion
    with bar:
        for line, answer in zip(lines.values(), answers.values(), strict=True):
            while not answer.finish_reason:
                llm.step()
            if answer.error:
                raise answer.error
            record = {"prompt": line.prompt, "text": answer.text, "finish_reason": answer.finish_reason}
            record |= {"reasoning": answer.reasoning} if answer.reasoning else {}
            print(json_line(line.labels | record), flush=True)
    tokens, seconds = sum(len(answer.token_ids) for answer in answers.values()), time.perf_counter() - started
    print(f"[{len(answers)} prompts; {tokens} new tokens, {tokens / seconds:.1f} tokens/s]", file=sys.stderr)
