"""The bodies of OpenAI's two kinds of completion request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pagedcl.engine import Options
from pagedcl.engine.chat.options import effort_variables
from pagedcl.engine.prompts import each_prompt, is_conversation
from pagedcl.errors import InputError
from pagedcl.server import limits
from pagedcl.server.json_objects import JsonObject
from pagedcl.server.messages import Message


class StreamOptions(JsonObject):
    ignored = {"include_obfuscation", "continuous_usage_stats"}

    include_usage: bool = False


class NamedSchema(JsonObject):
    ignored = {"name", "description", "strict"}  # the answer always fits

    json_schema: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_needs_one(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(JsonObject):
    """As vLLM takes it."""

    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None


class Body(JsonObject):
    """What both kinds have. `Options` checks the ranges of the fields that it shares."""

    ignored = {
        *("metadata", "store", "user", "safety_identifier", "request_id"),  # for the provider's records
        *("service_tier", "priority", "prediction", "keep_alive", "id_slot"),  # for speed
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
        *("timings_per_token", "return_progress"),
    }
    neutral = {
        "best_of": [1],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "logit_bias": [[]],
        "modalities": [["text"], []],
        "suffix": [""],
        "tools": [[]],
        "verbosity": ["medium"],
        # Of vLLM and llama.cpp.
        "add_generation_prompt": [True],
        "bad_words": [[]],
        "chat_template_kwargs": [{}],
        "continue_final_message": [False],
        "grammar": [""],
        "include_stop_str_in_output": [False],
        "length_penalty": [1],
        "min_tokens": [0],
        "mirostat": [0],
        "n_probs": [0],
        "repeat_penalty": [1],
        "skip_special_tokens": [True],
        "spaces_between_special_tokens": [True],
        "tfs_z": [1],
        "top_a": [0],
        "typical_p": [1],
        "use_beam_search": [False],
        # Of fields that are implemented.
        "seed": [-1],
        "stop": [""],
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=limits.MAX_STOP_STRINGS, fail_fast=True)] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=limits.MAX_BIASES, fail_fast=True)] = {}
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's, but other servers take them too.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Field(max_length=limits.MAX_STOP_TOKENS, fail_fast=True)] = []
    cache_salt: str | None = None
    regex: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _none_empty_or_too_long(cls, stop: list[str]) -> list[str]:
        if sum(map(len, stop)) > limits.MAX_STOP_CHARACTERS:
            raise ValueError(f"at most {limits.MAX_STOP_CHARACTERS:,} characters in all")
        return [string for string in stop if string]

    @field_validator("logit_bias")
    @classmethod
    def _by_token_id(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in bias):
            raise ValueError("its keys must be token ids")
        return bias

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """For `LLM.submit`."""
        options = self.model_dump(include=set(Options.__dataclass_fields__), exclude_unset=True)
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return options | {"top_k": 0 if self.top_k == -1 else self.top_k, "logit_bias": bias}

    def chat_options(self) -> dict[str, Any]:
        """For `LLM.prepare`."""
        other = self.structured_outputs
        formats: list[tuple[str, Any]] = [
            ("json_schema", self.response_format.wanted),
            ("json_schema", other.json_schema),
            ("regex", self.regex),
            ("regex", other.regex),
        ]
        given = [(name, value) for name, value in formats if value is not None]
        if len(given) > 1:
            raise InputError("give only one of response_format, regex and structured_outputs")
        return dict(given)


class CompletionBody(Body):
    ignored = Body.ignored | {"parallel_tool_calls"}
    neutral = Body.neutral | {"tool_choice": ["none", "auto"]}

    prompt: str | list[Any] = Field(min_length=1)
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | Literal[False] = False

    def prompts(self) -> list[Any]:
        prompts = each_prompt(self.prompt)
        if any(map(is_conversation, prompts)):
            raise InputError("a prompt is text or token ids; send messages to /v1/chat/completions")
        return prompts

    def options(self) -> dict[str, Any]:
        logprobs = None if self.logprobs is False else self.logprobs
        return super().options() | {
            "max_new_tokens": self.max_tokens,
            "logprobs": logprobs,
            "prompt_logprobs": logprobs if self.echo else None,
        }


class ChatBody(Body):
    neutral = Body.neutral | {"echo": [False]}

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[list[dict[str, Any]], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, messages: Any) -> Any:  # `max_length` would first check each one
        if isinstance(messages, list) and len(messages) > limits.MAX_MESSAGES:
            raise ValueError(f"at most {limits.MAX_MESSAGES:,} messages")
        return messages

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or 2**31,  # to the context's end
            "logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
        }

    def chat_options(self) -> dict[str, Any]:
        variables = self.chat_template_kwargs
        if self.reasoning_effort:
            variables = effort_variables(self.reasoning_effort) | variables
        given = {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        given["template_variables"] = variables or None
        return super().chat_options() | {name: value for name, value in given.items() if value is not None}
