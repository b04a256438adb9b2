"""What the commands that run a model share: their options, and loading it with progress on stderr."""

import argparse
from typing import Any

from pagedcl.cli import flags
from pagedcl.cli.devices import portable_notice
from pagedcl.cli.escapes import tell
from pagedcl.cli.terminal import progress_bar
from pagedcl.engine import LLM, Options
from pagedcl.engine.chat.dialect import Dialect
from pagedcl.engine.chat.options import effort_variables

_ANSWER_TOKENS, _WITH_REASONING = 512, 8192
_SAMPLING = {
    "max_new_tokens": (
        int,
        f"the longest answer (default: {_ANSWER_TOKENS}, or {_WITH_REASONING} if it reasons)",
    ),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "draw from this many of the likeliest tokens"),
    "top_p": (float, "draw from the likeliest tokens whose probabilities add up to this"),
    "min_p": (float, "drop tokens below this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, discourages tokens that are already in the text"),
    "presence_penalty": (float, "subtracted from the logits of tokens that are already in the answer"),
    "frequency_penalty": (float, "the same, for each time they occur"),
    "seed": (int, "makes sampling repeatable"),
}
OPTIONS = (*_SAMPLING, "stop", "ignore_eos")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or hub id: an IR, ONNX or a checkpoint")
    group = parser.add_argument_group("device and memory")
    flags.add_device(group)
    flags.add_config(group)
    group.add_argument("--cache-size", metavar="SIZE", help="memory for the KV cache, such as 2GiB")
    group.add_argument("--num-blocks", type=int, metavar="N", help="the same, in blocks")
    group.add_argument("--max-batched-tokens", type=int, metavar="N", help="the most tokens in one step")
    group.add_argument("--context-limit", type=int, metavar="N", help="replaces the model's longest sequence")
    group = parser.add_argument_group("speculation (the same tokens, in fewer steps)")
    group.add_argument("--prompt-lookup", action="store_true", help="guess tokens from the text so far")
    group.add_argument(
        "--draft-model", metavar="MODEL", help="guess them with a small model of the same tokenizer"
    )


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--reasoning-effort", metavar="LEVEL", help="none turns thinking off; some models know low to high"
    )
    group = parser.add_argument_group("sampling (defaults come from the model's generation config)")
    for name, (kind, summary) in _SAMPLING.items():
        group.add_argument(flags.flag(name), type=kind, metavar="N", help=summary)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the model's end token")


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in OPTIONS}
    Options().updated(options)  # refuse a bad one before the model is loaded
    effort = arguments.reasoning_effort
    return options | {"template_variables": effort_variables(effort) if effort else None}


def with_answer_length(options: dict[str, Any], llm: LLM, is_chat: bool = True) -> dict[str, Any]:
    """Reasoning counts towards it, and would often leave no room for the answer."""
    if options["max_new_tokens"] is not None:
        return options
    tokenizer = llm.tokenizer
    reasons = is_chat and tokenizer and tokenizer.chat_template and Dialect.of(tokenizer).reasoning
    return options | {"max_new_tokens": _WITH_REASONING if reasons else _ANSWER_TOKENS}


def system_messages(text: str | None) -> list[dict[str, str]]:
    return [] if text is None else [{"role": "system", "content": text}]


def open_llm(arguments: argparse.Namespace, **settings: Any) -> LLM:
    bar = progress_bar()
    task = bar.add_task("Loading weights", total=None)

    def loaded(done: int, total: int) -> None:
        bar.start()  # not before, when the hub's client may be drawing its own bars
        bar.update(task, completed=done, total=total)

    try:
        llm = LLM(
            arguments.model,
            arguments.device,
            flags.config_of(arguments),
            arguments.num_blocks,
            arguments.max_batched_tokens,
            cache_bytes=arguments.cache_size,
            context_limit=arguments.context_limit,
            progress=loaded,
            prompt_lookup=arguments.prompt_lookup,
            draft_model=arguments.draft_model,
            **settings,
        )
    finally:
        bar.stop()
    if notice := portable_notice(llm.device.caps, llm.device.backend):
        tell(f"[{notice}]")
    return llm
