"""The bodies of OpenAI's two kinds of completion request.

Each field is implemented, known to change nothing in the answer, or refused by name.
"""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from pagedcl.engine import Options
from pagedcl.engine.prompts import each_prompt
from pagedcl.loading.vision import refuse_media
from pagedcl.server import limits
from pagedcl.server.errors import ApiError


class _Object(BaseModel):
    """A JSON object, in which null means that a field is not given."""

    model_config = ConfigDict(strict=True)

    ignored: ClassVar[set[str]] = set()  # fields that never change the answer
    neutral: ClassVar[dict[str, list[Any]]] = {}  # others, with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _implemented_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked, implemented = {}, cls.model_fields
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.neutral.get(name, ()):
                continue
            if name not in implemented:
                shown = name.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates
                raise PydanticCustomError("unsupported", "not supported", {"name": shown})
            asked[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        return asked


class StreamOptions(_Object):
    ignored = {"include_obfuscation", "continuous_usage_stats"}

    include_usage: bool = False


class Body(_Object):
    """What both kinds have. `Options` checks the ranges of the fields that it shares."""

    ignored = {
        *("metadata", "store", "user", "safety_identifier", "request_id"),  # for the provider's records
        *("service_tier", "priority", "prediction", "keep_alive", "id_slot"),  # for speed
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
        *("parallel_tool_calls", "timings_per_token", "return_progress"),
    }
    neutral = {
        "best_of": [1],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "logit_bias": [{}, []],
        "modalities": [["text"], []],
        "response_format": [{"type": "text"}, {}],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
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
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's, but other servers take them too.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Field(max_length=limits.MAX_STOP_TOKENS, fail_fast=True)] = []
    cache_salt: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(_json_object(content))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            path = [str(step) for step in first["loc"]]
            if first["type"] == "unsupported":
                path.append(first["ctx"]["name"])
                problem, code = " is not supported", "unsupported_parameter"
            else:
                problem, code = f": {first['msg'].removeprefix('Value error, ')}", "invalid_value"
            raise ApiError(400, ".".join(path) + problem, code, path[0] if path else None) from error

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

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        options = self.model_dump(include=set(Options.__dataclass_fields__), exclude_unset=True)
        return options | {"top_k": 0 if self.top_k == -1 else self.top_k}


class CompletionBody(Body):
    prompt: str | list[Any] = Field(min_length=1)
    logprobs: int | Literal[False] = False

    def prompts(self) -> list[Any]:
        return each_prompt(self.prompt)

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "max_new_tokens": self.max_tokens or 16,
            "logprobs": None if self.logprobs is False else self.logprobs,
        }


class TextPart(_Object):
    ignored = {"cache_control", "prompt_cache_breakpoint", "annotations"}

    type: Literal["text"]
    text: str


class Message(_Object):
    # Clients send an answer back with all the fields that it came with, and some of their own.
    ignored = TextPart.ignored | {"id", "parsed", "provider_specific_fields"}
    neutral = {name: ["", []] for name in ("refusal", "reasoning", "tool_calls")}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("parts")],
        Discriminator(lambda content: "parts" if isinstance(content, list) else "text"),
    ]
    name: str = ""
    reasoning_content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _no_images(cls, content: Any) -> Any:
        refuse_media(content)
        return content

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        role = "system" if self.role == "developer" else self.role
        others = self.model_dump(include={"name", "reasoning_content"}, exclude_defaults=True)
        return {"role": role, "content": "\n".join(parts), **others}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0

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


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        text = content.decode(json.detect_encoding(content))
        if _has_more_items(text, limits.MAX_JSON_ITEMS):  # no other thread runs while the parser makes them
            raise ApiError(400, f"the body has over {limits.MAX_JSON_ITEMS:,} strings, arrays and objects")
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    return given


def _has_more_items(text: str, limit: int) -> bool:
    text = text.replace("\\\\", "").replace('\\"', "")  # each quote that is left opens or closes a string
    if (strings := text.count('"') // 2) > limit:
        return True
    outside = "".join(text.split('"')[::2])
    return strings + outside.count("[") + outside.count("{") > limit
