"""Turning tokens into text as they arrive."""

import copy
from collections import deque
from collections.abc import Sequence

from pagedcl.engine.chat.parser import AnswerParser
from pagedcl.engine.spelling import Speller
from pagedcl.engine.stops import StopStrings
from pagedcl.loading import Tokenizer


class TextStream:
    """Gives out text once it is final: whole characters, and nothing that may begin a stop string.

    Special tokens are not in the text, yet a stop string may name one. So the strings are sought twice: in
    the text, and in the *full* text, which has the names of special tokens too.

    With a `parser`, the text is what that leaves of the answer. It keeps the reasoning and the calls.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        parser: AnswerParser | None = None,
    ) -> None:
        self.stopped = False
        self.parser = copy.deepcopy(parser)
        self._speller = Speller(tokenizer, prompt)
        self._stop = stop if isinstance(stop, StopStrings) else StopStrings(stop)
        self._state = self._full_state = self._stop.start
        self._held: deque[str] = deque()  # characters
        self._text_lengths = [0]  # for each length that the full text has had
        self._since_special = 0  # characters of the full text, from where the last special token began
        self._cut = 0  # characters at the end of `_held`, from where the first stop string began

    def __copy__(self) -> "TextStream":
        fork = object.__new__(TextStream)
        vars(fork).update(vars(self))
        fork._speller, fork._held = copy.copy(self._speller), self._held.copy()
        fork._text_lengths, fork.parser = self._text_lengths.copy(), copy.deepcopy(self.parser)
        return fork

    def add(self, tokens: Sequence[int], last: bool, is_cut_off: bool = False) -> str:
        """The text that these tokens make final. It ends before a stop string, which sets `stopped`."""
        parser = self.parser
        if not (self._stop or last or parser):  # nothing is held back
            return "".join(map(self._speller.read, tokens))
        for token in tokens:
            if name := self._speller.special_name(token):
                self._add_text(parser.read_special(name) if parser else "")
                self._add_special(name)
            else:
                self._add_spelled(self._speller.read(token))
        if last:
            self._add_spelled(self._speller.unfinished.decode(errors="replace"))
            self._add_text(parser.finish(not is_cut_off) if parser else "")
        if parser and parser.has_all_calls:
            self.stopped = True
        undecided = 0 if last else max(self._state.length, self._shown(self._full_state.length))
        final = len(self._held) - (self._cut if self.stopped else undecided)
        return "".join(self._held.popleft() for _ in range(final))

    def _add_spelled(self, text: str) -> None:
        self._add_text(self.parser.read(text) if self.parser else text)

    def _add_text(self, text: str) -> None:
        self._held.extend(text)
        for character in text if self._stop else "":
            self._cut += self.stopped
            self._state = self._stop.after(self._state, character)
            if self._state.found:
                self._stop_before(self._state.found)
            self._extend_full_text(character, in_text=True)
            self._since_special += bool(self._since_special)
            self._check_full_text()

    def _add_special(self, name: str) -> None:
        for character in name if self._stop else "":
            self._extend_full_text(character, in_text=False)
        self._since_special = len(name)
        self._check_full_text()

    def _extend_full_text(self, character: str, in_text: bool) -> None:
        self._full_state = self._stop.after(self._full_state, character)
        self._text_lengths.append(self._text_lengths[-1] + in_text)

    def _check_full_text(self) -> None:
        # The string must hold the whole name: "end" does not stop at <|end_header_id|>.
        if 0 < self._since_special <= self._full_state.found:
            self._stop_before(self._shown(self._full_state.found))

    def _shown(self, count: int) -> int:
        """How many of the full text's last characters are in the text."""
        return self._text_lengths[-1] - self._text_lengths[-1 - count]

    def _stop_before(self, count: int) -> None:
        self.stopped, self._cut = True, max(self._cut, count)
