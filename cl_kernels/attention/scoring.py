"""How a product q.k becomes a score. scoring.cl applies it."""

import math
import numbers
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import finite_numbers, whole_number
from pagedcl.cl_kernels.attention.geometry import MAX_POSITION, Geometry
from pagedcl.cl_kernels.device import Device
from pagedcl.errors import InputError

Switches: TypeAlias = tuple[tuple[str, bool], ...]  # scoring.cl's flags

_SMALLEST_UNIT = 1e-6  # biases are divided by the unit, so a tiny scale cannot be one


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
        self.switches: Switches = (
            ("ALIBI", alibi_slopes is not None),
            ("SOFTCAP", bool(self.softcap)),
            ("PRESCALE", prescale),
            ("WINDOWED", self.window < MAX_POSITION),
        )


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
    return device.upload(finite_numbers(values, name, heads, "heads", allow_minus_infinity), name)
