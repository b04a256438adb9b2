"""OpenCL devices: finding them, and one context, queue and program cache for each."""

import os
import re
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.backends import Backend, choose_backend, preferred_backends
from pagedcl.cl_kernels.capabilities import Capabilities
from pagedcl.cl_kernels.drivers import NO_DEVICE_HELP
from pagedcl.cl_kernels.program_cache import ProgramCache, default_cache_dir
from pagedcl.cl_kernels.records import Record
from pagedcl.cl_kernels.source import Defines, assemble
from pagedcl.cl_kernels.tuning import Tuning
from pagedcl.cl_kernels.uploader import Uploader
from pagedcl.errors import CapacityError, DeviceError

_opening = threading.Lock()


class Device:
    """A device with one back end of the tile layer. All its work goes through one in-order queue."""

    def __init__(self, id: str, backend: Backend, cache_dir: Path) -> None:
        self.id = id
        self.caps = _discover()[id][1]
        self.context, self.queue = _connect(id)
        self.backend = backend
        self.uploader = _uploader(id)
        self.programs = ProgramCache(self.context, self.caps, cache_dir)
        self.tuning = Tuning(self.record("tuning"), self._winner_works)

    def __repr__(self) -> str:
        return f"<{self.id}: {self.caps.name}, {self.backend.name}>"

    def build(self, *parts: str, defines: Defines | None = None) -> cl.Program:
        """The program made of these `.cl` files or generated texts, built at most once."""
        return self._program(assemble(*parts, defines=defines))

    def build_tiled(self, *parts: str, operand: str, defines: Defines) -> cl.Program:
        """Like `build`, after the back end of the tile layer that multiplies this type."""
        backend = self.backend.for_operand(operand)
        source = assemble(*backend.headers, *parts, defines={**backend.defines(self.caps), **defines})
        return self._program(source, backend.options(self.caps, bool(defines.get("LARGE_REGISTERS"))))

    def _program(self, source: str, options: tuple[str, ...] = ()) -> cl.Program:
        return self.programs.get(source, options)

    def _winner_works(self, problem: Any) -> bool:
        from pagedcl.cl_kernels.checks.search import winner_works  # the kernels import this module

        return winner_works(self, problem)

    def record(self, topic: str) -> Record:
        """What is remembered of this device and back end, whichever folder holds its programs."""
        return Record(default_cache_dir() / topic, self.caps, self.backend.name)

    def allocate(self, size: int, what: str = "a buffer") -> cl.Buffer:
        """`size` uninitialised bytes. `what` names them if the device has no room."""
        if size > self.caps.max_buffer:
            raise CapacityError(
                f"{what} needs {size:,} bytes; {self.caps.name} allows {self.caps.max_buffer:,} in one buffer"
            )
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 16))
            if self.caps.is_gpu:  # drivers allocate at first use: make them fail here, not in mid-step
                cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, 1)
        except cl.Error as error:
            raise CapacityError(f"{self.caps.name} has no room for {what} ({size:,} bytes)") from error
        return buffer

    def zeros(self, size: int, what: str = "a buffer") -> cl.Buffer:
        buffer = self.allocate(-(-size // 16) * 16, what)
        cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), 0, buffer.size)
        return buffer

    def upload(self, array: np.ndarray, what: str = "a tensor") -> cl.Buffer:
        buffer = self.allocate(array.nbytes, what)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: cl.Buffer, array: np.ndarray, offset: int = 0) -> None:
        """Copy to `offset` bytes into the buffer. The array is free to change once this returns."""
        if array.size:
            cl.enqueue_copy(self.queue, buffer, _bytes_of(np.ascontiguousarray(array)), dst_offset=offset)

    def download(
        self, buffer: cl.Buffer, shape: tuple[int, ...], dtype: np.typing.DTypeLike, offset: int = 0
    ) -> np.ndarray:
        """Wait for the queue, then read from `offset` bytes into the buffer."""
        array = np.empty(shape, dtype)
        if array.size:
            cl.enqueue_copy(self.queue, _bytes_of(array), buffer, src_offset=offset)
        return array


