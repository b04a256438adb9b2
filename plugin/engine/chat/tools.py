"""Tools, and the calls in a conversation, checked and in the form that chat templates read."""

import json
import re
import reprlib
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from pagedcl.errors import InputError

Json: TypeAlias = dict[str, Any]

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_CHOICES = ("none", "auto", "required")
_MOST_SCHEMAS = 32  # that are searched for the types of one parameter


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool  # whether a call is constrained even if the model was free not to make it

    @classmethod
    def parse(cls, given: Any) -> "Tool":
        """From OpenAI's form, or from the function in it."""
        function = _function_in(given, "a tool")
        name = function.get("name")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(
                f"a tool's name is 1 to 128 letters, digits, '_', '-' and '.', not {reprlib.repr(name)}"
            )
        description = function.get("description") or ""
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(description, str):
            raise InputError(f"the description of the tool {name} must be a string")
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise InputError(f"the parameters of the tool {name} must be the JSON schema of an object")
        parameters = plain_json(dict(parameters), f"the tool {name}")
        return cls(name, description, parameters, bool(function.get("strict")))

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def for_parser(self) -> Json:
        """With the types of its parameters in plain sight, for dialects in which every value is text."""
        properties = self.parameters.get("properties")
        each = properties.items() if isinstance(properties, dict) else ()
        typed = {name: {"type": self._types(schema)} for name, schema in each}
        return {"type": "function", "function": {"name": self.name, "parameters": {"properties": typed}}}

    @property
    def arguments_schema(self) -> Json:
        """JSON Schema allows arguments that it does not list, but a function seldom takes any."""
        schema = self.parameters
        listed, required = schema.get("properties"), schema.get("required")
        is_closed = isinstance(listed, dict) and not {"allOf", "anyOf", "oneOf", "$ref"} & schema.keys()
        if is_closed and isinstance(required, list):
            is_closed = all(str(name) in schema["properties"] for name in required)
        return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **schema}

    def _types(self, schema: Any) -> list[Any]:
        """Those that the schema names, through references and choices."""
        types, pending = [], [schema]
        for each in islice(pending, _MOST_SCHEMAS):  # it grows meanwhile, and references may run in a circle
            if not isinstance(each, dict):
                continue
            declared = each.get("type", [])
            types += declared[:8] if isinstance(declared, list) else [declared]
            types += ["null"] if each.get("nullable") else []
            if isinstance(reference := each.get("$ref"), str):
                pending.append(self._at(reference))
            for choices in map(each.get, ("anyOf", "oneOf", "allOf")):
                pending += choices[:_MOST_SCHEMAS] if isinstance(choices, list) else []
        return types

    def _at(self, reference: str) -> Any:
        target: Any = self.parameters
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def checked_tools(given: Any) -> tuple[Tool, ...]:
    if not isinstance(given, list | tuple):
        raise InputError(f"tools must be a list, not {type(given).__name__}")
    tools = tuple(map(Tool.parse, given))
    if len({tool.name for tool in tools}) < len(tools):
        raise InputError("two tools have the same name")
    return tools


class ToolChoice(NamedTuple):
    mode: str  # one of _CHOICES
    names: frozenset[str] = frozenset()  # of the tools that may be called, unless all may

    @classmethod
    def parse(cls, given: Any) -> "ToolChoice":
        """From any of OpenAI's forms."""
        if isinstance(given, str) and given in _CHOICES:
            return cls(given)
        if isinstance(given, Mapping):
            allowed: Any = given.get("allowed_tools", {"mode": "required", "tools": [given]})
            is_valid = isinstance(allowed, Mapping) and allowed.get("mode") in _CHOICES
            if is_valid and isinstance(listed := allowed.get("tools"), list) and listed:
                names = (str(_function_in(each, "tool_choice").get("name")) for each in listed)
                return cls(allowed["mode"], frozenset(names))
        raise InputError(
            "tool_choice must be 'none', 'auto', 'required' or {'function': {'name': ...}}, "
            f"not {reprlib.repr(given)}"
        )

    def among(self, tools: tuple[Tool, ...]) -> list[Tool]:
        """Those that may be called."""
        if unknown := self.names - {tool.name for tool in tools}:
            raise InputError(f"tool_choice names {reprlib.repr(min(unknown))}, which is not among the tools")
        if self.mode == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        if self.mode == "none":
            return []
        return [tool for tool in tools if not self.names or tool.name in self.names]


def checked_call(given: Any) -> Json:
    """A call with its arguments as an object. OpenAI's clients send them as a string."""
    function = _function_in(given, "a tool call")
    name, arguments = function.get("name"), function.get("arguments") or {}
    if not isinstance(name, str) or not name:
        raise InputError("a tool call needs the name of its function")
    if "arguments" not in function and function.keys() - {"name", "id", "type"}:
        raise InputError(f"a call to {reprlib.repr(name)} must have its arguments under 'arguments'")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise InputError(f"the arguments of a call to {reprlib.repr(name)} are not JSON: {error}") from error
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of a call to {reprlib.repr(name)} must be an object")
    id = {"id": given["id"]} if "id" in given else {}
    return {**id, "type": "function", "function": {"name": name, "arguments": arguments}}


def plain_json(value: Any, what: str) -> Any:
    """A copy that has only JSON's types, and that the caller can no longer change."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}") from error


def _function_in(given: Any, what: str) -> Mapping[str, Any]:
    if isinstance(given, Mapping) and (kind := given.get("type", "function")) != "function":
        raise InputError(f"{what} of the type {reprlib.repr(kind)} is not supported, only a function")
    function = given.get("function", given) if isinstance(given, Mapping) else given
    if not isinstance(function, Mapping):
        raise InputError(f"{what} is a dict that describes a function, not {type(function).__name__}")
    return function
