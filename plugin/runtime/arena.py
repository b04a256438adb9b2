"""The buffers that hold intermediate results."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.lowering.tensors import Storage
from pagedcl.lowering.trace import Dispatch

_MOST_WASTE = 4  # so that a small tensor does not take the buffer that a large one is about to need
_SMALLEST = 4096


@dataclass(eq=False)
class Slot:
    buffer: cl.Buffer
    size: int


class Arena:
    """Whole buffers, shared by tensors whose lives do not overlap and by all the programs of one model.

    No two tensors lie in one buffer, so the device's limit on a buffer's size applies to each alone.
    A buffer is freed with the last program that uses it.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots: weakref.WeakSet[Slot] = weakref.WeakSet()

    def place(self, dispatches: Sequence[Dispatch], outputs: Collection[Storage]) -> set[Slot]:
        """Give a buffer to each storage that has none. Returns the slots, which the caller must hold."""
        free, taken = set(self._slots), {}
        for born, dying in _lifetimes(dispatches, outputs):
            for storage in born:
                fitting = [
                    s for s in free if storage.nbytes <= s.size <= _MOST_WASTE * _rounded(storage.nbytes)
                ]
                slot = min(fitting, key=lambda slot: slot.size, default=None) or self._new(storage.nbytes)
                free.discard(slot)
                taken[storage], storage.buffer = slot, slot.buffer
            free.update(taken[storage] for storage in dying)
        return set(taken.values())

    def _new(self, needed: int) -> Slot:
        size = max(needed, min(_rounded(needed), self._device.caps.max_buffer))
        slot = Slot(self._device.allocate(size, "an intermediate result"), size)
        self._slots.add(slot)
        return slot


def peak_bytes(dispatches: Sequence[Dispatch], outputs: Collection[Storage]) -> int:
    """The most bytes that these dispatches need at any one time."""
    peak = live = 0
    for born, dying in _lifetimes(dispatches, outputs):
        live += sum(_rounded(storage.nbytes) for storage in born)
        peak = max(peak, live)
        live -= sum(_rounded(storage.nbytes) for storage in dying)
    return peak


def _lifetimes(
    dispatches: Sequence[Dispatch], outputs: Collection[Storage]
) -> Iterator[tuple[list[Storage], list[Storage]]]:
    """For each dispatch, the unplaced storages that it is the first to use, and the last to."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for number, dispatch in enumerate(dispatches):
        for storage in dispatch.storages:
            if storage.buffer is None:
                first.setdefault(storage, number)
                last[storage] = len(dispatches) if storage in outputs else number
    for number, dispatch in enumerate(dispatches):
        used = dict.fromkeys(dispatch.storages)
        yield [s for s in used if first.get(s) == number], [s for s in used if last.get(s) == number]


def _rounded(size: int) -> int:
    """Up to one of eight sizes in each doubling, so that nearly equal tensors can swap buffers."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return max(1, -(-size // step)) * step
