"""One sequence being generated, and what the caller receives from it."""

import copy
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from pagedcl.cache.block_manager import BlockList
from pagedcl.cache.prefixes import PrefixHashes
from pagedcl.cl_kernels.sampling import Adjustments, SamplingParams
from pagedcl.engine.options import Options
from pagedcl.engine.penalties import seen_in_prompt, with_generated
from pagedcl.engine.text import TextStream
from pagedcl.errors import Error

if TYPE_CHECKING:
    from pagedcl.engine.chat.constraint import Constraint

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]
Listener: TypeAlias = Callable[["Completion"], object]
Drafts: TypeAlias = dict["Request", list[int]]  # guesses at the tokens that follow each one's last

_COLDEST = 1e-5  # a lower temperature is greedy


class LogProbabilities(NamedTuple):
    chosen: float
    top: dict[int, float]  # by token, likeliest first

    @classmethod
    def of(cls, choice: np.void, alternatives: int) -> "LogProbabilities":
        """From a row of the sampler's choices."""
        top = zip(choice["top_tokens"].tolist(), choice["top_log_probabilities"].tolist(), strict=True)
        return cls(float(choice["log_probability"]), dict(list(top)[:alternatives]))


@dataclass
class Completion:
    """The new tokens of one sample or, while it streams, those since the last delta."""

    index: int = 0  # of the prompt
    sample: int = 0  # among the prompt's `n`
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    logprobs: list[LogProbabilities] = field(default_factory=list)  # for each token, if asked for
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    error: Error | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    # For each token of the prompt, if asked for. Nothing predicts the first. Only the first delta has them.
    prompt_logprobs: list[LogProbabilities | None] = field(default_factory=list)

    def extend(self, delta: "Completion") -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.reasoning += delta.reasoning
        self.tool_calls += delta.tool_calls
        self.prompt_logprobs += delta.prompt_logprobs
        self.finish_reason, self.error = delta.finish_reason, delta.error
        self.cached_tokens = delta.cached_tokens


