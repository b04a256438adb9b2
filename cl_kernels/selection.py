"""Opening a device, with the best back end that works on it and the tilings that were tuned for it."""

import os
import threading
import weakref
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import pyopencl as cl

from pagedcl.cl_kernels.checks.first_use import is_trusted
from pagedcl.cl_kernels.device import Device, list_devices
from pagedcl.cl_kernels.device.backends import Backend, choose_backend, preferred_backends
from pagedcl.cl_kernels.device.discovery import device_of, find_device
from pagedcl.cl_kernels.device.on_queue import DeviceOnQueue
from pagedcl.cl_kernels.device.program_cache import default_cache_dir
from pagedcl.cl_kernels.device.tuned import Tuning
from pagedcl.cl_kernels.tuning.search import winner_works
from pagedcl.errors import DeviceError

_opening = threading.Lock()
_on_queues: "weakref.WeakValueDictionary[tuple[int, Device], Device]" = weakref.WeakValueDictionary()


def get_device(
    device: Device | cl.CommandQueue | str | None = None,
    backend: str | None = None,
    cache_dir: Path | str | None = None,
) -> Device:
    """Open a device by its id, or by part of its name or its driver's, or on the caller's own queue.

    `None` and "OCL" mean the one that PAGEDCL_DEVICE names, or else the fastest. The back end is the one
    that PAGEDCL_BACKEND names, or else the best that passes the check at first use.
    """
    if isinstance(device, Device):
        if backend is None and cache_dir is None:
            return device
        place = device.queue if isinstance(device, DeviceOnQueue) else device.id
        return get_device(place, backend or device.backend.name, cache_dir)
    if isinstance(device, cl.CommandQueue):
        return _open_on_queue(device, backend, cache_dir)
    if device is None or device == "OCL":
        device = os.environ.get("PAGEDCL_DEVICE") or "OCL"
    if not isinstance(device, str):
        raise DeviceError(f"a device is named by a string such as 'OCL.0' or by a queue, not by {device!r}")
    backend = backend or os.environ.get("PAGEDCL_BACKEND") or None
    with _opening:
        return _resolve(device, backend, cache_dir or os.environ.get("PAGEDCL_CACHE_DIR"))


def open_backends(device: str = "OCL") -> Iterator[Device]:
    """The device with each back end that may be chosen for it, best first, and none of them checked."""
    id = get_device(device, "portable").id
    return (get_device(id, backend.name) for backend in preferred_backends(list_devices()[id]))


def _open_on_queue(queue: cl.CommandQueue, backend: str | None, cache_dir: Path | str | None) -> Device:
    ours = get_device(device_of(queue), backend, cache_dir)
    if queue == ours.queue:
        return ours
    with _opening:
        folder, key = Path(cache_dir or default_cache_dir()), (queue.int_ptr, ours)
        return _on_queues.get(key) or _on_queues.setdefault(key, DeviceOnQueue(ours, queue, folder))


@cache
def _resolve(wanted: str, backend: str | None, cache_dir: Path | str | None) -> Device:
    id, folder = find_device(wanted), Path(cache_dir or default_cache_dir())
    if backend is None:
        return _open_best(id, folder)
    return _open(id, choose_backend(list_devices()[id], backend), folder)


@cache
def _open(id: str, backend: Backend, cache_dir: Path) -> Device:
    device = Device(id, backend, cache_dir)
    device.tuning = Tuning(device.record("tuning"), partial(winner_works, device))
    return device


@cache
def _open_best(id: str, cache_dir: Path) -> Device:
    *tuned, portable = preferred_backends(list_devices()[id])
    for backend in tuned:
        if is_trusted(_open(id, backend, cache_dir), _open(id, portable, cache_dir)):
            return _open(id, backend, cache_dir)
    return _open(id, portable, cache_dir)
