"""How a product q.k becomes a score. softmax.cl applies it."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import is_on_device, whole_number
from pagedcl.cl_kernels.attention.geometry import MAX_POSITION, Geometry
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.errors import InputError

_SMALLEST_UNIT = 1e-6  # biases are divided by the unit, so a tiny scale cannot be one
_TANH_A, _TANH_B = -0.330454, 0.108763  # tanh(x) is near x + A x^3 + B x^5; see softmax_lazy.cl
_A_PER_B = 0.31  # x^5 is nearest to this many x^3, in the range where the polynomial is used
_SMALLEST_QUERY_FACTOR = 2**-11  # smaller queries would lose bits in f16


class LateCap(NamedTuple):
    """The floats of item.cl's Settings for queries that are multiplied by `query_factor` first.

    Their product y with a key has the exponent y * ((y^2 + inner)^2 + outer), in three instructions.
    """

    score_factor: float
    unit: float
    query_factor: float
    inner: float
    outer: float


class Scoring:
    """score = softcap * tanh(scale * q.k / softcap) - slope * (query position - key position)"""

    def __init__(
        self,
        device: Device | None,  # None keeps no slopes or sinks: the caller has its own copy
        geometry: Geometry,
        causal: bool,
        scale: float | None = None,
        sliding_window: int | None = 0,
        alibi_slopes: Any = None,
        softcap: float | None = None,
        sinks: Any = None,
    ) -> None:
        self.causal = bool(causal)
        self.scale = geometry.k_size**-0.5 if scale is None else _finite(scale, "scale")
        window = 0 if sliding_window is None else whole_number(sliding_window, "sliding_window", 0, 2**63)
        self.window = min(window or MAX_POSITION, MAX_POSITION)
        self.softcap = 0.0 if softcap is None else _finite(softcap, "softcap")
        if self.softcap < 0:
            raise InputError(f"softcap must be positive, or None for no cap, not {softcap}")
        self.slopes = device and _per_head(device, alibi_slopes, "alibi_slopes", geometry.heads)
        self.sinks = device and _per_head(device, sinks, "sinks", geometry.heads, allow_minus_infinity=True)

        prescale = not self.softcap and self.scale < _SMALLEST_UNIT
        self.score_factor = self.scale / (self.softcap or 1)
        self.unit = math.log2(math.e) * (self.softcap or (1 if prescale else self.scale))
        self.switches = (
            ("ALIBI", alibi_slopes is not None),
            ("SOFTCAP", bool(self.softcap)),
            ("PRESCALE", prescale),
            ("WINDOWED", self.window < MAX_POSITION),
        )
        self.late_cap = self._late_cap(geometry.dtype) if self.softcap and alibi_slopes is None else None

    def _late_cap(self, dtype: str) -> LateCap | None:
        ideal_factor = self.score_factor * (_TANH_B * self.unit) ** 0.2
        if not _SMALLEST_QUERY_FACTOR <= ideal_factor <= 1:
            return None
        # The kernel multiplies in the queries' type. Rounding the factor moves B, and A makes up for it.
        query_factor = float(FLOAT_TYPES[dtype].type(ideal_factor))
        stretch = query_factor / self.score_factor  # y / x
        a = _TANH_A - _A_PER_B * (stretch**5 / self.unit - _TANH_B)
        inner = a * self.unit / stretch**3 / 2
        return LateCap(1 / stretch, self.unit, query_factor, inner, self.unit / stretch - inner**2)


def _finite(value: Any, name: str) -> float:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(float(value)) < 1e30:
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _per_head(
    device: Device, values: Any, name: str, heads: int, allow_minus_infinity: bool = False
) -> cl.Buffer | None:
    if values is None or isinstance(values, cl.MemoryObjectHolder):
        return values
    try:
        array = np.asarray(values.get() if is_on_device(values) else values, np.float32).reshape(-1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, one for each head") from error
    if array.size != heads:
        raise InputError(f"{name} must have one value for each of the {heads} heads, not {array.size}")
    if not (np.isfinite(array) | (allow_minus_infinity & np.isneginf(array))).all():
        raise InputError(f"{name} must be finite")
    return device.upload(array, name)
