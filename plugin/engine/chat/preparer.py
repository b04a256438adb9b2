"""From a prompt and its `ChatOptions` to tokens, a grammar for the answer, and a parser for it."""

import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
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
            self._vocabulary  # noqa: B018 (made at first use)
            if self._own_template or self._dialect.is_known or self._dialect.reasoning:
                chat_parsing()

    def conversation(self, messages: Messages, options: ChatOptions) -> tuple[Messages, Json]:
        """The messages and variables for the chat template."""
        dialect, variables = self._dialect, dict(options.template_variables)
        template = self._tokenizer.chat_template or ""
        messages = conversation.for_template(messages, template, dialect.is_known and dialect.between is None)
        if tools := options.callable_tools:  # only those: a model begins to call whatever it is shown
            if not options.must_call:
                self._require_calls_by_choice(options)
            if self._takes_tools:
                variables["tools"] = [tool.for_template() for tool in tools]
            else:
                messages = conversation.with_tools_described(messages, tools)
        render = partial(self._tokenizer.render_chat, variables=variables)
        return conversation.with_none_left_out(messages, render), variables

    def for_text(self, tokens: list[int], options: ChatOptions) -> Prepared:
        """For a prompt that is no conversation."""
        if options.callable_tools or options.tools or options.template_variables:
            raise InputError("tools and template_variables need a prompt that is a list of messages")
        return Prepared(tokens, self._constraint(options, Dialect({}, ""), in_reasoning=False))

    def for_conversation(self, tokens: list[int], options: ChatOptions) -> Prepared:
        dialect, prefix = self._dialect, ""
        if reasoning := dialect.reasoning:
            end = self._tokenizer.decode(tokens[-_END_OF_PROMPT:], skip_special_tokens=False).rstrip()
            if end.endswith(reasoning.open.rstrip()):
                prefix = reasoning.open
            elif end.endswith(reasoning.close):
                dialect = dialect.without_reasoning()
        constraint = self._constraint(options, dialect, in_reasoning=bool(prefix))
        if self._own_template and not constraint and (self._own_calls or not options.callable_tools):
            template = self._own_template
            prefix = self._tokenizer.decode(tokens, skip_special_tokens=False)
        else:
            fields = dialect.constrained_fields if constraint else dialect.fields
            template = {"start_anchor_pattern": r"\A", "fields": fields}
        return Prepared(tokens, constraint, self._parser(template, prefix, options))

    def _require_calls_by_choice(self, options: ChatOptions) -> None:
        """A required call needs none of this, since a grammar can lead any model through one."""
        if not (self._takes_tools and (self._dialect.is_known or self._own_calls)):
            why = "writes calls in a way that pagedcl cannot read" if self._takes_tools else "takes no tools"
            raise InputError(
                f"tools are not supported for this model, whose chat template {why}, "
                "unless tool_choice requires a call"
            )
        if options.restricts_calls and not (self._dialect.is_known or options.has_format):
            raise InputError(
                "this model writes calls in a way that pagedcl cannot constrain, so strict tools and "
                "allowed_tools need a tool_choice that requires a call"
            )

    def _constraint(self, options: ChatOptions, dialect: Dialect, in_reasoning: bool) -> "Constraint | None":
        if not (options.must_call or options.has_format or options.restricts_calls):
            return None
        from pagedcl.engine.chat.grammar import answer_grammar

        parts = ["a tool's parameters"] if options.callable_tools else []
        if options.has_format and not options.must_call:
            parts.append("the regex" if options.regex else "the JSON schema")
        grammar = answer_grammar(options, dialect, self._markers, in_reasoning)
        return self._vocabulary.compile(grammar, " or ".join(parts))

    def _parser(self, template: Json, prefix: str, options: ChatOptions) -> AnswerParser | None:
        tools = options.callable_tools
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
            verbatim=options.has_format,
            most_calls=None if options.parallel_tool_calls else 1,
        )

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from pagedcl.engine.chat.constraint import Vocabulary

        return Vocabulary(self._tokenizer, self._size, self._eos_token_ids, self._markers.values())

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
