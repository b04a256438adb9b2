"""Keeping the operands of a product within f16's range, by powers of two that the f32 sums then undo.

f16 has its full precision from 2^-14 to 2^16, so the largest value of an operand is put just under 2^15.
The factor of x is known beforehand if it passes a norm, or comes from a layer that has one. Otherwise
layer.cl finds one for each row.
"""

import math
from collections.abc import Sequence

import numpy as np

from pagedcl.weight import Weight

_TOP_EXPONENT = 15
_LOWEST_EXPONENT = -120  # so that a factor and its inverse are both normal in f32
_SHARED_EXPONENTS = 12  # outputs this close share one factor, which spares the kernels a load
# How far the bounds of an operand's columns may differ. A norm's results are typically sqrt(inputs) times
# smaller than their bounds, and a gated product's `inputs` times, which takes up the rest of the range.
_MOST_SPREAD_FOR_ONE_FACTOR = 2.0**18
_MOST_SPREAD_IN_A_ROW = 2.0**22
_SAMPLED_OUTPUTS = 16


def factor_for(largest: float) -> float:
    """What to divide an operand with this largest magnitude by."""
    return math.ldexp(1, max(math.frexp(largest)[1] - _TOP_EXPONENT, _LOWEST_EXPONENT))


def weight_factors(matrices: Sequence[Weight]) -> np.ndarray:
    """For each stacked output, what to divide its weights by before they are rounded to f16."""
    if all(matrix.values.dtype == np.float16 for matrix in matrices):
        return np.ones(sum(matrix.outputs for matrix in matrices), np.float32)
    largest = np.concatenate([_largest_by_output(matrix) for matrix in matrices])
    exponents = np.maximum(np.frexp(largest)[1] - _TOP_EXPONENT, _LOWEST_EXPONENT)
    used = exponents[np.isfinite(largest) & (largest > 0)]
    # The largest step of e5m2 codes is under 1, so their steps have no range to spare.
    if used.size and np.ptp(used) <= (0 if matrices[0].code_type == "f8e5m2" else _SHARED_EXPONENTS):
        exponents[:] = used.max()
    return np.ldexp(np.float32(1), exponents)


def activation_factor(bounds: np.ndarray) -> float | None:
    """What to divide columns with these bounds by to store them in f16, if one factor suits them all."""
    used = bounds[bounds != 0]
    if not (used.size and used.max() < _MOST_SPREAD_FOR_ONE_FACTOR * used.min()):
        return None
    return factor_for(used.max())


def needs_f32(input_bounds: np.ndarray, matrices: Sequence[Weight]) -> bool:
    """Whether the weights bring out inputs that f16 cannot hold in one row with the largest."""
    for matrix in matrices:
        every = max(1, matrix.outputs // _SAMPLED_OUTPUTS)
        sample = matrix.select(slice(None, None, every)).floats().astype(np.float64)
        at_largest = np.linalg.norm(sample) * input_bounds.max()
        if at_largest > _MOST_SPREAD_IN_A_ROW * np.linalg.norm(sample * input_bounds):
            return True
    return False


def _largest_by_output(matrix: Weight) -> np.ndarray:
    """The largest magnitude in each row, or that any code could have there."""
    if matrix.code_type:
        scales, zero_points = matrix.scaling()
        middle = float(matrix.table.mean()) if matrix.has_integers else 0
        reach = float(np.ptp(matrix.table)) / 2 if matrix.has_integers else matrix.largest_entry
        return (np.abs(scales) * (np.abs(zero_points - middle) + reach)).max(axis=-1)
    # Magnitudes are ordered like their bits, and numpy compares integers far faster than 16-bit floats.
    signed, unsigned = (matrix.values.view(f"{kind}{matrix.values.itemsize}").max(axis=-1) for kind in "iu")
    magnitudes = np.maximum(signed, unsigned.view(signed.dtype) & np.iinfo(signed.dtype).max)
    return magnitudes.view(matrix.values.dtype).astype(np.float32)
