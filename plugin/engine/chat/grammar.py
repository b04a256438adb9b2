"""Grammars for answers, in llguidance's Lark: https://github.com/guidance-ai/llguidance/blob/main/docs/syntax.md"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from pagedcl.engine.chat.dialect import Dialect, Reasoning
from pagedcl.engine.chat.options import ChatOptions
from pagedcl.engine.chat.tools import Tool

_LAYOUT = {
    # One line, since a model that may write any white space can write nothing else for ever.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # Otherwise a model that begins to write \u00f8 is made to finish it as a control character.
    "json_allow_general_unicode_escapes": True,
}
_ANY_TEXT = "/(?s:.*)/"
# llguidance's dates include the year 0 and every February 29, which no client can read.
_YEAR = r"(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_REAL_DATE = rf"^(?:{_YEAR}-(?:0[13-9]|1|02-[01]|02-2[0-8])|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"


def answer_grammar(
    options: ChatOptions, dialect: Dialect, markers: Mapping[str, int], in_reasoning: bool
) -> str:
    """Any reasoning, and then calls or an answer. `in_reasoning` says that the prompt has opened it."""
    grammar, choices = _Grammar(markers), []
    if tools := options.callable_tools:
        calls = grammar.calls(dialect, tools, options.parallel_tool_calls)
        allows_any_text = not (options.must_call or options.has_format)
        choices.append(grammar.text_or_calls(dialect, calls) if allows_any_text else calls)
    if options.has_format and not options.must_call:
        answer = regex_rule(options.regex) if options.regex else json_rule(options.json_schema or {})
        choices.append(f"{grammar.literal(dialect.answer)} {grammar.rule(answer)}")
    start = f"({' | '.join(choices)})"
    if dialect.reasoning and (in_reasoning or options.template_variables.get("enable_thinking") is not False):
        start = f"{grammar.reasoning(dialect.reasoning, in_reasoning)} {start}"
    return grammar.source(start)


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**_with_real_dates(schema), "x-guidance": _LAYOUT}, ensure_ascii=False)


def _with_real_dates(schema: Any, depth: int = 128) -> Any:
    """Adds `_REAL_DATE` to each date, down to the depth at which llguidance refuses a schema."""
    if isinstance(schema, list) and depth:
        return [_with_real_dates(each, depth - 1) for each in schema]
    if not isinstance(schema, dict) or not depth:
        return schema
    pattern = {"pattern": _REAL_DATE} if schema.get("format") in ("date", "date-time") else {}
    return pattern | {
        key: value if key in ("const", "enum") else _with_real_dates(value, depth - 1)
        for key, value in schema.items()
    }


def regex_rule(pattern: str) -> str:
    """As in Python with `re.ASCII`: \\d, \\w and \\s match no other script."""
    return f"/{regex_to_lark(pattern, 'dws')}/"


class _Grammar:
    """Each method defines a rule and returns its name. `markers` are the tokens that no text can hold."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        return " ".join(f"<[{self._markers[p]}]>" if p in self._markers else json.dumps(p) for p in parts)

    def reasoning(self, marks: Reasoning, is_open: bool) -> str:
        """Any text up to its end. Unless the prompt has opened it, the model may leave it out."""
        if marks.close in self._markers:
            rest = f"{self._text_without(marks.close)} {self.literal(marks.close)}"
        else:
            rest = self.rule(f"{_ANY_TEXT} {json.dumps(marks.close)}", "[lazy]")
        rest += " " + self.literal(marks.then)
        return self.rule(rest if is_open else f"({self.literal(marks.open)} {rest})?")

    def calls(self, dialect: Dialect, tools: Sequence[Tool], parallel: bool) -> str:
        before, middle, after = dialect.call_parts
        each = [
            f"{self.literal(before + tool.name + middle)} {self.rule(json_rule(tool.arguments_schema))}"
            for tool in tools
        ]
        call = self.rule(f"({' | '.join(each)}) {self.literal(after)}")
        if dialect.between is None or not parallel:
            return call
        return self.rule(f"{call} ({self.literal(dialect.between)} {call})*")

    def text_or_calls(self, dialect: Dialect, calls: str) -> str:
        """Calls may follow text if a token opens them: in plain text, there is no telling where it ends."""
        before = dialect.call_parts[0]
        opener = self._marker.match(before)
        text = self._text_without(opener[0] if opener else before)
        return self.rule(f"{calls} | {self.literal(dialect.answer)} {text} {f'{calls}?' if opener else ''}")

    def _text_without(self, string: str) -> str:
        name = f"TEXT{len(self._lines)}"
        self._lines.append(f"{name}: /(?s:.+)/ & ~({_ANY_TEXT} {json.dumps(string)} {_ANY_TEXT})")
        return f"{name}?"
