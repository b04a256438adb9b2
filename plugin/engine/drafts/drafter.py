"""What every source of drafts does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from pagedcl.cl_kernels.sampling import Sampler
from pagedcl.engine.request import Drafts, Request
from pagedcl.runtime.decoder import PagedDecoder

LONGEST_DRAFT = 7
_NEWEST_WEIGHT = 0.15  # of one token, in the moving average of acceptance


class Drafter(ABC):
    cost = 0.0  # of guessing one token, as a share of a step
    models: Sequence[tuple[PagedDecoder, Sampler]] = ()  # that it runs

    @abstractmethod
    def acceptance(self, request: Request) -> float:
        """The chance that a guess is right, if those before it are. It is 0 if there would be no guess."""

    @abstractmethod
    def draft(self, lengths: Mapping[Request, int]) -> Drafts:
        """Up to this many tokens for each request. `acceptance` has seen it since its last token was read."""

    @abstractmethod
    def forget(self, request: Request) -> None:
        """It has finished."""

    @abstractmethod
    def restart(self) -> None:
        """A step stopped halfway, so trust nothing."""


def count_right(guess: Sequence[int], actual: Sequence[int]) -> int:
    """How many tokens they begin with in common."""
    wrong = (count for count, (one, other) in enumerate(zip(guess, actual, strict=False)) if one != other)
    return next(wrong, min(len(guess), len(actual)))


def scored(acceptance: float, guess: Sequence[int], actual: Sequence[int]) -> float:
    """The moving average after a guess, which counts up to its first wrong token."""
    right = count_right(guess, actual)
    acceptance = 1 - (1 - acceptance) * (1 - _NEWEST_WEIGHT) ** right
    return acceptance * (1 - _NEWEST_WEIGHT) if right < min(len(guess), len(actual)) else acceptance
