"""Reading a body. Each field is implemented, known to change nothing in the answer, or refused by name."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from pagedcl.server import limits
from pagedcl.server.errors import ApiError

Json = dict[str, Any]


class JsonObject(BaseModel):
    """A JSON object, in which null means that a field is not given."""

    model_config = ConfigDict(strict=True)

    ignored: ClassVar[set[str]] = set()  # fields that never change the answer
    neutral: ClassVar[dict[str, list[Any]]] = {}  # others, with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _implemented_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked, implemented = {}, {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.neutral.get(name, ()):
                continue
            if name not in implemented:
                shown = name.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates
                raise PydanticCustomError("unsupported", "not supported", {"name": shown})
            asked[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        return asked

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


def _json_object(content: bytes) -> Json:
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
