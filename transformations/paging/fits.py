"""Hypotheses about a value. Each probe step refines a hypothesis, or refutes it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from pagedcl.transformations.graph import TO_THE_END
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.static_model import BATCH, NEW, PAST, TOTAL, Extent, Sizes
from pagedcl.transformations.report import PADDED_POSITIONS, TOKEN_POSITIONS, has_holes

# A score this far below its row's counts as masked. The mildest fill in use is -10,000.
_MASKED = -5000.0
_LARGEST_BIAS = 1e6
DEPENDS_ON_LENGTH = "a value outside attention depends on the length of the sequence or the batch"


class OutOfRange(Declined):
    """The model itself cannot run a sequence this long."""


@dataclass(frozen=True)
class ProbeInputs:
    """One pretended step of a batch."""

    kept: np.ndarray  # [batch, past + new], False at padding
    new: int
    scrambled: bool = False  # position_ids that count nothing, as a caller is free to pass
    given_positions: np.ndarray | None = None  # or these, [batch, new]
    kinds: np.ndarray | int = 0  # of the new tokens, [batch, new]; 0 is text

    @cached_property
    def sizes(self) -> Sizes:
        batch, total = self.kept.shape
        return Sizes({BATCH: batch, NEW: self.new, PAST: total - self.new, TOTAL: total})

    @cached_property
    def positions(self) -> dict[str, np.ndarray]:
        """The two ways to count the new tokens, each [batch, new]."""
        padding = np.count_nonzero(~self.kept[:, : -self.new], axis=1)[:, None]
        padded = np.arange(self.sizes[PAST], self.sizes[TOTAL]) + np.zeros_like(padding)
        unpadded = padded - padding - np.cumsum(~self.new_kept, axis=1)
        return {TOKEN_POSITIONS: np.maximum(unpadded, 0), PADDED_POSITIONS: padded}

    def position_ids(self, axes: int) -> np.ndarray:
        """[batch, new, axes]. Text has the same position on every axis, and an image has not."""
        counted = self.positions[TOKEN_POSITIONS] if self.given_positions is None else self.given_positions
        positions = counted[..., None].repeat(axes, axis=2)
        return (positions**2 + 1 + np.arange(axes)) % self.sizes[TOTAL] if self.scrambled else positions

    @property
    def new_kept(self) -> np.ndarray:
        return self.kept[:, -self.new :]


class Fit(Protocol):
    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        """The hypothesis after seeing one more value. The first step has the static model's sizes."""


@dataclass(frozen=True)
class ShapeFit:
    """Each element is a constant, or a multiple of the number of sequences or tokens."""

    extents: tuple[Extent, ...] | None = None

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        sizes = [int(size) for size in value.ravel()]
        # A huge bound has factors only by chance.
        extents = self.extents or tuple(Extent(n) if n >= TO_THE_END else step.sizes.extent(n) for n in sizes)
        counts_past = any({PAST, TOTAL}.intersection(extent.factors) for extent in extents)
        if counts_past or sizes != [extent.at(step.sizes) for extent in extents]:
            raise Declined("a shape outside attention depends on more than the number of new tokens")
        return replace(self, extents=extents)


@dataclass(frozen=True)
class ConstantFit:
    """The value is the same at every step, and all along the token axes."""

    token_axes: tuple[int, ...] = ()
    value: np.ndarray | None = field(default=None, compare=False)

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        one = same_for_each_token(value, self.token_axes)
        if self.value is not None and not np.array_equal(one, self.value):
            raise Declined(DEPENDS_ON_LENGTH)
        return replace(self, value=one)


def same_for_each_token(value: np.ndarray, token_axes: tuple[int, ...]) -> np.ndarray:
    one = value
    for axis in token_axes:
        one = one.take([0], axis)
    if not (value == one).all():
        raise Declined(DEPENDS_ON_LENGTH)
    return one


@dataclass(frozen=True)
class IndexFit:
    """The value indexes a table of this many rows."""

    rows: int

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        if value.max() >= self.rows:
            raise OutOfRange(f"the model has only {self.rows} positions")
        return self


