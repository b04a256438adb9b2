"""Finding the OpenCL devices, and telling which one a name means."""

import re
from functools import cache

import pyopencl as cl

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.drivers import no_device_help, why_no_processor
from pagedcl.errors import DeviceError


def list_devices() -> dict[str, Capabilities]:
    """Every device by its id (`OCL.0`, `OCL.1`, ...), fastest first."""
    return {id: caps for id, (_, caps) in _discover().items()}


def find_device(wanted: str) -> str:
    """The id of the device with this id or number, or with this in its name or its driver's."""
    devices = list_devices()
    if not devices:
        raise DeviceError(no_device_help())
    if by_number := re.fullmatch(r"OCL|(?:OCL\.)?(\d{1,2})", wanted):
        matches = [id for id in devices if id == f"OCL.{by_number[1] or 0}"]
    else:
        matches = [
            id for id, caps in devices.items() if wanted.lower() in f"{caps.name} {caps.driver}".lower()
        ]
    if not matches:
        known = ", ".join(f"{id} ({caps.name})" for id, caps in devices.items())
        reason = "" if any(caps.is_cpu for caps in devices.values()) else why_no_processor()
        message = f"there is no OpenCL device {wanted!r}; the devices are: {known}"
        raise DeviceError(f"{message}. {reason}" if reason else message)
    return matches[0]


def device_of(queue: cl.CommandQueue) -> str:
    """The id of the device that a caller's queue feeds, if we can work in that queue."""
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise DeviceError("the queue must run its commands in order")
    if queue.context.num_devices > 1:
        raise DeviceError(f"the queue's context must have one device, not {queue.context.num_devices}")
    for id, (device, _) in _discover().items():
        if device == queue.device:
            return id
    raise DeviceError(f"the queue must be on a whole device, not on a part of {queue.device.name.strip()}")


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
def connect(id: str) -> tuple[cl.Context, cl.CommandQueue]:
    """The device's one context and in-order queue."""
    device, caps = _discover()[id]
    try:
        context = cl.Context([device])
        return context, cl.CommandQueue(context)
    except cl.Error as error:
        raise DeviceError(f"{caps.name} cannot be opened: {error}") from error
