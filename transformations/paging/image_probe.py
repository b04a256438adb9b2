"""Finds what the kinds of tokens do to the masks, once those are proved for text."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from pagedcl.transformations.images import KINDS, Images
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.fits import MaskFit, ProbeInputs
from pagedcl.transformations.paging.flow import Assumption
from pagedcl.transformations.paging.probe import Probe
from pagedcl.transformations.paging.static_model import BATCH, StaticModel

_LONGEST_IMAGE = 2048  # its mask is evaluated whole
# Each kind alone and beside the others, and several images of one kind.
_PATTERN = (1, 1, 1, 0, 2, 2, 0, 3, 3, 0, 1, 1, 2, 2, 0, 1, 0, 0, 3, 1, 1, 3, 0, 2, 3, 0, 1, 1, 1, 1, 0)
_LONGEST_IN_PATTERN = 4


def find_images(
    static: StaticModel, probe: Probe, of_masks: Sequence[Assumption], context_limit: int
) -> Images | None:
    """The rule that gives each layer's mask on every probe, if there is one."""
    fits, masks = probe.fits, list(map(probe.key, of_masks))
    text = {key: fit for key, fit in fits.items() if isinstance(fit, MaskFit)}
    longest = min(_LONGEST_IMAGE, context_limit - 2, *(fit.window for fit in text.values() if fit.window))
    if longest < _LONGEST_IN_PATTERN or any(fit.chunk or any(fit.slopes or ()) for fit in text.values()):
        return None
    causal = Images((), False, longest)
    rules = [
        dataclasses.replace(causal, kinds=kinds, from_start=from_start)
        for count in range(1, len(KINDS))
        for kinds in combinations(KINDS[1:], count)
        for from_start in (False, True)
    ]
    holding = dict.fromkeys(text, (causal, *rules))
    try:
        for kept, kinds in _steps(static, probe.reads_padding, longest, context_limit):
            step = ProbeInputs(kept, kinds.shape[1], kinds=kinds)
            results = probe.values.run(step)
            for key, fit in fits.items():
                place, _ = key
                value = results[place]
                if key in text:
                    holding[key] = tuple(
                        rule
                        for rule in holding[key]
                        if text[key].holds(value, step, rule.sees_ahead(kinds, kept))
                    )
                else:
                    fit.refined(value, step)
    except Declined:
        return None
    layers = tuple(number for number, key in enumerate(masks) if causal not in holding[key])
    for number, layer in enumerate(static.layers):
        if layer.writer is not None and (number in layers) != (layer.writer in layers):
            return None  # a runtime tells layers apart by their caches
    shared = (rule for rule in (causal, *rules) if all(rule in holding[masks[number]] for number in layers))
    return next((dataclasses.replace(rule, layers=layers) for rule in shared), None)


def _steps(
    static: StaticModel, reads_padding: bool, longest: int, context_limit: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """What is kept and the kinds, of steps that no rule has a problem with. The cheap ones come first."""
    new = len(_PATTERN)
    for past in (0, 1, 11, new, longest + new):
        if past + new > context_limit:
            continue
        kinds = np.stack([np.roll(_PATTERN, shift) for shift in (0, 5, 16)])
        kept = np.ones((3, past + new), bool)
        if reads_padding:  # on the left, and in the last row on the right too
            kept[1:, :3] = kept[2, -1] = False
            kinds[~kept[:, past:]] = 0
            if past < new:
                kinds[~kept[:, :new]] = 0
        yield from (
            [(kept, kinds)] if static.sizes[BATCH] > 1 else zip(kept[:, None], kinds[:, None], strict=True)
        )
    for total, row in [(longest + 2, [0, *[1] * longest, 0]), (3, [1]), (context_limit, [1, 1])]:
        yield np.ones((1, total), bool), np.array([row])
