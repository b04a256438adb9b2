"""Random weights, so that a model's shape can be measured without its checkpoint."""

import math
from collections.abc import Mapping

import numpy as np

from pagedcl.errors import InputError
from pagedcl.loading.families.weights import StoredTensor
from pagedcl.weight import Weight

_INT4_GROUP = 128
# With experts, matrices are scaled by these. Attention at full strength would make a sequence's tokens alike,
# and they would all choose the same experts. A sharp router and weak experts keep it a small change when
# rounding turns a token's last choice, so that tokens can still be checked.
_GAINS = {"o_proj": 0.25, "mlp.gate.": 3, "experts.down_proj": 0.15}
# A recurrent head's output is normalised however small it is, which magnifies rounding. At full strength,
# that could move a logit by more than the check of tokens allows.
_RECURRENT_GAIN = 0.25


def random_weights(
    shapes: Mapping[str, tuple[int, ...]], bits: int = 16, seed: int = 0
) -> dict[str, StoredTensor]:
    """f16, int8 or int4 weights that keep activations near 1.

    Matrices are overlapping slices of a few pools, so a model of any depth takes little time and memory.
    """
    if bits not in (4, 8, 16):
        raise InputError(f"weights have 4, 8 or 16 bits, not {bits!r}")
    random = np.random.default_rng(seed)
    has_experts = any(".experts." in name for name in shapes)
    recurs = any(".linear_attn." in name for name in shapes)
    pools: dict[tuple[int, float], np.ndarray] = {}

    def sliced(size: int, deviation: float = 0) -> np.ndarray:
        """Normal f16 values, or bytes if there is no deviation."""
        if (size, deviation) not in pools:
            period = min(size, 1_000_003)  # a prime, so that no two rows are alike
            pattern = (
                random.normal(0, deviation, period).astype(np.float16)
                if deviation
                else random.integers(0, 256, period, np.uint8)
            )
            pools[size, deviation] = np.tile(pattern, size // period + 2)
        start = 64 * random.integers(min(size, 1_000_000) // 64 + 1)
        return pools[size, deviation][start : start + size]

    def make(name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name.endswith("A_log"):
            # Heads forget in 3 to 300 tokens. With that, unit keys and beta below 1, states stay bounded.
            return -random.uniform(1, 5.7, shape).astype(np.float16)
        if name.endswith("conv1d.weight"):
            return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float16)
        if len(shape) == 1:
            adds_one = recurs and ".linear_attn." not in name  # as Qwen3.5's other norms do
            return random.normal(0 if name.endswith("bias") or adds_one else 1, 0.1, shape).astype(np.float16)
        *leading, columns = shape
        size, deviation = math.prod(shape), columns**-0.5
        if has_experts:
            gain = math.prod(gain for part, gain in _GAINS.items() if part in name)
            deviation = 1 if "embed" in name else deviation * gain
        if "linear_attn.out_proj" in name:
            deviation *= _RECURRENT_GAIN
        if bits == 16:
            return sliced(size, deviation).reshape(shape)
        width = 8 if "embed" in name or "lm_head" in name else bits  # optimum-intel keeps these in int8
        by_group = (*leading, columns // math.gcd(columns, _INT4_GROUP) if width == 4 else 1)
        scales = np.full(by_group, deviation * math.sqrt(12) / 2**width, np.float16)
        # Zero points fall on either side of the codes' mean, so that the weights have none.
        zero_points = 2 ** (width - 1) - random.integers(0, 2, by_group, np.uint8)
        return Weight(sliced(size * width // 8).reshape(*leading, -1), f"u{width}", scales, zero_points)

    return {name: make(name, shape) for name, shape in shapes.items()}
