"""Showing text from a model or a file on a terminal, which would obey the control characters in it."""

import json
import re
import sys
from typing import Any

# Every escape sequence begins with one of these, so text can be made safe delta by delta.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def escaped(text: str) -> str:
    """The text with its control characters spelled out, except for tabs and line feeds."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def json_line(value: Any) -> str:
    """JSON for standard output, with even the control characters escaped that JSON allows."""
    text = json.dumps(value, ensure_ascii=sys.stdout.encoding.lower() != "utf-8")
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def tell(message: str) -> None:
    """Print a line on standard error."""
    print(escaped(message), file=sys.stderr)