@dataclass(eq=False)
class Request:
    """A handle for `LLM.cancel` and `LLM.fork`. `completion` holds what it has generated so far."""

    completion: Completion
    options: Options
    max_length: int  # of the prompt and the answer together
    prompt: list[int] = field(repr=False)  # its samples and forks share this list
    hashes: PrefixHashes = field(repr=False)
    text: TextStream | None = field(repr=False)
    listener: Listener | None = field(repr=False)
    answer: list[int] = field(default_factory=list, repr=False)  # as far as the host has read it
    seen: np.ndarray | None = field(default=None, repr=False)  # for penalties
    constraint: "Constraint | None" = field(default=None, repr=False)
    # The prompt's log-probabilities as far as they are known, if asked for. Its samples share this list.
    scores: list[LogProbabilities | None] | None = field(default=None, repr=False)
    blocks: BlockList = field(default_factory=BlockList, repr=False)
    followers: deque["Request"] = field(default_factory=deque, repr=False)  # samples awaiting its prompt
    unread_row: int | None = None  # the row of the running step in which its next token is being chosen

    def __post_init__(self) -> None:
        seed = secrets.randbits(64) if self.options.seed is None else self.options.seed
        digest = blake2b(f"{seed:x} {self.completion.sample}".encode(), digest_size=8).digest()
        self._params = _sampling_params(self.options, int.from_bytes(digest, "little"))
        if self.options.penalizes and self.seen is None:
            self.seen = seen_in_prompt(self.prompt)

    @property
    def finished(self) -> bool:
        return self.completion.finish_reason is not None

    @property
    def length(self) -> int:
        """Its tokens, counting one that is known only to the device."""
        return len(self.prompt) + len(self.answer) + (self.unread_row is not None)

    @property
    def ready(self) -> int:
        """How many tokens a step could take from it."""
        # Followers fork before the prompt's last token, from which each draws a token of its own.
        return min(self.length - bool(self.followers), self.max_length - 1) - self.blocks.length

    @property
    def first_unscored(self) -> int | None:
        """The first position of the prompt whose logits it still needs, to score the token after it."""
        if self.scores is None or len(self.scores) == len(self.prompt):
            return None
        return len(self.scores) - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """Those of this range that the host knows."""
        prompt_end = len(self.prompt)
        if start >= prompt_end:
            return self.answer[start - prompt_end : end - prompt_end]
        return self.prompt[start:end] + self.answer[: max(end - prompt_end, 0)]

    def forked(self, options: Options, sample: int, listener: Listener | None) -> "Request":
        """A copy that has no blocks yet."""
        done = self.completion
        lists = {name: value[:] for name, value in vars(done).items() if isinstance(value, list)}
        completion = replace(done, sample=sample, **lists)  # type: ignore[arg-type]
        hashes, text, answer = self.hashes.copy(), copy.copy(self.text), self.answer[:]
        return Request(
            completion,
            options,
            self.max_length,
            self.prompt,
            hashes,
            text,
            listener,
            answer=answer,
            seen=self.seen,
            constraint=copy.copy(self.constraint),
            scores=self.scores,
        )

    def sampling_params(self, drafted: int = 0) -> SamplingParams:
        """How to choose its next token, or the one after so many more."""
        params = self._params
        if not params.temperature:
            return params
        return SamplingParams(params.seed, len(self.answer) + drafted, *params[2:])

    def scoring_params(self, position: int) -> SamplingParams:
        """How to score the token that follows this position of the prompt."""
        count = self.options.prompt_logprobs or 0
        return SamplingParams(top_count=count, given_token=self.prompt[position + 1])

    def adjustments(self, draft: Sequence[int] = ()) -> Adjustments | None:
        """What changes the logits of its next token, or of the one after this draft."""
        if self.seen is None and not self.options.logit_bias and not self.constraint:
            return None
        seen = None if self.seen is None else reduce(with_generated, draft, self.seen)
        mask = self.constraint.mask(draft) if self.constraint else None
        return Adjustments(seen, self.options.logit_bias.table, mask)

    def accept(self, token: int, choices: np.ndarray, row: int, eos_token_ids: frozenset[int]) -> Completion:
        """Take the token that the sampler chose in this row, and return it as the next delta."""
        options = self.options
        self.answer.append(token)
        self.hashes.extend([token])
        if self.seen is not None:
            self.seen = with_generated(self.seen, token)
        heeds_eos = self.constraint is not None or not options.ignore_eos  # no grammar goes on after it
        is_end = token in options.stop_token_ids or (token in eos_token_ids and heeds_eos)
        if self.constraint and not is_end:
            self.constraint.accept(token)
        reason: FinishReason | None = None
        if is_end or (self.constraint and self.constraint.is_complete):
            reason = "stop"
        elif len(self.prompt) + len(self.answer) == self.max_length:
            reason = "length"
        delta = self._delta([] if is_end else [token], reason, [token])
        if options.logprobs is not None:
            delta.logprobs = [LogProbabilities.of(choices[row], options.logprobs)]
        self.completion.extend(delta)
        return delta

    def end(self, reason: FinishReason, error: Error | None = None) -> Completion:
        """Finish without another token, and return the last delta."""
        delta = self._delta([], reason, [])
        delta.finish_reason, delta.error = reason, error
        self.completion.extend(delta)
        return delta

    def _delta(self, text_tokens: list[int], reason: FinishReason | None, token_ids: list[int]) -> Completion:
        whole = self.completion
        delta = Completion(
            whole.index,
            whole.sample,
            text=self.text.add(text_tokens, reason is not None, reason != "stop") if self.text else "",
            token_ids=token_ids,
            finish_reason="stop" if self.text and self.text.stopped else reason,
            prompt_tokens=whole.prompt_tokens,
            cached_tokens=whole.cached_tokens,
        )
        if self.text and self.text.parser:
            delta.reasoning, delta.tool_calls = self.text.parser.take()
        if self.scores and not whole.prompt_logprobs and self.first_unscored is None:
            delta.prompt_logprobs = self.scores[:]
        return delta


def _sampling_params(options: Options, seed: int) -> SamplingParams:
    params = SamplingParams(
        repetition=options.repetition_penalty,
        presence=options.presence_penalty,
        frequency=options.frequency_penalty,
        top_count=-1 if options.logprobs is None else options.logprobs,
    )
    if options.temperature < _COLDEST or options.top_k == 1:
        return params
    return params._replace(
        seed=seed,
        temperature=options.temperature,
        top_k=min(options.top_k, 2**31 - 1),
        top_p=options.top_p,
        min_p=options.min_p,
    )
