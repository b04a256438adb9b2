"""The options that shape a prompt and its answer, where `Options` only chooses among tokens."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pagedcl.engine.chat.tools import Json, Tool, ToolChoice, checked_tools, plain_json
from pagedcl.errors import InputError
from pagedcl.loading.chat_encoder import require_unicode

_OURS_TO_SET = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatOptions:
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice("auto")  # noqa: RUF009 (a tuple)
    parallel_tool_calls: bool = True
    template_variables: Json = field(default_factory=dict)
    json_schema: Json | None = None  # {} is any JSON
    regex: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "ChatOptions":
        """None stands for the default."""
        if unknown := given.keys() - _CHECKS.keys():
            raise InputError(f"unknown option {min(unknown)!r}; the options are: {', '.join(_CHECKS)}")
        options = cls(**{name: _CHECKS[name](value) for name, value in given.items() if value is not None})
        if options.json_schema is not None and options.regex is not None:
            raise InputError("give json_schema or regex, not both")
        return options

    @cached_property
    def callable_tools(self) -> list[Tool]:
        return self.tool_choice.among(self.tools)

    @property
    def must_call(self) -> bool:
        return self.tool_choice.mode == "required"

    @property
    def has_format(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def restricts_calls(self) -> bool:
        """Whether a call that the model chooses to make must fit a schema, or avoid some of the tools."""
        tools = self.callable_tools
        return any(tool.strict for tool in tools) or 0 < len(tools) < len(self.tools)


def effort_variables(effort: str) -> Json:
    """The template variables for a reasoning effort. Most templates know only whether to think."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _parallel_tool_calls(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"parallel_tool_calls must be True or False, not {reprlib.repr(value)}")
    return value


def _template_variables(value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise InputError(f"template_variables must be a dict, not {type(value).__name__}")
    for name in value:
        if (
            not isinstance(name, str)
            or not re.fullmatch("[a-zA-Z][a-zA-Z0-9_]*", name)
            or name in _OURS_TO_SET
        ):
            raise InputError(f"{reprlib.repr(name)} cannot be set as a variable of the chat template")
    return plain_json(dict(value), "a variable of the chat template")


def _json_schema(value: Any) -> Json:
    if value is not True and not isinstance(value, Mapping):
        raise InputError(f"json_schema must be a dict, not {type(value).__name__}")
    return {} if value is True else plain_json(dict(value), "json_schema")


def _regex(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"regex must be a string that is not empty, not {reprlib.repr(value)}")
    require_unicode(value, "regex")
    if (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would take it for a backslash
        raise InputError("regex ends in the middle of an escape")
    return value


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "tools": checked_tools,
    "tool_choice": ToolChoice.parse,
    "parallel_tool_calls": _parallel_tool_calls,
    "template_variables": _template_variables,
    "json_schema": _json_schema,
    "regex": _regex,
}
CHAT_OPTIONS = tuple(_CHECKS)
