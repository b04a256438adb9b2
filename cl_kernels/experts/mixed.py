"""One format for experts that were compressed to several, as NNCF's mixed precision leaves them."""

import math
from collections.abc import Sequence

import numpy as np

from pagedcl.weight import Weight


def in_one_format(matrices: Sequence[Weight]) -> Sequence[Weight]:
    """Integers get the widest codes and the finest groups among them, which changes no element.

    A product runs in one format, and would otherwise hold them all as floats.
    """
    if len({each.format for each in matrices}) == 1 or not all(each.has_integers for each in matrices):
        return matrices
    bits, groups = max(each.bits for each in matrices), math.lcm(*(each.groups for each in matrices))
    return [_recoded(each, bits, groups) for each in matrices]


def _recoded(matrix: Weight, bits: int, groups: int) -> Weight:
    codes = matrix.values ^ np.uint8(matrix.sign_bit * (0x11 if matrix.bits == 4 else 1))
    if matrix.bits < bits:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(matrix.shape)
    scales, zero_points = (each.repeat(groups // matrix.groups, -1) for each in matrix.unsigned_scaling())
    return Weight(codes, f"u{bits}", scales, zero_points)
