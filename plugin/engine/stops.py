"""Finding stop strings in a text that arrives a character at a time.

This is Aho and Corasick's automaton, but a state is made only when a text reaches it. So a request pays for
sorting its strings, and then for its own text, however many and however long the strings are.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(eq=False, repr=False, slots=True)
class State:
    """The longest end of the text that begins a stop string."""

    length: int
    strings: range  # those that begin so, in sorted order
    found: int = 0  # the length of the longest stop string that the text ends with
    shorter: "State | None" = None  # the next longest such end
    following: dict[str, "State"] = field(default_factory=dict)


class StopStrings(tuple[str, ...]):
    """The strings, and the automaton that all prompts and samples with these options share."""

    @cached_property
    def start(self) -> State:
        return State(0, range(len(self)))

    def after(self, state: State, character: str) -> State:
        unknown = []
        suffix: State | None = state
        while suffix and character not in suffix.following:
            unknown.append(suffix)
            suffix = suffix.shorter
        reached = suffix.following[character] if suffix else self.start
        for suffix in reversed(unknown):
            if strings := self._continuing(suffix, character):
                length = suffix.length + 1
                is_whole = len(self._sorted[strings.start]) == length
                reached = State(length, strings, length if is_whole else reached.found, reached)
            suffix.following[character] = reached
        return reached

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self)

    def _continuing(self, state: State, character: str) -> range:
        def next_of(string: str) -> str:
            return string[state.length : state.length + 1]

        search = self._sorted, character, state.strings.start, state.strings.stop
        return range(bisect_left(*search, key=next_of), bisect_right(*search, key=next_of))
