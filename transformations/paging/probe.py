"""Runs the masks and other per-step values on pretended steps, to see how far their fits hold."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.fits import Fit, MaskFit, OutOfRange, ProbeInputs
from pagedcl.transformations.paging.flow import Assumption, Flow
from pagedcl.transformations.paging.static_model import BATCH, NEW, TOTAL, StaticModel
from pagedcl.transformations.paging.step_values import StepValues
from pagedcl.transformations.paging.token_fits import BranchFit

LONGEST = 1 << 20
LONGEST_WITH_ALIBI = 1 << 16  # such a mask has a row for each head
# A fit that fails sooner than this would turn ordinary prompts away, so SDPA serves them better.
SHORTEST_USEFUL = 2048
_LONGEST_PREFILL = 300  # longer sequences are probed with a few queries over a pretended past

Key = tuple[int, Fit]  # the place of a value, and what was first assumed of it
Fits = dict[Key, Fit]


class _FoundChunks(Exception):
    """A mask that looked causal starts anew after `size` tokens. `fit` is what to assume of it instead."""

    def __init__(self, key: Key, size: int) -> None:
        _, assumed = self.key = key
        assert isinstance(assumed, MaskFit)
        self.fit = dataclasses.replace(assumed, chunk=size)


class Probe:
    """Holds a fit for each distinct assumption, and refines them all on the same steps."""

    def __init__(self, static: StaticModel, flow: Flow, assumptions: Sequence[Assumption]) -> None:
        self._static = static
        self.limit_reason: str | None = None  # why the fits end before the model does
        self.values = StepValues(static, flow, [assumption.value for assumption in assumptions])
        self.reads_padding = self.values.reads_padding
        self._readers = {self.key(assumption): assumption.node for assumption in reversed(assumptions)}
        self.fits = {self.key(assumption): assumption.fit for assumption in assumptions}

    def fit(self, assumption: Assumption) -> Fit:
        """What an assumption has been refined to."""
        return self.fits[self.key(assumption)]

    def verify(self) -> int:
        """Refines the fits on ever longer sequences, and returns the longest length at which they hold."""
        assumed = dict(self.fits)
        while True:
            try:
                return self._longest_that_holds()
            except _FoundChunks as found:  # start again, so that every step is checked against the chunks
                assumed[found.key] = found.fit
                self.fits = assumed

    def _longest_that_holds(self) -> int:
        sizes = self._static.sizes
        self._try([ProbeInputs(self._padded(sizes[BATCH], sizes[TOTAL]), sizes[NEW])])
        for total in (1, 2, 7, sizes[TOTAL]):
            self._try(self._steps(total))
        alibi = any(isinstance(fit, MaskFit) and len(fit.slopes or ()) > 1 for fit in self.fits.values())
        good, longest = sizes[TOTAL], LONGEST_WITH_ALIBI if alibi else LONGEST
        failure, bad, rejected = None, longest + 1, math.inf
        while good + 1 < bad:
            ladder = 8 * good + 1 if 16 * good < longest else longest
            total = (good + bad) // 2 if failure else ladder
            try:
                self._try(self._steps(total))
                good = total
            except Declined as declined:
                # Not the exception itself: through this frame it would keep replaced nodes alive in a cycle.
                failure, bad = (str(declined), declined.layer), total
                rejected = total if isinstance(declined, OutOfRange) else rejected
        # Little is lost where the model itself stops soon after the fit does.
        if failure and good < SHORTEST_USEFUL and rejected > 2 * good:
            raise Declined(f"beyond {good} tokens, {failure[0]}", failure[1])
        if good < longest and rejected > 2 * good:
            self.limit_reason = failure and failure[0]
        return good

    def key(self, assumption: Assumption) -> Key:
        """Equal assumptions about one value are probed once."""
        return self.values.places[assumption.value], assumption.fit

    def _steps(self, total: int) -> Iterator[ProbeInputs]:
        if total > _LONGEST_PREFILL:
            chunks = {fit.chunk for fit in self.fits.values() if isinstance(fit, MaskFit)}
            astride = {total - (total - 1) % chunk for chunk in chunks if 0 < chunk < total}
            for length in sorted({total, *astride}):
                yield ProbeInputs(np.ones((1, length), bool), new=2)
            return
        kept = self._padded(3, total)
        steps = [ProbeInputs(kept, new=total), ProbeInputs(kept[:2], new=1, scrambled=True)]
        steps.append(ProbeInputs(kept[:1], new=1))
        if self._static.states and self.reads_padding and self._static.sizes[BATCH] > 1:
            steps.append(ProbeInputs(kept[:2] & [[True], [False]], new=1))
        if total > 6:
            steps.append(ProbeInputs(kept, new=4, scrambled=True))
            if self.reads_padding:
                holes = np.ones_like(kept)
                holes[-1, [1, total - 3]] = False
                steps.append(ProbeInputs(holes, new=4))
        for step in steps:
            if self._static.sizes[BATCH] > 1:
                yield step
            else:
                yield from (dataclasses.replace(step, kept=row[None]) for row in step.kept)

    def _padded(self, batch: int, total: int) -> np.ndarray:
        """Each sequence but the first is padded on the left, and the third on the right too."""
        kept = np.ones((batch, total), bool)
        if self.reads_padding:
            for row in range(1, batch):
                kept[row, : min(2 * row, total - 1)] = False
            kept[2:3, -1] = False
        return kept

    def _try(self, steps: Iterable[ProbeInputs]) -> None:
        """Refines every fit on every step, or raises and changes nothing."""
        fits = self._refined(self.fits, steps)
        for key in fits:
            fit, before = fits[key], self.fits[key]
            if (
                isinstance(fit, BranchFit)
                and isinstance(before, BranchFit)
                and fit.switch
                and not before.switch
            ):
                fits = self._with_exact_switch(fits, key)
        self.fits = fits

    def _with_exact_switch(self, fits: Fits, key: Key) -> Fits:
        """Finds where a value switches, and checks that the furthest position alone decides it."""

        def at(total: int, *positions: list[int]) -> ProbeInputs:
            given = np.array(positions[-self._static.sizes[BATCH] :])
            return ProbeInputs(np.ones((len(given), total), bool), new=2, given_positions=given)

        while isinstance(fit := fits[key], BranchFit):
            low, high = fit.stretches[0].last, fit.stretches[1].first
            if low + 1 == high:
                break
            fits = self._refined(fits, [at(2, [0, (low + high) // 2])])
        steps = [
            at(2, [0, 1], [high, 0]),
            at(2, [0, high], [0, 1]),
            at(high + 2, [0, low]),
            at(2, [0, 2 * high]),
        ]
        return self._refined(fits, steps)

    def _refined(self, fits: Fits, steps: Iterable[ProbeInputs]) -> Fits:
        fits = dict(fits)
        for step in steps:
            results = self.values.run(step)
            for key, fit in fits.items():
                place, _ = key
                try:
                    fits[key] = fit.refined(results[place], step)
                except Declined as declined:
                    may_have_chunks = isinstance(fit, MaskFit) and not fit.chunk
                    if may_have_chunks and (size := self._chunk_size(key, step.sizes[TOTAL])):
                        raise _FoundChunks(key, size) from None
                    reader, layers = self._readers[key], [layer.node for layer in self._static.layers]
                    declined.layer = layers.index(reader) if reader in layers else None
                    raise
        return fits

    def _chunk_size(self, key: Key, total: int) -> int:
        """The first position that does not see key 0, if it sees only itself. Else 0."""
        place, fit = key
        assert isinstance(fit, MaskFit)

        def visible(position: int) -> np.ndarray:
            step = ProbeInputs(np.ones((1, position + 1), bool), new=1)
            return fit.visible_to_last(self.values.run(step)[place], step)

        try:
            if visible(total - 1)[0]:
                return 0
            first = bisect.bisect_left(range(total), True, key=lambda position: not visible(position)[0])
            return first if visible(first).sum() == 1 else 0
        except OutOfRange:
            return 0
