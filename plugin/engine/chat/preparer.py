"""From a prompt and its `ChatOptions` to tokens, a grammar for the answer, and a parser for it."""

import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pagedcl.engine.chat import conversation
from pagedcl.engine.chat.dialect import Dialect, Fields
from pagedcl.engine.chat.options import ChatOptions
from pagedcl.engine.chat.parser import AnswerParser, chat_parsing
from pagedcl.engine.chat.tools import Json, Tool
from pagedcl.errors import Error, InputError, ModelError
from pagedcl.loading import Tokenizer
from pagedcl.loading.chat_template import Messages

if TYPE_CHECKING:
    from pagedcl.engine.chat.constraint import Constraint, Vocabulary

_END_OF_PROMPT = 64  # tokens, which hold whatever a template writes to begin an answer
_TOO_OLD = "needs transformers 5.15 or later: pip install --upgrade transformers"


@dataclass(frozen=True)
class Prepared:
    """A prompt that is ready to run, any number of times: each sample gets copies of the last two."""

    tokens: list[int]
    constraint: "Constraint | None" = None
    parser: AnswerParser | None = None


class Preparer:
    """Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer, self._size, self._eos_token_ids = tokenizer, vocabulary, eos_token_ids

    def warm_up(self) -> None:
        """Do what would take a first request seconds. A model that cannot have it says so to that request."""
        with suppress(Error):
            self.vocabulary  # noqa: B018 (made at first use)
            if self._own_template or self._dialect.is_known or self._dialect.reasoning:
                chat_parsing()

    def conversation(self, messages: Messages, options: ChatOptions) -> tuple[Messages, Json]:
        """The messages and variables for the chat template."""
        dialect, variables = self._dialect, options.variables
        template = self._tokenizer.chat_template or ""
        messages = conversation.for_template(messages, template, dialect.is_known and dialect.between is None)
        callable = options.tool_choice.among(options.tools)
        is_required = options.tool_choice.mode == "required"
        if options.tools and not self._takes_tools:
            del variables["tools"]
            if is_required:
                messages = conversation.with_tools_described(messages, callable)
        if callable and not is_required and not (self._takes_tools and (dialect.is_known or self._own_calls)):
            why = "writes calls in a way that pagedcl cannot read" if self._takes_tools else "takes no tools"
            raise InputError(
                f"tools are not supported for this model, whose chat template {why}, "
                "unless tool_choice requires a call"
            )
        return messages, variables

    def for_text(self, tokens: list[int], options: ChatOptions) -> Prepared:
        """For a prompt that is no conversation."""
        if options.variables or options.tool_choice.among(options.tools):
            raise InputError("tools and template_variables need a prompt that is a list of messages")
        return Prepared(tokens, self._constraint(options, Dialect({}, ""), False, []))

    def for_conversation(self, tokens: list[int], options: ChatOptions) -> Prepared:
        dialect, tools = self._dialect, options.tool_choice.among(options.tools)
        prefix = ""
        if reasoning := dialect.reasoning:
            end = self._tokenizer.decode(tokens[-_END_OF_PROMPT:], skip_special_tokens=False).rstrip()
            if end.endswith(reasoning.open.rstrip()):
                prefix = reasoning.open
            elif end.endswith(reasoning.close):
                dialect = dialect.without_reasoning()
        constraint = self._constraint(options, dialect, bool(prefix), tools)
        if self._own_template and not constraint:
            template = self._own_template
            prefix = self._tokenizer.decode(tokens, skip_special_tokens=False)
        else:
            fields = dialect.constrained_fields if constraint else dialect.fields
            template = {"start_anchor_pattern": r"\A", "fields": fields}
        return Prepared(tokens, constraint, self._parser(template, prefix, tools, options))

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from pagedcl.engine.chat.constraint import Vocabulary

        return Vocabulary(self._tokenizer, self._size, self._eos_token_ids, self._markers.values())

    def _constraint(
        self, options: ChatOptions, dialect: Dialect, is_reasoning: bool, tools: list[Tool]
    ) -> "Constraint | None":
        is_required = options.tool_choice.mode == "required"
        has_format = options.json_schema is not None or options.regex is not None
        is_strict = dialect.is_known and any(tool.strict for tool in tools)
        if not (is_required or has_format or is_strict):
            return None
        from pagedcl.engine.chat.grammar import Grammar, json_rule, regex_rule

        grammar, choices, named = Grammar(self._markers), [], []
        if tools:
            calls = grammar.calls(dialect, tools, options.parallel_tool_calls)
            choices.append(calls if is_required or has_format else grammar.text_or_calls(dialect, calls))
            named.append("a tool's parameters")
        if has_format and not is_required:
            answer = regex_rule(options.regex) if options.regex else json_rule(options.json_schema or {})
            choices.append(f"{grammar.literal(dialect.answer)} {grammar.rule(answer)}")
            named.append("the regex" if options.regex else "the JSON schema")
        start = f"({' | '.join(choices)})"
        may_reason = is_reasoning or options.template_variables.get("enable_thinking") is not False
        if dialect.reasoning and may_reason:
            start = f"{grammar.reasoning(dialect.reasoning, is_reasoning)} {start}"
        return self.vocabulary.compile(grammar.source(start), " or ".join(named))

    def _parser(
        self, template: Json, prefix: str, tools: list[Tool], options: ChatOptions
    ) -> AnswerParser | None:
        fields: Fields = {
            name: each for name, each in template["fields"].items() if tools or name != "tool_calls"
        }
        if not fields or fields == {"content": {}}:
            return None
        if not chat_parsing():
            if tools:
                raise ModelError(f"reading tool calls {_TOO_OLD}")
            warnings.warn(f"reasoning stays in the text; to set it apart {_TOO_OLD}", stacklevel=2)
            return None
        has_types = fields.get("tool_calls", {}).get("content", "json") == "json"
        return AnswerParser(
            template | {"fields": fields},
            prefix,
            self._special_tokens,
            None if has_types else [tool.for_parser() for tool in tools],
            not_json=self._dialect.not_json,
            verbatim=options.json_schema is not None or options.regex is not None,
            most_calls=None if options.parallel_tool_calls else 1,
        )

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect.of(self._tokenizer)

    @cached_property
    def _takes_tools(self) -> bool:
        question = [{"role": "user", "content": "a"}]
        tool = Tool.parse({"name": "probe", "description": "a"}).for_template()
        try:
            return "probe" in self._tokenizer.render_chat(question, {"tools": [tool]})
        except InputError:
            return False

    @cached_property
    def _own_template(self) -> Json | None:
        """The model's response template."""
        template = self._tokenizer.settings.get("response_template")
        if not template or not chat_parsing():
            return None
        try:
            AnswerParser(template, "", ())
        except (ValueError, TypeError) as error:
            warnings.warn(f"the model's response_template is not used: {error}", stacklevel=2)
            return None
        return template

    @property
    def _own_calls(self) -> bool:
        return self._own_template is not None and "tool_calls" in self._own_template["fields"]

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [name for name, id in self._tokenizer.added_tokens.items() if not self._tokenizer.decode([id])]

    @cached_property
    def _markers(self) -> dict[str, int]:
        """The added tokens that the dialect writes."""
        if not self._tokenizer.chat_template:
            return {}
        written = "".join([self._dialect.call, self._dialect.answer, *(self._dialect.reasoning or ())])
        added = self._tokenizer.added_tokens.items()
        return {name: id for name, id in added if name.startswith("<") and len(name) > 2 and name in written}
