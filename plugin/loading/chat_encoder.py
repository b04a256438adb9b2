"""A conversation's token ids, in which only the template can write the markers that give it structure.

The markers are the special tokens, and any other added token that the template puts around a turn or,
in a conversation with tools, around a tool, a call or a result.
To learn which of them the template writes, it is rendered again with the characters of markers in the
messages masked by stand-ins. If that changes no marker, as in any ordinary conversation, the text is
tokenized as it stands. Otherwise a second tokenizer, which knows the markers only under secret names,
reads the masked text with the template's markers renamed and the stand-ins put back.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from pagedcl.errors import Error, InputError, ModelError
from pagedcl.loading.chat_template import ChatTemplate, Messages, Variables
from pagedcl.loading.formats.codec import Codec, open_tokenizer

_STAND_INS = range(0x20000, 0x2A6D7)  # rare ideographs: printable, without case, and unchanged by filters
_SAMPLE = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
_TOOL = {
    "name": "probe",
    "description": "a",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}},
}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"a": "a"}}}
_SAMPLE_WITH_TOOLS: Messages = [
    _SAMPLE[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "name": "probe", "tool_call_id": _CALL["id"]},
    *_SAMPLE[1:],
]


def sample_text(template: ChatTemplate, with_tools: bool) -> str:
    """What the template writes for a short conversation, whose tool is named "probe". Empty if it fails."""
    with suppress(Error):
        if with_tools:
            tools = [{"type": "function", "function": _TOOL}]
            return template.render(_SAMPLE_WITH_TOOLS, {"tools": tools}, add_generation_prompt=False)
        return template.render(_SAMPLE, add_generation_prompt=False)
    return ""


class ChatEncoder:
    def __init__(
        self, codec: Codec, template: ChatTemplate, declared_special: Iterable[str], with_tools: bool
    ) -> None:
        self._codec, self._template = codec, template
        sample = sample_text(template, False) + (sample_text(template, True) if with_tools else "")
        # An added token that begins as a word does, such as a role's name, is text wherever it stands.
        around_turns = {text for text in codec.added_tokens if re.match(r"[^\w\s].", text) and text in sample}
        special = around_turns.union(declared_special)
        markers = [
            text
            for text, token in codec.added_tokens.items()
            if text.strip() and (token.special or text in special)
        ]
        self._ids = {marker: codec.tokenizer.token_to_id(marker) for marker in markers}
        self._marker_ids = frozenset(self._ids.values())
        self._marker = re.compile(_any_of(markers) or "(?!)")
        self._marker_start = re.compile(f"(?={self._marker.pattern})(?s:.)")
        # Masking every bracket catches a marker that the template joins from parts. Tags such as </think>,
        # which the template may look for in a message, keep theirs.
        brackets = {end for text in markers for end in (text[0], text[-1]) if re.match(r"[^\w\s]", end)}
        tags = set(re.findall(r"</?\w+>|\[/?\w+]", template.source))
        self._bracket_or_tag = re.compile(_any_of(brackets | tags) or "(?!)")
        self._maskable = sorted(brackets | {marker[0] for marker in markers})

    def encode(self, messages: Messages, variables: Variables) -> list[int]:
        text = self._template.render(messages, variables)
        if not text.strip():
            raise ModelError("the model's chat template gives no text")
        require_unicode(text)
        stand_ins = self._stand_ins(text)

        def without_markers(part: str) -> str:
            return self._marker_start.sub(lambda start: stand_ins[start[0]], part)

        def without_brackets(part: str) -> str:
            return self._bracket_or_tag.sub(
                lambda found: stand_ins.get(found[0], found[0]), without_markers(part)
            )

        def rendered(mask: Callable[[str], str]) -> str:
            masked = [self._masked(each, mask) | {"role": each["role"]} for each in messages]
            others = {name: self._masked(value, mask) for name, value in variables.items()}
            return (
                text if (masked, others) == (messages, variables) else self._template.render(masked, others)
            )

        fully_masked = rendered(without_brackets)
        markers = self._marker.findall(fully_masked)
        if self._marker.findall(text) == markers:
            ids = self._codec.encode(text, add_special_tokens=False)
            if sum(id in self._marker_ids for id in ids) <= len(markers):  # a normalizer can make more
                return ids
            masked = text
        else:  # the lighter mask is less likely to change what the template does
            masked = rendered(without_markers)
            masked = masked if self._marker.findall(masked) == markers else fully_masked
        renamed = self._marker.sub(lambda marker: self._renamed.names[marker[0]], masked)
        for character, stand_in in stand_ins.items():  # a template may have written one as JSON
            escaped = json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1]
            renamed = renamed.replace(stand_in, character).replace(*escaped)
        return self._renamed.encode(renamed)

    def _masked(self, value: Any, mask: Callable[[str], str]) -> Any:
        if isinstance(value, str):
            return mask(value)
        if isinstance(value, Mapping):
            return {self._masked(key, mask): self._masked(item, mask) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(item, mask) for item in value]
        if self._marker.search(f"{value} {value!r}"):
            raise InputError(f"a message's {type(value).__name__} holds a special token; give it as a dict")
        return value

    def _stand_ins(self, text: str) -> dict[str, str]:
        used = set(text)
        free = (character for character in map(chr, _STAND_INS) if character not in used)
        stand_ins = dict(zip(self._maskable, free, strict=False))
        if len(stand_ins) < len(self._maskable):
            raise InputError("the conversation holds too many different rare characters")
        return stand_ins

    @cached_property
    def _renamed(self) -> "_RenamedMarkers":
        return _RenamedMarkers(self._codec, self._ids)


class _RenamedMarkers:
    """The model's tokenizer, except that it matches each marker by a name that no text can guess."""

    def __init__(self, codec: Codec, markers: Mapping[str, int]) -> None:
        secret = secrets.token_hex(8)
        self.names = {marker: f"\0{secret}{id}\0" for marker, id in markers.items()}
        description = codec.description()
        description["post_processor"] = None
        originals = {}
        for token in description["added_tokens"]:
            original = token["content"]
            if original in markers:
                token |= {"content": self.names[original], "normalized": False, "single_word": False}
            originals[token["content"]] = original
        self._tokenizer = open_tokenizer(json.dumps(description))
        id_of, model = codec.tokenizer.token_to_id, description["model"]
        # A vocabulary may also reach a marker as a word of its own. That one is spelled out.
        self._translations = {
            id: [id_of(character) for character in marker]
            for marker, id in markers.items()
            if marker != model.get("unk_token") and id != model.get("unk_id")
        } | {self._tokenizer.token_to_id(name): [id_of(original)] for name, original in originals.items()}

    def encode(self, text: str) -> list[int]:
        own = self._tokenizer.encode(text, add_special_tokens=False).ids
        ids = [id for each in own for id in self._translations.get(each, (each,))]
        if None in ids:
            raise InputError("a message holds a special token that the vocabulary cannot spell as text")
        return ids


def require_unicode(text: str, what: str = "the prompt") -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps bytes that it could not decode as surrogates
        raise InputError(f"{what} is not valid Unicode at character {error.start}") from error


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It branches by character, so their number costs no time."""
    endings: dict[str, list[str]] = {}
    for word in words:
        endings.setdefault(word[:1], []).append(word[1:])
    branches = [
        re.escape(first) + (re.escape(rest[0]) if len(rest) == 1 else _any_of(rest))
        for first, rest in sorted(endings.items(), reverse=True)  # the empty word last
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
