"""Which tokens a grammar allows next, by llguidance."""

import re
import textwrap
import weakref
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import takewhile

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from pagedcl.engine.spelling import Speller
from pagedcl.errors import Error, InputError, ModelError
from pagedcl.loading import Tokenizer

_NOT_TEXT = b"\xff"  # how llguidance marks a token that only its id can match
_GRAMMARS_KEPT = 16
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """Where one answer stands in its grammar. A copy goes on by itself.

    A mask is int32 [words], in which bit t % 32 of word t // 32 allows token t.
    """

    def __init__(self, matcher: LLMatcher, vocabulary: "Vocabulary") -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._mask: np.ndarray | None = None  # for the next token
        self._is_ahead = False  # has read a draft and not rolled it back, which only Ctrl-C leaves so

    def __copy__(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary)

    @property
    def is_complete(self) -> bool:
        """Whether nothing may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def error(self) -> Error | None:
        """Why it cannot go on: llguidance limits its work for a token, or no token has a character."""
        if self._matcher.is_error():
            return InputError(f"the answer's grammar cannot go on: {_explained(self._matcher)}")
        return Error("interrupted while checking a draft") if self._is_ahead else None

    def accept(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)

    def allowed(self, draft: Sequence[int]) -> list[int]:
        """As many of these tokens as could come next, short of an end token."""
        tokens = list(takewhile(lambda token: token not in self._vocabulary.ends, draft))
        return tokens[: self._matcher.validate_tokens(tokens)] if tokens else []

    def mask(self, draft: Sequence[int] = ()) -> np.ndarray | None:
        """For the token after the draft. None if that could never count, since the draft is not allowed."""
        if not draft:
            self.make_masks([self])
            return self._mask
        if self._is_ahead or len(self.allowed(draft)) < len(draft):
            return None
        self._is_ahead = True
        self._matcher.consume_tokens(list(draft))
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._matcher.rollback(len(draft))
        self._is_ahead = False
        return mask

    def make_masks(self, constraints: Sequence["Constraint"]) -> None:
        """Make the next masks of these answers at once, on several threads."""
        if waiting := [each for each in constraints if each._mask is None]:
            masks = allocate_token_bitmask(len(waiting), len(self._vocabulary.tokens))
            jobs = [(each._matcher, row) for row, each in enumerate(waiting)]
            fill_next_token_bitmask_par(self._vocabulary.threads, jobs, masks)
            for each, mask in zip(waiting, masks, strict=True):
                each._mask = mask


class Vocabulary:
    """The bytes of each token, as the answer's text will have them."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int], markers: Collection[int]
    ) -> None:
        ends = sorted(token for token in eos_token_ids if 0 <= token < size)
        if not ends:
            raise ModelError("structured output needs an end token, and the model names none")
        self._tokenizer, self.ends = tokenizer, ends
        not_text, speller = {*ends, *markers}, Speller(tokenizer, tokenizer.encode("a"))
        # These three names are what llguidance reads.
        self.eos_token_id, self.bos_token_id = ends[0], None
        self.tokens = [
            data
            if data and token not in not_text and _NOT_TEXT not in data
            else b"%s<[%d]>" % (_NOT_TEXT, token)
            for token, data in enumerate(map(speller.bytes_of, range(size)))
        ]
        self._compiled: LLTokenizer | None = None  # the next line already calls this object
        # The garbage collector cannot see into llguidance, so a strong reference would never be freed.
        self._compiled = LLTokenizer(TokenizerWrapper(weakref.proxy(self)), eos_token=ends)
        self.threads = LLExecutor()
        self.compile = lru_cache(_GRAMMARS_KEPT)(self._compile)  # an agent sends its tools again and again

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that a grammar forces: those that the model knows it by, if they spell it."""
        text = data.decode()
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[id] for id in ids) == data:
            return ids
        return self._compiled.greedy_tokenize(text) if self._compiled else []

    def _compile(self, grammar: str, what: str) -> Constraint:
        """The start of the grammar, which callers share: each answer takes a copy."""
        assert self._compiled
        matcher = LLMatcher(self._compiled, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise InputError(f"{what} cannot be compiled: {_explained(matcher)}")
        return Constraint(matcher, self)


def _explained(matcher: LLMatcher) -> str:
    """Without the excerpt of our grammar that llguidance adds."""
    error = re.sub(r"^at \d+\(\d+\): |<non-verbose/>|\n *\d+ \| (?s:.*)", "", matcher.get_error())
    return textwrap.shorten(error, 400)
