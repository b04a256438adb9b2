"""Callers' arguments: numpy or pyopencl arrays as tensors on the device, and lists as checked integers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl
import pyopencl.array

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES, float_type_name
from pagedcl.cl_kernels.launch import Rows
from pagedcl.errors import InputError

Array: TypeAlias = "np.ndarray | pyopencl.array.Array"
_MAX_POOLED = 1 << 26  # bytes; a driver may take longer to allocate a small result than to compute it


class Strided(NamedTuple):
    """A tensor in a buffer. Strides and offset count in elements; a stride of 0 broadcasts."""

    buffer: cl.Buffer
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def as_rows(self) -> Rows:
        return Rows(self.buffer, self.dtype, self.strides[0], self.offset)


def is_on_device(array: object) -> bool:
    return isinstance(array, pyopencl.array.Array)


def require_array(array: Any, name: str) -> None:
    if not isinstance(array, (np.ndarray, pyopencl.array.Array)):
        raise InputError(f"{name} must be a numpy or pyopencl array, not {type(array).__name__}")


def check_array(device: Device, array: Any, name: str, dtype: str, shape: tuple[int, ...]) -> None:
    require_array(array, name)
    if array.dtype != FLOAT_TYPES[dtype]:
        raise InputError(f"{name} must be of type {dtype} ({FLOAT_TYPES[dtype]}), not {array.dtype}")
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    if is_on_device(array) and array.size:
        check_context(device, array, name)
        if shape[-1] > 1 and array.strides[-1] != array.dtype.itemsize:
            raise InputError(f"the last axis of {name} must be contiguous on the device")


def check_context(device: Device, array: Any, name: str) -> None:
    if array.context != device.context:
        raise InputError(f"{name} belongs to another OpenCL context; make it on the queue of {device.id}")


def to_device(device: Device, array: Any) -> Strided:
    """Upload a numpy array, or describe a pyopencl array where it lies."""
    dtype = "bool" if array.dtype == np.bool_ else float_type_name(array.dtype)
    if not is_on_device(array):
        return Strided(device.upload(array), dtype, array.shape, _packed_strides(array.shape))
    if array.queue is not None and array.queue != device.queue:
        array.queue.finish()
    size = array.dtype.itemsize
    strides = tuple([stride // size for stride in array.strides])
    return Strided(array.base_data, dtype, array.shape, strides, array.offset // size)


def prepare_result(
    device: Device, out: Any, dtype: str, shape: tuple[int, ...], on_device: bool
) -> tuple[Strided, Callable[[], Array]]:
    """Where a kernel is to write, and a function that then gives the caller's array. `out` may be None."""
    if out is not None:
        check_array(device, out, "out", dtype, shape)
        if is_on_device(out):
            return to_device(device, out), lambda: out
        if not out.flags.writeable:
            raise InputError("out is read-only")
    numpy_type = FLOAT_TYPES[dtype]
    size = math.prod(shape) * numpy_type.itemsize
    buffer = (
        device.uploader.pool.allocate(size)
        if 0 < size <= _MAX_POOLED
        else device.allocate(size, "the result")
    )

    def collect() -> Array:
        if out is not None:
            out[...] = device.download(buffer, shape, numpy_type)
            return out
        if on_device:
            return pyopencl.array.Array(device.queue, shape, numpy_type, data=buffer)
        return device.download(buffer, shape, numpy_type)

    return Strided(buffer, dtype, shape, _packed_strides(shape)), collect


def integers(values: Any, name: str) -> np.ndarray:
    """A list or array of whole numbers, as a one-dimensional int32 array."""
    if isinstance(values, np.ndarray) and values.dtype == np.int32 and values.ndim == 1:
        return values
    try:
        array = values.get() if is_on_device(values) else np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a flat list of integers") from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a flat list of integers, not {array.dtype} of shape {array.shape}")
    if array.size and not -(2**31) <= lowest(array) <= highest(array) < 2**31:
        raise InputError(f"{name} holds a value that is out of range for 32 bits")
    return array.astype(np.int32)


def whole_number(value: Any, name: str, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")
    return int(value)


def highest(values: np.ndarray) -> int:
    """Of integers. For short arrays, several times as fast as max()."""
    return values.item(values.argmax())


def lowest(values: np.ndarray) -> int:
    return values.item(values.argmin())


def check_range(values: np.ndarray, name: str, low: int, high: int) -> None:
    """Every value must lie in [low, high)."""
    if values.size and not low <= lowest(values) <= highest(values) < high:
        wrong = values[~((low <= values) & (values < high))][0]
        raise InputError(f"{name} holds {wrong}, which is out of range: {low} to {high - 1} are valid")


def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