def list_devices() -> dict[str, Capabilities]:
    """Every device by its id (`OCL.0`, `OCL.1`, ...), fastest first."""
    return {id: caps for id, (_, caps) in _discover().items()}


def get_device(
    device: "Device | str | None" = None, backend: str | None = None, cache_dir: Path | str | None = None
) -> Device:
    """Open a device by its id, or by part of its name or its driver's.

    `None` and "OCL" mean the one that PAGEDCL_DEVICE names, or else the fastest. The back end is the one
    that PAGEDCL_BACKEND names, or else the best that passes the check at first use.
    """
    if isinstance(device, Device):
        if backend is None and cache_dir is None:
            return device
        return get_device(device.id, backend or device.backend.name, cache_dir)
    if device is None or device == "OCL":
        device = os.environ.get("PAGEDCL_DEVICE") or "OCL"
    if not isinstance(device, str):
        raise DeviceError(f"a device is named by a string such as 'OCL.0', not by {device!r}")
    backend = backend or os.environ.get("PAGEDCL_BACKEND") or None
    with _opening:
        return _resolve(device, backend, cache_dir or os.environ.get("PAGEDCL_CACHE_DIR"))


def open_backends(device: str = "OCL") -> Iterator[Device]:
    """The device with each back end that may be chosen for it, best first, and none of them checked."""
    id = get_device(device, "portable").id
    return (get_device(id, backend.name) for backend in preferred_backends(_discover()[id][1]))


@cache
def _resolve(wanted: str, backend: str | None, cache_dir: Path | str | None) -> Device:
    id, folder = _find(wanted), Path(cache_dir or default_cache_dir())
    if backend is None:
        return _open_best(id, folder)
    return _open(id, choose_backend(_discover()[id][1], backend), folder)


def _find(wanted: str) -> str:
    devices = list_devices()
    if not devices:
        raise DeviceError(NO_DEVICE_HELP)
    if by_number := re.fullmatch(r"OCL|(?:OCL\.)?(\d{1,2})", wanted):
        matches = [id for id in devices if id == f"OCL.{by_number[1] or 0}"]
    else:
        matches = [
            id for id, caps in devices.items() if wanted.lower() in f"{caps.name} {caps.driver}".lower()
        ]
    if not matches:
        known = ", ".join(f"{id} ({caps.name})" for id, caps in devices.items())
        raise DeviceError(f"there is no OpenCL device {wanted!r}; the devices are: {known}")
    return matches[0]


@cache
def _discover() -> dict[str, tuple[cl.Device, Capabilities]]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found: dict[int, tuple[cl.Device, Capabilities]] = {}  # by handle: a loader can list a platform twice
    for platform in platforms:
        try:
            devices = platform.get_devices()
        except cl.Error:  # a driver without its hardware
            continue
        found |= {each.int_ptr: (each, Capabilities.query(each)) for each in devices if each.available}
    ranked = sorted(found.values(), key=lambda entry: entry[1].speed_rank, reverse=True)
    return {f"OCL.{number}": entry for number, entry in enumerate(ranked)}


@cache
def _open(id: str, backend: Backend, cache_dir: Path) -> Device:
    return Device(id, backend, cache_dir)


@cache
def _open_best(id: str, cache_dir: Path) -> Device:
    *tuned, portable = preferred_backends(_discover()[id][1])
    for backend in tuned:
        from pagedcl.cl_kernels.checks.first_use import is_trusted  # the kernels import this module

        if is_trusted(_open(id, backend, cache_dir), _open(id, portable, cache_dir)):
            return _open(id, backend, cache_dir)
    return _open(id, portable, cache_dir)


@cache
def _connect(id: str) -> tuple[cl.Context, cl.CommandQueue]:
    device, caps = _discover()[id]
    try:
        context = cl.Context([device])
        return context, cl.CommandQueue(context)
    except cl.Error as error:
        raise DeviceError(f"{caps.name} cannot be opened: {error}") from error


@cache
def _uploader(id: str) -> Uploader:
    return Uploader(_connect(id)[1])


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)  # bfloat16 has no buffer protocol
