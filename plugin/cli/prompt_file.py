"""Prompts from files and from standard input."""

import codecs
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pagedcl.cli.llm_arguments import OPTIONS
from pagedcl.engine import Options
from pagedcl.errors import CapacityError, InputError
from pagedcl.loading.formats.files import whole

_MARKS = {  # UTF-32's come first, since one begins as UTF-16's does
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The start of a line that is meant as JSON, even in a damaged or indented file.
_RECORD = re.compile(r'(\[\s*)?(\{.*)?"(prompt|messages|role)"\s*:')
_LABELS = ("id", "custom_id", "metadata")


class PromptLine(NamedTuple):
    prompt: Any
    system: str | None
    options: dict[str, Any]  # replace the command's
    labels: dict[str, Any]  # are copied to the answer


def read_text(name: str) -> str:
    """A file in UTF-8, or in what its byte order mark says, with plain newlines. "-" is standard input."""
    content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    encoding = next((each for mark, each in _MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this is not {encoding.upper()}; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes; save it as UTF-8 text")
    # Files that were joined have a mark at the start of each part, and DOS ends one with Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).removesuffix("\x1a")


def read_prompts(name: str) -> dict[int, Any]:
    """The lines that are not blank, by their numbers: as text, or as values if they are JSON lines."""
    lines = _numbered_lines(read_text(name))
    if not lines:
        raise InputError(f"{name} holds no prompts")
    suffix = Path(name).suffix.lower()
    if suffix in (".json", ".csv", ".tsv"):
        raise InputError(f"{name}: prompts come one a line, in a text file or a .jsonl file, not in {suffix}")
    # Standard input and pipes have no suffix to go by.
    is_json = suffix in (".jsonl", ".ndjson") or (not suffix and all(map(_is_json, lines.values())))
    if not is_json and not any(map(_RECORD.match, lines.values())):
        return lines
    values = {}
    for number, line in lines.items():
        with blaming_line(name, number):
            values[number] = _parse(line)
    return values


@contextmanager
def blaming_line(name: str, number: int) -> Iterator[None]:
    try:
        yield
    except (InputError, CapacityError) as error:
        raise InputError(f"{name}, line {number}: {error}") from error


def read_one_prompt() -> str:
    """All of standard input."""
    text = read_text("-").removesuffix("\n")
    lines = _numbered_lines(text).values()
    if lines and all(_RECORD.match(line) and _is_json(line) for line in lines):
        raise InputError("standard input holds JSON lines; read them with `--prompts -`")
    return text


def prompt_line(value: Any) -> PromptLine:
    """What one value from `read_prompts` asks for."""
    fields = value if isinstance(value, dict) else {"prompt": value}
    fields = {name: field for name, field in fields.items() if field is not None}
    prompt = _one_of(fields, "prompt", "messages")
    if not isinstance(prompt, str | list) or not prompt:
        raise InputError('expected a string, or an object with "prompt" or "messages"')
    labels = {name: fields.pop(name) for name in _LABELS if name in fields}
    system = fields.pop("system", None)
    if not isinstance(system, str | None):
        raise InputError(f'"system" must be a string, not {system!r}')
    fields["max_new_tokens"] = _one_of(fields, "max_new_tokens", "max_tokens", "max_completion_tokens")
    if unknown := [name for name in fields if name not in OPTIONS]:
        known = ", ".join(["prompt", "messages", "system", *_LABELS, "max_tokens", *OPTIONS])
        raise InputError(f"{unknown[0]!r} would not be used; the fields of a line are: {known}")
    options = {name: whole(field) for name, field in fields.items() if field is not None}
    Options().updated(options)
    return PromptLine(prompt, system, options, labels)


def _one_of(fields: dict[str, Any], *names: str) -> Any:
    """Takes out a field that has several names."""
    given = [name for name in names if name in fields]
    if len(given) > 1:
        raise InputError(f'give "{given[0]}" or "{given[1]}", not both')
    return fields.pop(given[0]) if given else None


def _numbered_lines(text: str) -> dict[int, str]:
    return {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), str | list | dict)
    except (ValueError, RecursionError):
        return False


def _parse(line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {getattr(error, 'msg', error)}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} is given twice")
    return fields
