"""Drafts from the text so far: what followed the last time that it ended as it does now."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice

from pagedcl.engine.drafts.drafter import LONGEST_DRAFT, Drafter, scored
from pagedcl.engine.request import Drafts, Request

_FIRST_ACCEPTANCE = {2: 0.4, 4: 0.7, 8: 0.85}  # by how many tokens match


@dataclass
class _Text:
    """A request's tokens, and the guess at what follows them."""

    characters: str = ""  # one for each token: searching a string is quick, and needs no index
    guess: list[int] = field(default_factory=list)
    matched: int = 0
    acceptance: dict[int, float] = field(default_factory=_FIRST_ACCEPTANCE.copy)


class PromptLookup(Drafter):
    """Guesses are scored even if they were not verified, so it costs nothing to learn when they pay again."""

    def __init__(self) -> None:
        self._texts: dict[Request, _Text] = {}

    def acceptance(self, request: Request) -> float:
        text = self._texts.get(request) or self._texts.setdefault(request, _Text())
        if new := request.tokens(len(text.characters), request.length):
            if text.matched:
                text.acceptance[text.matched] = scored(text.acceptance[text.matched], text.guess, new)
            text.characters += "".join([chr(token % sys.maxunicode) for token in new])
            text.matched, end = _longest_match(text.characters)
            # A match that runs into the end of the text is one period of a repetition.
            text.guess = list(islice(cycle(request.tokens(end, end + LONGEST_DRAFT)), LONGEST_DRAFT))
        return text.acceptance.get(text.matched, 0)

    def draft(self, lengths: Mapping[Request, int]) -> Drafts:
        return {request: self._texts[request].guess[:length] for request, length in lengths.items()}

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)

    def restart(self) -> None:
        self._texts = {}


def _longest_match(text: str) -> tuple[int, int]:
    """How much of the text's end is found earlier in it, and where the latest such place ends."""
    matched, end, latest = 0, len(text), len(text) - 1
    for length in _FIRST_ACCEPTANCE:
        if (start := text.rfind(text[-length:], 0, latest)) < 0:
            break
        matched, end, latest = length, start + length, start + length
    return matched, end
