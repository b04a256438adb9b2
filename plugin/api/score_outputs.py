"""The scores of a model from OpenVINO's paging pass, which the attention kernels give beside the graph."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from pagedcl.runtime.paged_runner import Binding
from pagedcl.runtime.step import StepInputs
from pagedcl.transformations.adopt_paged import Scores

Output = TypeVar("Output")


def plan_scores(scores: Scores, prepared: Binding, step: StepInputs, inputs: Sequence[np.ndarray]) -> None:
    """A prepared step counts each sequence's last token. This plans it again if the caller has windows."""
    windows = None if scores.window_input is None else inputs[scores.window_input]
    if windows is not None and windows.dtype.kind in "iu" and windows.size:  # it may be left out, or empty
        table = step.past_lens, step.subsequence_begins, step.block_tables[0], step.block_table_begins
        for attention, plan in prepared.plans.values():
            attention.plan(*table, score_window=windows, into=plan)


def count_keys(step: StepInputs) -> int:
    return int(np.sum(step.past_lens)) + step.num_tokens


def download_scores(scores: Scores, prepared: Binding, step: StepInputs) -> list[np.ndarray]:
    device = next(iter(prepared.plans.values()))[0].device
    shape = (count_keys(step),)
    return [device.download(prepared.scores[cache], shape, np.float32) for cache in scores.caches.values()]


def in_model_order(scores: Scores, others: Sequence[Output], of_scores: Sequence[Output]) -> list[Output]:
    outputs = list(others)
    for position, output in zip(scores.caches, of_scores, strict=True):
        outputs.insert(position, output)
    return outputs
