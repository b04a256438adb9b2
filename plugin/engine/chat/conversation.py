"""A conversation in the form that the model's chat template reads."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from pagedcl.engine.chat.parser import REASONING_KEYS
from pagedcl.engine.chat.tools import Json, Tool, checked_call
from pagedcl.errors import InputError
from pagedcl.loading.chat_template import Messages


def for_template(messages: Messages, template: str, one_call_a_message: bool) -> list[Json]:
    """A template passes over what it does not know, so what it would lose is refused here."""
    adapted = []
    names: dict[str, str] = {}  # of the functions, by the ids of their calls
    for message in map(dict, messages):
        calls = message.pop("tool_calls", None) or []
        if not isinstance(calls, list | tuple):
            raise InputError(f"a message's tool_calls must be a list, not {type(calls).__name__}")
        if calls and "tool_calls" not in template:
            raise InputError("the model's chat template has no place for a message's tool_calls")
        if len(calls) > 1 and one_call_a_message:
            raise InputError("the model's chat template takes only one of a message's tool_calls")
        if calls:
            message["tool_calls"] = calls = list(map(checked_call, calls))
            names |= {str(call["id"]): call["function"]["name"] for call in calls if "id" in call}
        if "tool_call_id" in message and (name := names.get(str(message["tool_call_id"]))):
            message.setdefault("name", name)  # some templates label a result by its function
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if (calls or reasoning) and message.get("content") is None:
            message["content"] = ""
        if reasoning:
            _place_reasoning(message, reasoning, template)
        adapted.append(message)
    return adapted


def with_tools_described(messages: Messages, tools: Sequence[Tool]) -> list[Mapping[str, Any]]:
    """For a model that must call a tool, though its template takes none. They go before the last message."""
    *earlier, last = messages
    if not isinstance(last.get("content"), str):
        return list(messages)  # the tokenizer says what is wrong
    listed = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
    request = 'Answer by calling one of these functions, as {"name": ..., "arguments": ...}.'
    return [*earlier, {**last, "content": f"{request}\n{listed}\n\n{last['content']}"}]


def with_none_left_out(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """Some templates pass over a role, or read only one system message. Then the opening ones are joined."""
    if not (left_out := _left_out(messages, render)):
        return messages
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if left_out[-1] < len(opening):
        joined = {**opening[0], "content": "\n\n".join(message["content"] for message in opening)}
        if not _left_out(shorter := [joined, *messages[len(opening) :]], render):
            return shorter
    number, role = left_out[-1] + 1, messages[left_out[-1]]["role"]
    raise InputError(f"the model's chat template leaves out message {number}, whose role is {role}")


def _left_out(messages: Messages, render: Callable[[Messages], str]) -> list[int]:
    """Of those from neither the user nor the assistant. Each gets a number that is sought in the text."""
    tag, tagged, doubtful = f"{secrets.randbits(64):020}", list(messages), set()
    for index, message in enumerate(messages):
        content = message.get("content")
        if message.get("role") not in ("user", "assistant") and content and isinstance(content, str):
            tagged[index] = {**message, "content": f"{content}{tag}{index:09}"}
            doubtful.add(index)
    found = re.findall(tag + "([0-9]{9})", render(tagged)) if doubtful else []
    return sorted(doubtful.difference(map(int, found)))


def _place_reasoning(message: Json, reasoning: Any, template: str) -> None:
    """Under the key that the template reads."""
    for key in REASONING_KEYS:
        if re.search(rf"""[.'"]{key}\b""", template):
            message[key] = reasoning
    # gpt-oss has one place for what is said before a call, and refuses a message that needs two.
    if "<|channel|>analysis" in template and "tool_calls" in message and message["content"]:
        message |= {"thinking": f"{reasoning}\n{message['content']}", "content": ""}
