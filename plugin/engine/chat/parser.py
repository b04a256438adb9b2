"""Sorting an answer into text, reasoning and tool calls while it arrives.

transformers' `ResponseParser` finds the regions, from a response template. This adds what a stream needs:
text that is final once it is given out, and nothing lost where a call cannot be read.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from pagedcl.engine.chat.tools import Json, checked_call

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # what templates call it
_CALLS = "tool_calls"
# No text holds a surrogate. This one breaks up the name of a special token where the model only spells it.
_BREAK = "\ud800"


@cache
def chat_parsing() -> Any:
    """transformers' module, or None before its release 5.15. It takes a second or two to import."""
    logger = logging.getLogger("transformers")
    logger.addFilter(without_advice := lambda record: "PyTorch" not in record.getMessage())
    try:
        return import_module("transformers.utils.chat_parsing")
    except ImportError:
        return None
    finally:
        logger.removeFilter(without_advice)


class AnswerParser:
    """`read` returns the text, and `take` the rest. A deep copy goes on by itself.

    `prefix` is the prompt, or the end of it that belongs to the answer. Unless the text is `verbatim`, it
    loses the white space next to reasoning and calls. dialects.toml explains `not_json`.
    """

    def __init__(
        self,
        template: Mapping[str, Any],
        prefix: str,
        special_tokens: Collection[str],
        tools: list[Json] | None = None,
        *,
        not_json: str = "",
        verbatim: bool = False,
        most_calls: int | None = None,
    ) -> None:
        self._template = chat_parsing().response_templates.load_response_template(template)
        self._regions = chat_parsing().ResponseParser(self._template, prefix=prefix, tools=tools)
        self._not_json = not_json
        spelled_out = f"{template}{not_json}".replace("\\", "")
        self._markers = tuple(name for name in special_tokens if name in spelled_out)
        self._hidden = re.compile("|".join(map(re.escape, [*self._markers, _BREAK])))
        self._verbatim, self._calls_left = verbatim, most_calls
        self._recent = ""  # the end of what was spelled since the last special token
        self._unsorted = ""  # what was read and has not been given out
        self._in_call = False
        self._text, self._reasoning = _Trimmed(), _Trimmed()
        self._new_reasoning = ""
        self._new_calls: list[Json] = []

    @property
    def has_all_calls(self) -> bool:
        return self._calls_left == 0

    def read(self, text: str) -> str:
        if self._markers:
            text = "".join(map(self._broken_up, text))
        return self._feed(text)

    def read_special(self, name: str) -> str:
        self._recent = ""
        return self._feed(name) if name in self._markers else ""

    def finish(self, is_whole: bool) -> str:
        """A call that was cut off is no call, even if its first part could be read as one."""
        if self._regions is None:
            return self._text.rest()
        if self._in_call and not is_whole:
            return self._give_up() + self._text.rest()
        return self._sort(lambda: self._regions.finalize()[1]) + self._text.rest()

    def take(self) -> tuple[str, list[Json]]:
        """The reasoning and the calls that are new."""
        taken = self._new_reasoning, self._new_calls
        self._new_reasoning, self._new_calls = "", []
        return taken

    def _broken_up(self, character: str) -> str:
        self._recent = self._recent[-64:] + character
        return _BREAK + character if self._recent.endswith(self._markers) else character

    def _feed(self, text: str) -> str:
        if self._regions is None:
            return self._text.add(self._hidden.sub("", text))
        self._unsorted += text
        return self._sort(lambda: self._regions.feed(text))

    def _sort(self, events: Callable[[], list[Json]]) -> str:
        text = ""
        try:
            for event in events():
                text += "" if self.has_all_calls else self._handle(event)
        except (ValueError, KeyError, RecursionError):  # the model wrote a call wrongly
            text += self._give_up()
        return text

    def _handle(self, event: Json) -> str:
        kind, field = event["type"], event["field"]
        if kind == "region_chunk" and field != _CALLS:
            self._unsorted = self._unsorted.partition(event["text"])[2]
            shown = self._hidden.sub("", event["text"])
            if field not in REASONING_KEYS:
                return self._text.add(shown)
            self._new_reasoning += self._reasoning.add(shown)
        elif kind == "region_open":
            self._in_call = field == _CALLS
            if field in REASONING_KEYS:
                self._reasoning.separate()
        elif kind == "region_close" and field in (_CALLS, *REASONING_KEYS):
            if field == _CALLS:
                self._add_calls(event["value"])
            close = self._template.fields[field].close_re
            found = close and close.search(self._unsorted)
            self._in_call, self._unsorted = False, self._unsorted[found.end() :] if found else ""
            if field == _CALLS or not self._verbatim:
                self._text.separate()
        return ""

    def _add_calls(self, value: Any) -> None:
        calls = [self._checked(each) for each in (value if isinstance(value, list) else [value])]
        calls = calls[: self._calls_left]
        self._new_calls += [{"id": f"call_{secrets.token_hex(12)}"} | call for call in calls]
        if self._calls_left is not None:
            self._calls_left -= len(calls)

    def _checked(self, call: Any) -> Json:
        function = call.get("function") if self._not_json and isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            function["arguments"] = json.loads(re.sub(self._not_json, _in_json, text))
        return checked_call(_mended(call))

    def _give_up(self) -> str:
        """From here on, everything is text."""
        self._regions = None
        return self._feed(self._unsorted)


class _Trimmed:
    """A text in pieces. It holds back white space, which is dropped where the text is interrupted."""

    def __init__(self) -> None:
        self._space = ""
        self._is_begun = self._is_interrupted = False

    def add(self, piece: str) -> str:
        if not piece.strip():
            self._space += piece
            return ""
        text = self._space + piece
        if self._is_interrupted:
            text = "\n" * self._is_begun + text.lstrip()
        shown = text.rstrip()
        self._space, self._is_begun, self._is_interrupted = text[len(shown) :], True, False
        return shown

    def separate(self) -> None:
        self._is_interrupted = True

    def rest(self) -> str:
        return "" if self._is_interrupted else self._space


def _in_json(found: re.Match[str]) -> str:
    """What a match of `not_json` is in JSON."""
    if found.lastgroup is None:
        return found[0]
    return json.dumps(None if found.lastgroup == "null" else found[found.lastgroup], ensure_ascii=False)


def _mended(value: Any) -> Any:
    """Without any `_BREAK`."""
    if isinstance(value, dict):
        return {_mended(key): _mended(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_mended, value))
    return value.replace(_BREAK, "") if isinstance(value, str) else value
