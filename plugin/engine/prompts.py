"""The forms that prompts come in."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from pagedcl.engine.chat.preparer import Prepared
from pagedcl.errors import InputError
from pagedcl.loading import Tokenizer
from pagedcl.loading.chat_template import Messages, Variables
from pagedcl.loading.vision import TEXT_ONLY, is_media, refuse_media

Prompt: TypeAlias = str | Sequence[int] | np.ndarray | Messages | Prepared
Prompts: TypeAlias = Prompt | Iterable[Prompt]

_FORMS = "a prompt is a string, a list of token ids or a list of chat messages"


def each_prompt(prompts: Prompts) -> list[Any]:
    """A list of prompts, given one or several."""
    items = [prompts] if isinstance(prompts, str | Prepared) else _items(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


def listed(prompt: Prompt) -> str | list[Any]:
    """In a form that can be read twice."""
    if isinstance(prompt, Prepared):
        return prompt.tokens
    return prompt if isinstance(prompt, str) else _items(prompt)


def is_conversation(prompt: object) -> TypeGuard[list[Mapping[str, Any]]]:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(item, Mapping) for item in prompt)


def token_ids(
    prompt: Prompt, tokenizer: Tokenizer | None, vocabulary: int, variables: Variables | None = None
) -> list[int]:
    prompt = listed(prompt)
    ids: list[Any] = [] if isinstance(prompt, str) else prompt
    if isinstance(prompt, str) or is_conversation(prompt):
        for message in ids:
            refuse_media(message.get("content"))
            if any(is_media(name) and value is not None for name, value in message.items()):
                raise InputError(TEXT_ONLY)
        if tokenizer is None:
            raise InputError("the model has no tokenizer.json, so a prompt must be token ids")
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(ids, variables)
    if not ids:
        raise InputError("the prompt is empty")
    kinds = set(map(type, ids))
    for kind in kinds:
        if not issubclass(kind, Integral) or kind is bool:
            refuse_media(ids)
            raise InputError(f"{_FORMS}, not a list that holds a {kind.__name__}")
    for extreme in (min(ids), max(ids)):
        if not 0 <= extreme < vocabulary:
            raise InputError(f"token id {extreme} is outside the model's vocabulary of {vocabulary}")
    return ids if kinds == {int} else list(map(int, ids))


def _items(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if not isinstance(value, Iterable) or isinstance(value, bytes | bytearray | Mapping | set):
        refuse_media(value)
        raise InputError(f"{_FORMS}, not {type(value).__name__}")
    return list(value)
