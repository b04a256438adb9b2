"""Each key's share of the attention: the table of sequences that key_scores.cl reads, and its launch."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import check_range, integers, on_host, whole_number
from pagedcl.cl_kernels.attention.config import Variant
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.kernel import Operands, Sections, is_aligned, tensor_arguments
from pagedcl.cl_kernels.attention.layout import Layout
from pagedcl.cl_kernels.attention.masks import Masks
from pagedcl.cl_kernels.attention.planner import (
    FIRST_BLOCK,
    FIRST_ROW,
    ITEM_FIELDS,
    KEY_BEGIN,
    KEY_END,
    ORIGIN,
    PAST,
    ROWS,
    Sequences,
)
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.launch import Launch
from pagedcl.errors import CapacityError, InputError

_HEADER_INTS = 4
_FIRST_TILE, _FIRST_SCORE, _CAUSAL, _UNUSED, _SEQUENCE_INTS = range(len(ITEM_FIELDS), len(ITEM_FIELDS) + 5)
_TILE_ROWS = 4
_WORK_GROUP = 128
_GROUPS_A_CORE = 16


def read_score_windows(windows: Any, count: int) -> np.ndarray | int:
    """From one number, or one for each sequence."""
    if isinstance(windows, int):
        return whole_number(windows, "score_window", 0)
    windows = integers(np.atleast_1d(on_host(windows, "score_window")), "score_window")
    if len(windows) not in (1, count):
        raise InputError(f"score_window must be one number, or {count}: one for each sequence")
    check_range(windows, "score_window", 0, 2**31)
    return windows.copy()


def table_bytes(sequences: int) -> int:
    return 4 * (_HEADER_INTS + sequences * _SEQUENCE_INTS)


def score_table(
    sequences: Sequences, masks: Masks | None, score_windows: np.ndarray | int, group: int, window: int
) -> np.ndarray:
    keys = sequences.keys.astype(np.int64)
    if keys.sum() >= 2**31:
        raise CapacityError(f"{keys.sum():,} keys are too many for their scores in one step")
    tokens, tiles = np.minimum(score_windows, sequences.queries), -(-keys // 16)
    table = np.zeros((len(keys), _SEQUENCE_INTS), np.int32)
    fields = table.T
    fields[ORIGIN], fields[PAST], fields[FIRST_BLOCK] = sequences[1:4]
    fields[FIRST_ROW], fields[ROWS] = (sequences.queries - tokens) * group, tokens * group
    fields[KEY_BEGIN], fields[KEY_END] = np.maximum(keys - tokens - window + 1, 0), keys
    fields[_FIRST_TILE], fields[_FIRST_SCORE] = tiles.cumsum() - tiles, keys.cumsum() - keys
    fields[_CAUSAL] = ~masks.is_masked if masks else True
    return np.concatenate([[len(keys), tiles.sum(), 0, 0], table.ravel()])


def bind_key_scores(
    device: Device,
    stored: Geometry,
    scoring: Scoring,
    operands: Operands,
    table: cl.Buffer,
    blocks: tuple[cl.Buffer, int],
    scores: cl.Buffer,
) -> Launch:
    variant = Variant(scoring.switches, operands.mask_type, is_aligned(stored, operands))
    sections = Sections(0, 0, 0, blocks[1], 0, 0, 0)
    arguments = (*tensor_arguments(scoring, operands, table, blocks[0], sections, None), scores)
    size = _work_group(device)
    grid = _GROUPS_A_CORE * device.caps.cores * size
    return Launch(_program(device, stored, variant), "key_scores", arguments, (grid,), (size,))


def _work_group(device: Device) -> int:
    return min(_WORK_GROUP, device.caps.max_work_group // 16 * 16)


@lru_cache(maxsize=256)
def _program(device: Device, geometry: Geometry, variant: Variant) -> cl.Program:
    defines: Defines = {
        **dict(variant.switches),
        "MASK": "none",
        "NEW_MASK": variant.mask_type == "new",
        "ALIGNED": variant.aligned,
        "ELEMENT_IS_OPERAND": False,
        "GROUP": geometry.group,
        "WORK_GROUP": _work_group(device),
        "LANES": 16,
        "TILE_ROWS": _TILE_ROWS,
        "ROWS": _TILE_ROWS,
        "KEY_TILES": 1,
        "KEYS": 16,
        "UNROLL_TILES": device.caps.is_gpu,
        "UNROLL_DEPTH": 1,
    }
    return Layout.of(device, geometry).build(device, "attention/key_scores.cl", defines)
