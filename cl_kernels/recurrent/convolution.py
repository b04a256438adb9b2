"""The short causal convolution of convolution.cl."""

import struct
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import whole_number
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.cl_kernels.recurrent.layer import Recurrence, places_of
from pagedcl.cl_kernels.recurrent.plan import RUN, StatePlan
from pagedcl.errors import CapacityError, InputError

MOST_TAPS = RUN + 1
_WORK_GROUP = 256


class Convolution(Recurrence):
    """`bind` takes x and out. The state is the last `history` rows of x, by default those that are needed."""

    def __init__(
        self,
        device: Device,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        silu: bool = False,
        history: int | None = None,
    ) -> None:
        """`weight` is [channels, taps], with the current token's tap last."""
        if weight.ndim != 2 or not weight.size or (bias is not None and bias.shape != weight.shape[:1]):
            raise InputError("a convolution's weight must be [channels, taps], and its bias [channels]")
        channels, taps = weight.shape
        if taps > MOST_TAPS:
            raise CapacityError(f"a causal convolution may have {MOST_TAPS} taps, not {taps}")
        needed = max(taps - 1, 1)
        history = whole_number(needed if history is None else history, "history", needed)
        self.device = device
        self.state_shape = (history, channels)
        self.bytes_per_slot = 4 * history * channels
        self.widths = (channels, channels)
        weights = np.vstack([weight.T, np.zeros(channels) if bias is None else bias]).astype(np.float32)
        self.nbytes = weights.nbytes
        self._weights = device.upload(weights, "a convolution's weights")
        self._defines = {"TAPS": taps, "HISTORY": history, "SILU": silu, "RUN": RUN}

    def to_slots(self, states: np.ndarray) -> np.ndarray:
        return states

    def from_slots(self, slots: np.ndarray) -> np.ndarray:
        return slots.reshape(len(slots), *self.state_shape)

    def _launch(self, plan: StatePlan, states: cl.Buffer, matrices: Sequence[Rows]) -> Launch:
        (x, out), channels = matrices, self.widths[0]
        program = self.device.build("recurrent/convolution.cl", defines=self._defines)
        sizes = struct.pack("4q2i", *places_of(matrices), channels, plan.entries)
        arguments = [x.buffer, self._weights, out.buffer, states, plan.buffer, sizes]
        group = min(_WORK_GROUP, self.device.caps.max_work_group, round_up(channels, 32))
        return Launch(
            program, "convolution", arguments, (round_up(channels, group), plan.entries_at_once), (group, 1)
        )
