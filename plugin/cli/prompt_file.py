"""Prompts from files and from standard input."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from pagedcl.errors import InputError

_MARKS = {  # UTF-32's come first, since one begins as UTF-16's does
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    """The prompts by their line numbers. A .jsonl file has one JSON value a line, any other one prompt."""
    lines = {
        number: line.strip() for number, line in enumerate(read_text(name).split("\n"), 1) if line.strip()
    }
    if not lines:
        raise InputError(f"{name} holds no prompts")
    suffix = Path(name).suffix.lower()
    if suffix in (".json", ".csv", ".tsv"):
        raise InputError(f"{name}: prompts come one a line, in a text file or a .jsonl file, not in {suffix}")
    if suffix not in (".jsonl", ".ndjson"):
        return lines
    return {number: _parse(line, f"{name}, line {number}") for number, line in lines.items()}


def _parse(line: str, where: str) -> Any:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON: {getattr(error, 'msg', error)}") from error
    if isinstance(value, dict):
        value = value.get("prompt", value.get("messages"))
    if not isinstance(value, str | list) or not value:
        raise InputError(f'{where}: expected a string, or an object with "prompt" or "messages"')
    return value
