"""One sequence being generated, and what the caller receives from it."""

import copy
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pagedcl.cache.block_manager import BlockList
from pagedcl.cl_kernels.sampling import Rule
from pagedcl.engine.options import Options
from pagedcl.engine.text import TextStream
from pagedcl.errors import Error

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]
Listener: TypeAlias = Callable[["Completion"], object]

_COLDEST = 1e-5  # a lower temperature is greedy
_GREEDY = Rule()


class LogProbabilities(NamedTuple):
    chosen: float
    top: dict[int, float]  # by token, likeliest first


@dataclass
class Completion:
    """The new tokens of one sample or, while it streams, those since the last piece."""

    index: int = 0  # of the prompt
    sample: int = 0  # among the prompt's `n`
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    logprobs: list[LogProbabilities] = field(default_factory=list)  # for each token, if asked for
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    error: Error | None = None

    def extend(self, piece: "Completion") -> None:
        self.text += piece.text
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.finish_reason, self.error = piece.finish_reason, piece.error
        self.cached_tokens = piece.cached_tokens


@dataclass(eq=False)
class Request:
    """A handle for `LLM.cancel` and `LLM.fork`. `completion` holds what it has generated so far."""

    completion: Completion
    options: Options
    tokens: list[int] = field(repr=False)  # the prompt, then the answer as far as the host has read it
    max_length: int  # of `tokens`
    text: TextStream | None = field(repr=False)
    listener: Listener | None = field(repr=False)
    blocks: BlockList = field(default_factory=BlockList, repr=False)
    followers: list["Request"] = field(default_factory=list, repr=False)  # samples awaiting its prompt
    unread_row: int | None = None  # the row of the running step in which its next token is being chosen

    def __post_init__(self) -> None:
        seed = secrets.randbits(64) if self.options.seed is None else self.options.seed
        digest = blake2b(f"{seed:x} {self.completion.sample}".encode(), digest_size=8).digest()
        self._seed = int.from_bytes(digest, "little")

    @property
    def finished(self) -> bool:
        return self.completion.finish_reason is not None

    @property
    def length(self) -> int:
        """Its tokens, counting one that is known only to the device."""
        return len(self.tokens) + (self.unread_row is not None)

    @property
    def ready(self) -> int:
        """How many tokens a step could take from it."""
        # Followers fork before the prompt's last token, from which each draws a token of its own.
        return min(self.length - bool(self.followers), self.max_length - 1) - self.blocks.length

    def forked(self, options: Options, sample: int, listener: Listener | None) -> "Request":
        """A copy that has no blocks yet."""
        completion = copy.deepcopy(self.completion)
        completion.sample = sample
        return Request(
            completion, options, list(self.tokens), self.max_length, copy.copy(self.text), listener
        )

    def rule(self) -> Rule:
        """How to choose its next token, but for penalties."""
        options = self.options
        rule = _GREEDY if options.logprobs is None else Rule(top_count=options.logprobs)
        if options.temperature < _COLDEST or options.top_k == 1:
            return rule
        return rule._replace(
            seed=self._seed,
            draw=self.length - self.completion.prompt_tokens,
            temperature=options.temperature,
            top_k=min(options.top_k, 2**31 - 1),
            top_p=options.top_p,
            min_p=options.min_p,
        )

    def penalized(self, rule: Rule, seen_begin: int) -> tuple[Rule, np.ndarray]:
        """The rule with its penalties, and the entries of the sampler's `seen` that go with it."""
        tokens, where = np.unique(self.tokens, return_inverse=True)
        times_generated = np.bincount(where[self.completion.prompt_tokens :], minlength=len(tokens))
        rule = rule._replace(
            repetition=self.options.repetition_penalty,
            presence=self.options.presence_penalty,
            frequency=self.options.frequency_penalty,
            seen_begin=seen_begin,
            seen_end=seen_begin + len(tokens),
            unread_row=-1 if self.unread_row is None else self.unread_row,
        )
        return rule, np.stack([tokens, times_generated], axis=1).astype(np.int32)

    def accept(self, choice: np.void, eos_token_ids: frozenset[int]) -> Completion:
        """Take the token that the sampler chose, and return it as the next piece."""
        token = int(choice["token"])
        self.tokens.append(token)
        is_end = token in self.options.stop_token_ids or (
            token in eos_token_ids and not self.options.ignore_eos
        )
        reason: FinishReason | None = None
        if is_end or len(self.tokens) == self.max_length:
            reason = "stop" if is_end else "length"
        piece = self._piece([] if is_end else [token], reason)
        piece.token_ids = [token]
        if (count := self.options.logprobs) is not None:
            top = zip(choice["top_tokens"].tolist(), choice["top_log_probabilities"].tolist(), strict=True)
            piece.logprobs = [LogProbabilities(float(choice["log_probability"]), dict(list(top)[:count]))]
        self.completion.extend(piece)
        return piece

    def end(self, reason: FinishReason, error: Error | None = None) -> Completion:
        """Finish without another token, and return the last piece."""
        piece = self._piece([], reason)
        piece.finish_reason, piece.error = reason, error
        self.completion.extend(piece)
        return piece

    def _piece(self, spoken: list[int], reason: FinishReason | None) -> Completion:
        whole = self.completion
        return Completion(
            whole.index,
            whole.sample,
            text=self.text.add(spoken, last=reason is not None) if self.text else "",
            finish_reason="stop" if self.text and self.text.stopped else reason,
            prompt_tokens=whole.prompt_tokens,
            cached_tokens=whole.cached_tokens,
        )
