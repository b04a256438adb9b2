"""The most speed that the counts and the bandwidth leave an 8B model in int4. Real speed is lower.

Only products and attention count, on a chip whose engines are all busy at their highest clock.
"""

from collections.abc import Mapping

from benchmarks.intel.cases import CASES, TOKENS
from benchmarks.intel.chips import Chip
from benchmarks.intel.counts import Turn
from pagedcl.cli.typical_model import GROUP_SIZE, HEAD_SIZE, HEADS, HIDDEN, KV_HEADS, MLP, VOCABULARY

_LAYERS = 32
_WEIGHTS = _LAYERS * HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD_SIZE + 3 * MLP)
_SCALE_BYTES = 4  # with the zero point

# What a decode step reads: the bytes that the counted loop streams, and those of scales beside them.
_READ = {
    "int4 gemv 1": (_WEIGHTS / 2, _WEIGHTS / GROUP_SIZE * _SCALE_BYTES),
    "int8 gemv 1": (VOCABULARY * HIDDEN, 0),
    "f16 attention decode": (_LAYERS * TOKENS * KV_HEADS * 2 * HEAD_SIZE * 2, 0),
}
# What a prompt multiplies. Each token sees half of the others.
_PRODUCTS = {
    f"int4 gemm {TOKENS}": _WEIGHTS * TOKENS,
    "f16 attention prefill": _LAYERS * TOKENS**2 / 2 * HEADS * 2 * HEAD_SIZE,
}
NEEDED = {*_READ, *_PRODUCTS}


def decode_speed(chip: Chip, turns: Mapping[str, Turn]) -> float:
    """Tokens a second. Each kernel takes as long as its bytes or its cycles, whichever is longer."""
    seconds = (
        max(
            streamed * CASES[name].cycles_a_byte(turns[name]) / chip.cycles_a_second,
            (streamed + scales) / chip.bytes_a_second,
        )
        for name, (streamed, scales) in _READ.items()
    )
    return 1 / sum(seconds)


def memory_speed(chip: Chip) -> float:
    """The same, if arithmetic were free."""
    return chip.bytes_a_second / sum(map(sum, _READ.values()))


def prefill_speed(chip: Chip, turns: Mapping[str, Turn], overlap: bool) -> float:
    """Tokens a second. With `overlap`, the matrix unit works while the other instructions issue."""
    combined = max if overlap else sum
    cycles = sum(
        products / turns[name].products * combined([turns[name].matrix_cycles, turns[name].other_cycles])
        for name, products in _PRODUCTS.items()
    )
    return TOKENS * chip.cycles_a_second / cycles
