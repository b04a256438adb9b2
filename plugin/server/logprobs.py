"""Log-probabilities in OpenAI's two formats, with tokens that spell the text."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from pagedcl.engine import Completion, LogProbabilities
from pagedcl.engine.spelling import Speller
from pagedcl.loading import Tokenizer

_LEAST_LOG_PROBABILITY = -9999.0  # JSON has no infinity


class Token(NamedTuple):
    text: str
    data: bytes
    logprob: float | None  # nothing predicts the first token of a prompt


class Position(NamedTuple):
    chosen: Token
    top: list[Token | None]  # likeliest first; None stands for the chosen one
    offset: int = 0  # in the text, in characters

    @property
    def alternatives(self) -> list[Token]:
        return [token or self.chosen for token in self.top]


class Transcript:
    """Shares out the text of one choice among its tokens.

    A character belongs to the token that has its last byte. What is not in the text, such as a special token
    or a stop string, belongs to none. So a token waits here until the engine has given out its text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], offset: int = 0) -> None:
        self._speller = Speller(tokenizer, prompt)
        self._waiting: list[Position] = []
        self._text = ""  # that the engine has given out for those
        self._spelled = 0  # characters that they have
        self._offset = offset

    def add(self, delta: Completion) -> list[Position]:
        for token, scores in zip(delta.token_ids, delta.logprobs, strict=True):
            self._waiting.append(self._position(token, scores))
            self._spelled += len(self._speller.read(token))
        self._text += delta.text
        is_settled = self._spelled == len(self._text) and not self._speller.unfinished
        return self._settle() if is_settled or delta.finish_reason else []

    def spell(
        self, tokens: Sequence[int], scores: Sequence[LogProbabilities | None], text: str = ""
    ) -> list[Position]:
        """For tokens that do not make up a choice's text: a prompt's, or those of reasoning and calls too.

        Each has the characters that it completes, and a special one its name if `text` has that in its place.
        """
        positions = []
        for token, each in zip(tokens, scores, strict=True):
            chosen, top, _ = self._position(token, each)
            name = self._speller.special_name(token)
            share = self._speller.read(token) + (name if text.startswith(name, self._offset) else "")
            positions.append(Position(chosen._replace(text=share), top, self._offset))
            self._offset += len(share)
        return positions

    def _position(self, token: int, scores: LogProbabilities | None) -> Position:
        if scores is None:
            return Position(self._token(token, None), [])
        top = [None if other == token else self._token(other, p) for other, p in scores.top.items()]
        return Position(self._token(token, scores.chosen), top)

    def _token(self, token: int, logprob: float | None) -> Token:
        data = self._speller.bytes_of(token)
        try:
            text = self._speller.special_name(token) or data.decode()
        except UnicodeDecodeError:
            text = _as_bytes(data)
        return Token(text, data, None if logprob is None else max(_LEAST_LOG_PROBABILITY, logprob))

    def _settle(self) -> list[Position]:
        data = b"".join(position.chosen.data for position in self._waiting)
        ends = _character_ends(data)[: len(self._text)]
        data = data[: ends[-1] if ends else 0]
        settled, start = [], 0
        for chosen, top, _ in self._waiting:
            end = start + len(chosen.data)
            first, last = bisect_right(ends, start), bisect_right(ends, end)
            share = Token(self._text[first:last], data[start:end], chosen.logprob)
            settled.append(Position(share, top, self._offset + first))
            start = end
        self._offset += len(self._text)
        self._waiting, self._text, self._spelled = [], "", 0
        return settled


def for_chat(positions: list[Position]) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    content = [
        entry(each.chosen) | {"top_logprobs": list(map(entry, each.alternatives))} for each in positions
    ]
    return {"content": content, "refusal": None}


def for_completion(positions: list[Position]) -> dict[str, Any]:
    return {
        "tokens": [position.chosen.text for position in positions],
        "token_logprobs": [position.chosen.logprob for position in positions],
        "top_logprobs": [_by_text(position) for position in positions],
        "text_offset": [position.offset for position in positions],
    }


def _by_text(position: Position) -> dict[str, Any] | None:
    """The alternatives and the chosen token. Where two read alike, as "A" and <0x41> do, one is in bytes."""
    if position.chosen.logprob is None:
        return None
    top: dict[str, Any] = {position.chosen.text: position.chosen.logprob}
    for token in filter(None, position.top):
        top.setdefault(_as_bytes(token.data) if token.text in top else token.text, token.logprob)
    return dict(sorted(top.items(), key=lambda item: -item[1]))


def _as_bytes(data: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _character_ends(data: bytes) -> list[int]:
    """Where each character ends, counting those that replace invalid bytes."""
    ends = [0]
    for end in range(1, len(data) + 1):
        if end == len(data) or len(data[ends[-1] : end + 1].decode(errors="replace")) > 1:
            ends.append(end)
    return ends[1:]
