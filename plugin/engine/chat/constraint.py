"""Which tokens a grammar allows next, by llguidance."""

import re
import textwrap
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from pagedcl.engine.spelling import Speller
from pagedcl.errors import InputError, ModelError
from pagedcl.loading import Tokenizer

_NOT_TEXT = b"\xff"  # how llguidance marks a token that only its id can match
_GRAMMARS_KEPT = 16
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """Where one answer stands in its grammar. A copy goes on by itself."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher

    def __copy__(self) -> "Constraint":
        return Constraint(self.matcher.deep_copy())

    @property
    def is_complete(self) -> bool:
        """Whether nothing may follow."""
        return self.matcher.is_stopped() and not self.matcher.is_error()

    @property
    def error(self) -> InputError | None:
        """llguidance limits its work for each token, and a vocabulary may lack a character."""
        if not self.matcher.is_error():
            return None
        return InputError(f"the answer's grammar cannot go on: {_explained(self.matcher)}")

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)

    def allowed(self, tokens: list[int]) -> list[int]:
        """As many of these as could come next."""
        return tokens[: self.matcher.validate_tokens(tokens)]


class Vocabulary:
    """The bytes of each token, as the answer's text will have them."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int], markers: Collection[int]
    ) -> None:
        ends = sorted(token for token in eos_token_ids if 0 <= token < size)
        if not ends:
            raise ModelError("structured output needs an end token, and the model names none")
        self._tokenizer, self._words = tokenizer, -(-size // 32)
        not_text, speller = {*ends, *markers}, Speller(tokenizer, tokenizer.encode("a"))
        # These three names are what llguidance reads.
        self.eos_token_id, self.bos_token_id = ends[0], None
        self.tokens = [
            data
            if data and token not in not_text and _NOT_TEXT not in data
            else b"%s<[%d]>" % (_NOT_TEXT, token)
            for token, data in enumerate(map(speller.bytes_of, range(size)))
        ]
        self._compiled: LLTokenizer | None = None
        self._compiled = LLTokenizer(TokenizerWrapper(self), eos_token=ends)
        self._threads = LLExecutor()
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
        return Constraint(matcher)

    def masks(self, answers: Sequence[tuple[Constraint, list[int]]]) -> np.ndarray:
        """int32 [rows, words], a bit for each token. An answer has a row, and one for each drafted token."""
        jobs, rows = [], 0
        for constraint, draft in answers:
            jobs.append((constraint.matcher, rows, draft))
            rows += 1 + len(draft)
        masks = np.full((rows, self._words), -1, np.int32)
        if plain := [(matcher, row) for matcher, row, draft in jobs if not draft]:
            fill_next_token_bitmask_par(self._threads, plain, masks)
        if drafted := [job for job in jobs if job[2]]:
            fill_next_token_bitmask_par_with_draft_tokens(self._threads, drafted, masks)
        return masks


def _explained(matcher: LLMatcher) -> str:
    """Without the excerpt of our grammar that llguidance adds."""
    error = re.sub(r"^at \d+\(\d+\): |\n *\d+ \| (?s:.*)", "", matcher.get_error())
    return textwrap.shorten(error, 400)
