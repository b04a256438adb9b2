"""The bytes that each token adds to a text. A tokenizer only decodes whole texts, and only to characters."""

import codecs
import re
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pagedcl.loading import Tokenizer

_INVALID = "\N{REPLACEMENT CHARACTER}"
# In a byte-level vocabulary, a printable byte is its own character, and the others count up from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class _Spelling(NamedTuple):
    first: bytes  # at the start of a text, where SentencePiece drops a space
    later: bytes
    special: str = ""  # the name of a special token, which adds nothing


_SPELLINGS: WeakKeyDictionary[Tokenizer, dict[int, _Spelling]] = WeakKeyDictionary()


class Speller:
    """Reads the tokens that follow a prompt, each in constant time. A shallow copy goes on by itself."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.unfinished = b""  # the beginning of a character
        self._tokenizer, self._known = tokenizer, _SPELLINGS.setdefault(tokenizer, {})
        self._at_start = all(map(self.special_name, reversed(prompt)))

    def special_name(self, token: int) -> str:
        """Empty for an ordinary token."""
        return self._spelling(token).special

    def bytes_of(self, token: int) -> bytes:
        """What the token would add if it came next."""
        spelling = self._spelling(token)
        return spelling.first if self._at_start else spelling.later

    def read(self, token: int) -> str:
        """The characters that the token completes."""
        spelling = self._spelling(token)
        data = self.unfinished + (spelling.first if self._at_start else spelling.later)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.unfinished = data[used:]
        self._at_start = self._at_start and not spelling.later
        return text

    def _spelling(self, token: int) -> _Spelling:
        if token not in self._known:
            self._known[token] = _spell(self._tokenizer, token)
        return self._known[token]


def _spell(tokenizer: Tokenizer, token: int) -> _Spelling:
    def decode(*tokens: int) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=False)

    alone = decode(token)
    if alone and not tokenizer.decode([token]):
        return _Spelling(b"", b"", alone)
    if _INVALID in alone and (data := _bytes_in(tokenizer.codec.id_to_token(token))):
        return _Spelling(data, data)
    # Decoders treat the ends of a text specially, so the token goes between two others.
    before, both, between = decode(0), decode(0, 0), decode(0, token, 0)
    later = between[len(before) : len(before) + len(between) - len(both)]
    first = alone if later.endswith(alone) else later  # some vocabularies put the space after a word
    return _Spelling(first.encode(), later.encode())


def _bytes_in(name: str) -> bytes:
    """Of a token that holds part of a character, which only the vocabulary's own notation can show."""
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
        return bytes.fromhex(name[3:5])
    return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else b""
