"""Which format keeps a compressed weight compressed, and its scales and table in that format."""

import math
from collections.abc import Sequence

import numpy as np

from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.pieces import INTEGER_BIAS, TABLE_PAIRS, PieceFormat
from pagedcl.weight import Weight

_FLOAT_FORMATS = {"f8e4m3": "e4m3", "f8e5m2": "e5m2", "f4e2m1": "e2m1"}
_TABLE_EXPONENT = 4  # a table's largest entry is stored as 8 to 16, like a 4-bit integer
_MOST_ZERO_POINT = 1000  # f16 holds 1024 + such a whole number exactly


def format_for_codes(matrices: Sequence[Weight], dtype: str) -> PieceFormat | None:
    """Codes are unpacked by their bits where that is exact, and are otherwise looked up in a table."""
    first = matrices[0]
    if not first.code_type or any(each.format != first.format for each in matrices):
        return None
    if first.groups > 1 and first.inputs % (16 * first.groups):  # a tile of 16 inputs has one scale
        return None
    table, largest = PieceFormat.choose(f"table{first.bits}", dtype), 0.0
    whole, operand = True, table.operand
    for matrix in matrices:
        zero_points = np.asarray(matrix.zero_points, np.float32)
        largest = max(largest, float(np.abs(zero_points).max()))
        whole &= bool((zero_points == np.rint(zero_points)).all())
    if first.code_type in _FLOAT_FORMATS and not largest:
        return PieceFormat(_FLOAT_FORMATS[first.code_type], operand)
    if first.has_integers and (operand == "f32" or (whole and largest + first.sign_bit < _MOST_ZERO_POINT)):
        return PieceFormat(f"u{first.bits}", operand)
    return table if operand == "f32" or largest < _MOST_ZERO_POINT * _table_factor(first) * 16 else None


def stored_scales(matrix: Weight, format: PieceFormat, factors: np.ndarray) -> np.ndarray:
    """tile/pieces.cl's Scales [outputs, spans, 2], of weights that are divided by their outputs' factors."""
    steps, zeros = matrix.scaling()
    steps /= factors[:, None]
    if format.has_table:
        scales = np.stack([steps * _table_factor(matrix), zeros / _table_factor(matrix)], axis=-1)
    elif format.has_zero:
        scales = np.stack([steps, zeros + (matrix.sign_bit + INTEGER_BIAS)], axis=-1)
    else:
        steps *= 256 if format.name == "e4m3" else 1
        scales = np.pad(steps, [(0, 0), (0, matrix.groups % 2)]).reshape(len(steps), -1, 2)
    return scales.astype(FLOAT_TYPES[format.operand])


def stored_table(matrix: Weight, format: PieceFormat) -> np.ndarray:
    """tile/code_table.cl's Pairs [256, 2], or none of them if the format has no table."""
    entries, byte = matrix.table / _table_factor(matrix), np.arange(TABLE_PAIRS * format.has_table)
    pairs = [entries[byte & 15], entries[byte >> 4]] if matrix.bits == 4 else [entries[byte], 0 * byte]
    return np.stack(pairs, axis=-1).astype(FLOAT_TYPES[format.operand])


def _table_factor(matrix: Weight) -> float:
    return math.ldexp(1, math.frexp(matrix.largest_entry)[1] - _TABLE_EXPONENT)
