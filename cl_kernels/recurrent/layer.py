"""What all recurrent layers share, and a layer's states on the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import check_range, integers, whole_number
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.recurrent.plan import StatePlan
from pagedcl.errors import InputError


class Recurrence(ABC):
    """One layer. Its inputs, its output and its state are f32."""

    device: Device
    state_shape: tuple[int, ...]  # of one sequence, as `StateCache` reads and writes it
    bytes_per_slot: int
    widths: tuple[int, ...]  # of the inputs, and last of the output: each is [tokens, width]

    def new_states(self, num_slots: int) -> "StateCache":
        return StateCache(self, num_slots)

    def bind(self, plan: StatePlan, states: "StateCache", *matrices: Rows) -> list[Launch]:
        """The launches for any step of the plan, from the inputs and then the output.

        Rows of the output past the step's tokens are not written.
        """
        if states.layer is not self:
            raise InputError("the states belong to another layer")
        if [each.dtype for each in matrices] != ["f32"] * len(self.widths):
            raise InputError(
                f"{type(self).__name__} takes {len(self.widths)} matrices of f32, the output last"
            )
        plan.limit_slots(states.num_slots)
        return [self._launch(plan, states.buffer, matrices)]

    @abstractmethod
    def to_slots(self, states: np.ndarray) -> np.ndarray:
        """[count, *state_shape] in the order that the kernel keeps it in."""

    @abstractmethod
    def from_slots(self, slots: np.ndarray) -> np.ndarray:
        """The reverse, from [count, bytes_per_slot / 4]."""

    @abstractmethod
    def _launch(self, plan: StatePlan, states: cl.Buffer, matrices: Sequence[Rows]) -> Launch: ...


def places_of(matrices: Sequence[Rows]) -> list[int]:
    """The fields of a `Place` (plan.cl) for each."""
    return [field for each in matrices for field in (each.offset, each.stride)]


class StateCache:
    """One layer's slots, zeros at first. All of this runs on the device's queue, in order with the layer."""

    def __init__(self, layer: Recurrence, num_slots: int) -> None:
        self.layer, self.device = layer, layer.device
        self.num_slots = whole_number(num_slots, "num_slots", 0)
        self.nbytes = self.num_slots * layer.bytes_per_slot
        self.buffer = self.device.zeros(self.nbytes, f"the states of {num_slots:,} sequences")

    def resized(self, num_slots: int) -> "StateCache":
        """A new cache with the contents of the slots that both have."""
        other = StateCache(self.layer, num_slots)
        if kept := min(self.nbytes, other.nbytes):
            cl.enqueue_copy(self.device.queue, other.buffer, self.buffer, byte_count=kept)
        return other

    def copy_slots(self, sources: Any, targets: Any) -> None:
        """Each target gets what its source held before the call."""
        sources = self._slots(sources, "sources")
        targets = self._slots(targets, "targets", len(sources))
        pairs = [pair for pair in zip(sources, targets, strict=True) if pair[0] != pair[1]]
        overwritten = {source for source, _ in pairs} & {target for _, target in pairs}
        places = {source: place for place, source in enumerate(overwritten)}
        saved = StateCache(self.layer, len(places)) if places else self
        for source, place in places.items():
            self._copy(source, saved, place)
        for source, target in pairs:
            (saved if source in places else self)._copy(places.get(source, source), self, target)

    def read(self, slots: Any) -> np.ndarray:
        """Wait for the queue, and give [len(slots), *state_shape]."""
        slots, size = self._slots(slots, "slots"), self.layer.bytes_per_slot
        stored = np.empty((len(slots), size // 4), np.float32)
        for row, slot in zip(stored, slots, strict=True):
            row[:] = self.device.download(self.buffer, row.shape, np.float32, slot * size)
        return np.ascontiguousarray(self.layer.from_slots(stored))

    def write(self, slots: Any, states: np.ndarray) -> None:
        states = np.asarray(states, np.float32)
        if states.shape[1:] != self.layer.state_shape:
            raise InputError(f"each state must have shape {self.layer.state_shape}, not {states.shape[1:]}")
        slots = self._slots(slots, "slots", len(states))
        for slot, stored in zip(slots, self.layer.to_slots(states), strict=True):
            self.device.write(self.buffer, stored, slot * self.layer.bytes_per_slot)

    def _slots(self, slots: Any, name: str, distinct: int | None = None) -> list[int]:
        slots = integers(slots, name)
        check_range(slots, name, 0, self.num_slots)
        numbers = slots.tolist()
        if distinct is not None and not len(numbers) == len(set(numbers)) == distinct:
            raise InputError(f"{name} must be {distinct} different slots")
        return numbers

    def _copy(self, source: int, other: "StateCache", target: int) -> None:
        size = self.layer.bytes_per_slot
        offsets = {"src_offset": source * size, "dst_offset": target * size}
        cl.enqueue_copy(self.device.queue, other.buffer, self.buffer, byte_count=size, **offsets)
