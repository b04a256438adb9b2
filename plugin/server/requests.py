"""The bodies of OpenAI's two kinds of completion request, and its errors."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pagedcl.engine import Options
from pagedcl.engine.prompts import each_prompt

# Parameters that are not implemented, each with the values that ask for nothing. Clients often send those.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "logit_bias": [{}],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = (
            "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error"
        )
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    """What both kinds have. `Options` checks the ranges of the fields that it shares."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = Field(None, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    # These are not OpenAI's, but other servers take them too.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            given = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from error
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        asked = {name: value for name, value in given.items() if value not in [None, *_NEUTRAL.get(name, [])]}
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else None
            where = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                raise ApiError(400, f"{where} is not supported", "unsupported_parameter", name) from error
            raise ApiError(400, f"{where}: {first['msg']}", "invalid_value", name) from error

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        return self.model_dump(include=set(Options.__dataclass_fields__))


class CompletionBody(Body):
    prompt: str | list[Any] = Field(min_length=1)
    logprobs: int | None = None

    def prompts(self) -> list[Any]:
        return each_prompt(self.prompt)

    def options(self) -> dict[str, Any]:
        return super().options() | {"max_new_tokens": self.max_tokens or 16}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):  # not strict: clients send answers back with all the fields that they came with
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        return {"role": "system" if self.role == "developer" else self.role, "content": "\n".join(parts)}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or 2**31,  # to the context's end
            "logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
        }