@dataclass(frozen=True)
class MaskFit:
    """The mask is causal and hides padding, perhaps with a window and ALiBi, or else within chunks."""

    heads: int
    has_sinks: bool = False
    slopes: tuple[float, ...] | None = None  # one a head of the mask, all 0 without ALiBi
    window: int = 0
    chunk: int = 0
    reach: int = 0  # the most keys that a query has been seen to attend to

    @property
    def alibi_slopes(self) -> np.ndarray | None:
        return (
            np.broadcast_to(np.array(self.slopes, np.float32), self.heads) if any(self.slopes or ()) else None
        )

    def refined(self, value: np.ndarray, step: ProbeInputs) -> Self:
        if (self.window or any(self.slopes or ())) and has_holes(step.kept):
            return self  # the runtime refuses such a mask
        if 0 < self.chunk < step.sizes[TOTAL] and not step.kept.all():  # it refuses padded rows too
            step = replace(step, kept=step.kept & step.kept.all(axis=1, keepdims=True))
        bias, rounding = self._relative_bias(value, step)
        fit = self._extended(bias[0, :, -1, ::-1]) if step.kept[0].all() else self
        if not fit._gives(bias, rounding, step):
            raise Declined("its mask is not causal with at most a window, ALiBi and padding")
        return fit

    def holds(self, value: np.ndarray, step: ProbeInputs, sees_ahead: np.ndarray) -> bool:
        """Whether this is the mask, if each token also sees so many later ones: [batch, new]."""
        return self._gives(*self._relative_bias(value, step), step, sees_ahead[:, None, :, None])

    def _gives(
        self, bias: np.ndarray, rounding: np.ndarray, step: ProbeInputs, sees_ahead: np.ndarray | int = 0
    ) -> bool:
        queries = step.positions[PADDED_POSITIONS][0, :, None]
        distance = (queries - np.arange(step.sizes[TOTAL])).astype(np.float32)
        visible = (distance >= -sees_ahead) & (distance < (self.window or np.inf))
        if self.chunk:
            visible &= distance <= queries % self.chunk
        expected = np.maximum(-np.array(self.slopes, np.float32)[:, None, None] * distance, _MASKED)
        expected = np.where(visible & step.kept[:, None, None, :], expected, np.float32(_MASKED))
        wrong = ~(np.abs(bias - expected) <= rounding).all(axis=(1, 3))
        return not (wrong & step.new_kept).any()

    def visible_to_last(self, value: np.ndarray, step: ProbeInputs) -> np.ndarray:
        """[total]: the keys that the last query of the first sequence attends to, in any head."""
        bias, _ = self._relative_bias(value, step)
        return bias[0, :, -1].max(axis=0) > _MASKED

    def _relative_bias(self, mask: np.ndarray, step: ProbeInputs) -> tuple[np.ndarray, np.ndarray]:
        """[batch, heads or 1, new, total] less each query's bias for itself, and how inexact that is."""
        if mask.dtype == bool:
            mask = np.where(mask, np.float32(0), np.float32(-np.inf))
        mask = mask.astype(np.float32, copy=False)
        heads = self.heads if mask.ndim > 2 and mask.shape[-3] > 1 else 1
        try:
            mask = np.broadcast_to(mask, (step.sizes[BATCH], heads, step.new, step.sizes[TOTAL]))
        except ValueError:
            raise OutOfRange("its mask does not cover the keys") from None
        own = mask.diagonal(step.sizes[PAST], axis1=2, axis2=3)[..., None]
        if self.has_sinks and (own[..., 0].any(axis=1) & step.new_kept).any():
            raise Declined("its mask shifts whole rows, which changes the weight of its sinks")
        with np.errstate(invalid="ignore", over="ignore"):
            bias = np.maximum(mask - own, np.float32(_MASKED))
        return bias, 1e-6 * (1 + np.minimum(np.abs(own), _LARGEST_BIAS) + np.abs(bias))

    def _extended(self, by_distance: np.ndarray) -> Self:
        """Reads slopes and window from the biases of one query, given for each head from near to far."""
        total = by_distance.shape[1]
        seen = int(np.count_nonzero(by_distance > _MASKED, axis=1).max())
        slopes = self.slopes
        if slopes is None:
            farthest = max(seen - 1, 1)
            slopes = tuple(0.0 if seen < 2 else -float(bias) / farthest for bias in by_distance[:, farthest])
        # ALiBi alone takes far keys below the threshold, and that is no window.
        is_window = not self.chunk and self.reach <= seen < total and min(slopes) * seen < -_MASKED / 2
        window = self.window or (seen if is_window else 0)
        return replace(self, slopes=slopes, window=window, reach=max(self.reach, seen))
