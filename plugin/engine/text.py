"""Turning tokens into text as they arrive."""

from collections.abc import Sequence

from pagedcl.loading.tokenizer import Tokenizer

_CONTEXT = 4  # tokens decoded before the new ones, since a text's first word loses its space
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Gives out text once it is final: whole characters, and nothing that may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._context = tuple(prompt[-_CONTEXT:])
        if tokenizer.decode(self._context).endswith(_INCOMPLETE):
            self._context = ()
        self._undecoded: tuple[int, ...] = ()
        self._held = ""

    def add(self, tokens: Sequence[int], last: bool) -> str:
        """The text that these tokens make final. It ends before a stop string, which sets `stopped`."""
        text = self._held + self._decode(tokens, last)
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        end = len(text)
        if self._stop and not last:
            end = next(at for at in range(end + 1) if any(stop.startswith(text[at:]) for stop in self._stop))
        self._held = text[end:]
        return text[:end]

    def _decode(self, tokens: Sequence[int], last: bool) -> str:
        self._undecoded += tuple(tokens)
        known = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._undecoded)
        if not text.startswith(known):  # stray bytes can make the decoder give up on those before them
            known, text = "", self._tokenizer.decode(self._undecoded)
        if text.endswith(_INCOMPLETE) and not last:
            return ""
        if text != known:
            self._context = self._undecoded
        self._undecoded = ()
        return text[len(known) :]
