"""The messages of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from pagedcl.loading.vision import refuse_media
from pagedcl.server.json_objects import JsonObject


class TextPart(JsonObject):
    ignored = {"cache_control", "prompt_cache_breakpoint", "annotations"}

    type: Literal["text"]
    text: str


class Function(JsonObject):
    ignored = {"parsed_arguments"}

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(JsonObject):
    ignored = {"index"}

    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(JsonObject):
    # Clients send an answer back with all the fields that it came with, and some of their own.
    ignored = TextPart.ignored | {"id", "parsed", "provider_specific_fields"}
    neutral = {"refusal": [""]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("parts")],
        Discriminator(lambda content: "parts" if isinstance(content, list) else "text"),
    ] = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _no_images(cls, content: Any) -> Any:
        refuse_media(content)
        return content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only the assistant makes tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        role = "system" if self.role == "developer" else self.role
        others = self.model_dump(exclude={"role", "content"}, exclude_defaults=True)
        return {"role": role, "content": "\n".join(parts), **others}
