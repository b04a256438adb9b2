"""What the sampler is told about each row of logits, and how it is laid out for one upload."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_ROW = struct.Struct("Qifi5f2i6i")  # common.cl's SamplingParams
_NO_SPANS = (0,) * 6


class SamplingParams(NamedTuple):
    """How to choose from one row. The default is greedy."""

    seed: int = 0
    draw: int = 0  # how many tokens the sequence has drawn before
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition: float = 1
    presence: float = 0
    frequency: float = 0
    top_count: int = -1  # of log-probabilities; -1 for not even the chosen token's
    given_token: int = -1  # whose log-probability is reported in place of the chosen token's


class Adjustments(NamedTuple):
    """What changes one row's logits before the draw: arrays of 32-bit integers. See adjust.cl."""

    seen: np.ndarray | None = None  # [entries, 2]: a token to penalise, and how often it was generated
    bias: np.ndarray | None = None  # from `bias_table`
    mask: np.ndarray | None = None  # [words]: bit t % 32 of word t // 32 allows token t


def bias_table(biases: Mapping[int, float]) -> np.ndarray:
    """What to add to the logits of these tokens."""
    values = np.array(list(biases.values()), np.float32)
    return np.stack([np.array(list(biases), np.int32), values.view(np.int32)], axis=1)


def pack_rows(row_params: Sequence[SamplingParams], adjustments: Mapping[int, Adjustments]) -> bytes:
    """Each row's struct, and then the tables that they point to."""
    tables, spans, end = [], {}, len(row_params) * _ROW.size // 4
    for row, adjustment in adjustments.items():
        spans[row] = own = list[int]()
        for table in adjustment:
            if table is None:
                own += 0, 0
            else:
                own += end, table.nbytes // 4
                end += table.nbytes // 4
                tables.append(table.tobytes())
    rows = [_ROW.pack(*params, *spans.get(row, _NO_SPANS)) for row, params in enumerate(row_params)]
    return b"".join([*rows, *tables])
