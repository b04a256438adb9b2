"""Hypotheses about the values that a step makes from its lengths, and that each token then reads."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.fits import DEPENDS_ON_LENGTH, ProbeInputs, same_for_each_token
from pagedcl.transformations.paging.static_model import POSITION_INPUT
from pagedcl.transformations.report import LEADING_MASK, PADDED_POSITIONS, TOKEN_POSITIONS, leading_mask

PADDING_MASK = "the padding mask"
_COUNTED = (TOKEN_POSITIONS, PADDED_POSITIONS)
_NOT_A_POSITION = "a value outside attention depends on the step, and is not each token's position"


@dataclass(frozen=True)
class PositionFit:
    """There is one value a token: slope * position + offset, by either way of counting, or else a mask.

    A line need only hold for the tokens that are kept. A mask holds for padding too.
    """

    lines: tuple[tuple[str, float, float], ...] | None = None  # (input name, slope, offset)
    masks: tuple[str, ...] = (PADDING_MASK, LEADING_MASK)

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        kept, lines = step.new_kept, self.lines
        if value.size not in (step.new, kept.size):
            raise Declined(_NOT_A_POSITION)
        everywhere = np.broadcast_to(value.reshape(-1, step.new), kept.shape)
        values = everywhere[kept].astype(np.float64)
        positions = {name: counted[kept] for name, counted in step.positions.items()}
        if lines is None:
            slope = values[1] - values[0]
            lines = tuple((name, slope, values[0] - slope * at[0]) for name, at in positions.items())
        lines = tuple(
            (name, slope, offset)
            for name, slope, offset in lines
            if np.allclose(values, slope * positions[name] + offset, rtol=2e-7, atol=0)
        )
        expected = {PADDING_MASK: kept, LEADING_MASK: leading_mask(step.kept, step.new)}
        masks = tuple(name for name in self.masks if np.array_equal(everywhere, expected[name]))
        if not lines and not masks:
            raise Declined(_NOT_A_POSITION)
        return replace(self, lines=lines, masks=masks)


@dataclass(frozen=True)
class AnglesFit:
    """Each token has a row of values, and each column is a multiple of one of the token's positions.

    That is RoPE over several axes, however its sections are put together.
    """

    token_axes: tuple[int, ...]  # of the batch, then of the sequence
    position_axes: int
    slopes: np.ndarray | None = field(default=None, compare=False)  # [sources, columns]; NaN once refuted

    @property
    def sources(self) -> list[tuple[str, int]]:
        """The input and the axis of it that each row of `slopes` is for."""
        return [(name, 0) for name in _COUNTED] + [
            (POSITION_INPUT, axis) for axis in range(self.position_axes)
        ]

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        kept = step.new_kept
        first = np.moveaxis(value, self.token_axes, range(len(self.token_axes)))
        columns = int(np.prod(first.shape[len(self.token_axes) :]))
        if first.size not in (step.new * columns, kept.size * columns):
            raise Declined(_NOT_A_POSITION)
        rows = np.broadcast_to(first.reshape(-1, step.new, columns), (*kept.shape, columns))[kept]
        counted = np.stack([step.positions[name] for name in _COUNTED], axis=2)
        sources = np.concatenate([counted, step.position_ids(self.position_axes)], axis=2)[kept].T
        slopes = rows[sources.argmax(1)] / sources.max(1)[:, None] if self.slopes is None else self.slopes
        holds = np.isclose(rows, sources[..., None] * slopes[:, None], rtol=3e-7, atol=0).all(axis=1)
        if not holds.any(axis=0).all():
            raise Declined(_NOT_A_POSITION)
        # Position 1 shows a slope exactly, and a long context magnifies the last bit.
        slopes = np.where((sources == 1).any(1)[:, None], rows[(sources == 1).argmax(1)], slopes)
        return replace(self, slopes=np.where(holds, slopes, np.nan))


class Stretch(NamedTuple):
    """A value, and the least and the most that the furthest position has been with it."""

    value: np.ndarray
    first: int
    last: int


@dataclass(frozen=True)
class BranchFit:
    """The value is a constant, the same for each token, but for two branches that models take.

    It may be another in a step of one token. And if `position_axes` is given, it may be another from the
    point on where the furthest of the step's position_ids passes a switch, as in LongRoPE.
    """

    token_axes: tuple[int, ...] = ()
    position_axes: int = 0
    stretches: tuple[Stretch, ...] = field(default=(), compare=False)  # one or two, in order
    alone: np.ndarray | None = field(default=None, compare=False)  # in a step of one token

    @property
    def switch(self) -> int | None:
        """The least furthest position that has been seen to give the second value."""
        return self.stretches[1].first if len(self.stretches) > 1 else None

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        one = same_for_each_token(value, self.token_axes)
        furthest = int(step.position_ids(self.position_axes).max(initial=0))
        known = [each for each in self.stretches if np.array_equal(each.value, one)]
        if step.new_kept.size == 1 and self.switch is None:
            if self.alone is not None and not np.array_equal(self.alone, one):
                raise Declined(DEPENDS_ON_LENGTH)
            return replace(self, alone=one)
        seen = [furthest, *(end for each in known for end in (each.first, each.last))]
        others = [each for each in self.stretches if not np.array_equal(each.value, one)]
        stretches = sorted([*others, Stretch(one, min(seen), max(seen))], key=lambda each: each.first)
        if len(stretches) > 1:
            early, late, *more = stretches
            branches_twice = self.alone is not None and not np.array_equal(self.alone, early.value)
            if more or branches_twice or early.last >= late.first or early.value.shape != late.value.shape:
                raise Declined(DEPENDS_ON_LENGTH)
        return replace(self, stretches=tuple(stretches))
