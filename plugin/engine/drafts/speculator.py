"""Deciding which requests get a draft, and how long it is."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from pagedcl.cache.block_manager import Chunk
from pagedcl.engine.drafts.costs import StepCosts
from pagedcl.engine.drafts.drafter import LONGEST_DRAFT, Drafter
from pagedcl.engine.request import Drafts, Request

_MOST_TOKENS = 64  # in a step with drafts: a larger one waits for arithmetic, and no longer for memory
_WAIT_COST = 0.1  # of a step that is not enqueued ahead, in steps


def most_rows(max_sequences: int) -> int:
    """Of logits, in a step of this many sequences that may have drafts."""
    return max(max_sequences, min(max_sequences * (1 + LONGEST_DRAFT), _MOST_TOKENS))


class Speculator:
    """A request's draft comes from the first drafter whose guesses are worth verifying. There may be none."""

    def __init__(self, drafters: Sequence[Drafter], costs: StepCosts) -> None:
        self.drafters, self._costs = drafters, costs
        self.models = [model for drafter in drafters for model in drafter.models]

    def would_draft(self, running: Sequence[Request]) -> bool:
        """Whether to wait for their last tokens, going by those before."""
        if not self.drafters or len(running) >= _MOST_TOKENS:
            return False
        decoding = [request for request in running if request.ready == 1 and request.unread_row is not None]
        tokens = sum(request.ready for request in running)
        return any(self._lengths(drafter, decoding, tokens, len(decoding)) for drafter in self.drafters)

    def draft(self, chunks: Mapping[Request, Chunk]) -> Drafts:
        """For the requests that decode in this step. The host must know all their tokens."""
        drafts: Drafts = {}
        if self.drafters:
            decoding = [
                each for each, chunk in chunks.items() if each.answer and chunk.start == each.length - 1
            ]
            tokens = sum(chunk.end - chunk.start for chunk in chunks.values())
            for drafter in self.drafters:
                left = [request for request in decoding if request not in drafts]
                if lengths := self._lengths(drafter, left, tokens, len(decoding)):
                    drafts |= drafter.draft(lengths)
        return drafts

    def forget(self, request: Request) -> None:
        for drafter in self.drafters:
            drafter.forget(request)

    def restart(self) -> None:
        for drafter in self.drafters:
            drafter.restart()

    def _lengths(
        self, drafter: Drafter, requests: list[Request], tokens: int, decoding: int
    ) -> dict[Request, int]:
        lengths = {}
        for request in requests if tokens + decoding <= _MOST_TOKENS else ():
            best = _best_length(
                self._costs, round(drafter.acceptance(request), 2), drafter.cost, tokens, decoding
            )
            if (length := min(best, request.max_length - request.length - 1)) > 0:
                lengths[request] = length
        return lengths


@lru_cache(maxsize=4096)
def _best_length(costs: StepCosts, acceptance: float, guess_cost: float, tokens: int, decoding: int) -> int:
    """For the most tokens in a given time, if all decoding requests in a step of `tokens` draft alike."""
    speeds, useful = [tokens / costs.step(tokens)], float(tokens)
    for length in range(1, min(LONGEST_DRAFT, (_MOST_TOKENS - tokens) // decoding) + 1):
        useful += decoding * acceptance**length
        guessing = length * guess_cost * costs.step(decoding)
        speeds.append(useful / (guessing + costs.step(tokens + decoding * length) + _WAIT_COST))
    return speeds.index(max(speeds))
