"""A model's chat template: a program that came with a download, and so runs in a sandbox with limits."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pagedcl.errors import InputError, ModelError

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]  # what else a template reads: `tools`, `enable_thinking`, ...

# The most steps of loops and calls in one rendering, and the longest text in it:
_BASE_LIMIT = 2**20
_LIMIT_PER_CHARACTER = 32  # and this many more for each character of the conversation


class ChatTemplate:
    """Offers a template the names that transformers does, and no others."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if not source.strip():
            raise ModelError("the model's chat template is empty or missing, or none is named 'default'")
        self.source, self._special_tokens = source, special_tokens
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        sandbox.filters |= {"tojson": _to_json, "_counted": _counted, "_bounded": _bounded}
        sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        sandbox.globals["raise_exception"] = _refuse_conversation
        try:
            self._template = sandbox.from_string(_with_limits(sandbox.parse(source)))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the model's chat template is not valid: {error}") from error

    def render(
        self, messages: Messages, variables: Variables | None = None, add_generation_prompt: bool = True
    ) -> str:
        budget = _Budget(_BASE_LIMIT + _LIMIT_PER_CHARACTER * len(f"{messages}{variables or ''}"))
        names = {"tools": None, "documents": None, **self._special_tokens, **(variables or {})}
        names |= {"messages": messages, "add_generation_prompt": add_generation_prompt, "_budget": budget}
        parts, length = [], 0
        try:
            for part in self._template.generate(names):
                parts.append(part)
                budget.check_length(length := length + len(part))
        except InputError:
            raise
        except Exception as error:  # a template can fail as any other program can
            if variables:
                given = " and ".join(variables)
                raise InputError(
                    f"the model's chat template failed with the given {given}: {error}"
                ) from error
            raise ModelError(f"the model's chat template failed: {error}") from error
        return "".join(parts)


class _Budget:
    def __init__(self, limit: int) -> None:
        self._limit, self._steps = limit, 0

    def step(self) -> None:
        self._steps += 1
        if self._steps > self._limit:
            raise OverflowError(f"it takes more than {self._limit:,} steps")

    def check_length(self, length: float) -> None:
        if length > self._limit:
            raise OverflowError(f"it makes a value longer than {self._limit:,}")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        context["_budget"].step()
        return _bounded(context, super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            context["_budget"].check_length(_length(left) * right)
        elif operator == "*":
            for value, times in (left, right), (right, left):
                if isinstance(value, Sized) and isinstance(times, int):
                    context["_budget"].check_length(len(value) * times)
        return _bounded(context, super().call_binop(context, operator, left, right))


def _with_limits(template: nodes.Template) -> nodes.Template:
    """Adds the checks for which the sandbox has no hook: on loops, and on what is assigned."""

    def through(name: str, value: Any) -> nodes.Filter:
        return nodes.Filter(
            value, name, [], [], None, None, lineno=value.lineno, environment=value.environment
        )

    for loop in list(template.find_all(nodes.For)):
        loop.iter = through("_counted", loop.iter)
    for assignment in list(template.find_all(nodes.Assign)):
        assignment.node = through("_bounded", assignment.node)
    return template


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = context["_budget"]
    for item in items:
        budget.step()
        yield item


@jinja2.pass_context
def _bounded(context: Context, value: Any) -> Any:
    context["_budget"].check_length(_length(value))
    return value


def _length(value: Any) -> int:
    if isinstance(value, int):
        return value.bit_length()
    return len(value) if isinstance(value, str | list | tuple) else 0


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse_conversation(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {message}")
