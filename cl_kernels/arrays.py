"""Callers' arguments: arrays as tensors on the device, and lists as checked integers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl
import pyopencl.array

from pagedcl.cl_kernels import dlpack
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES, float_type_name
from pagedcl.cl_kernels.launch import Rows
from pagedcl.errors import InputError

Array: TypeAlias = Any  # of numpy or pyopencl, or any DLPack tensor on the host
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


def _is_foreign(array: object) -> bool:
    return not isinstance(array, (np.ndarray, pyopencl.array.Array)) and hasattr(array, "__dlpack__")


def as_array(array: Array, name: str) -> Any:
    """A numpy or pyopencl array with the same memory."""
    if isinstance(array, (np.ndarray, pyopencl.array.Array)):
        return array
    if not _is_foreign(array):
        raise InputError(
            f"{name} must be a numpy or pyopencl array or a DLPack tensor, not {type(array).__name__}"
        )
    return dlpack.to_numpy(array, name)


def on_host(values: Any, name: str) -> np.ndarray:
    """Any array, or nested lists."""
    if _is_foreign(values):
        return dlpack.to_numpy(values, name)
    if is_on_device(values):
        return _download(values)
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array, or lists of numbers that have one length") from error


def checked_array(device: Device, array: Array, name: str, dtype: str, shape: tuple[int, ...]) -> Any:
    """`as_array`, if it has this type and shape and the device can read it."""
    array = as_array(array, name)
    if array.dtype != FLOAT_TYPES[dtype]:
        raise InputError(f"{name} must be of type {dtype} ({FLOAT_TYPES[dtype]}), not {array.dtype}")
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    if is_on_device(array) and array.size:
        check_context(device, array, name)
        if shape[-1] > 1 and array.strides[-1] != array.dtype.itemsize:
            raise InputError(f"the last axis of {name} must be contiguous on the device")
    return array


def checked_tokens(device: Device, array: Array, name: str, dtype: str, shape: tuple[int, int, int]) -> Any:
    """`checked_array` for [tokens, heads, size] or [tokens, heads * size], whose rows are contiguous."""
    array, (tokens, heads, size) = as_array(array, name), shape
    array = checked_array(device, array, name, dtype, shape if array.ndim == 3 else (tokens, heads * size))
    has_heads = array.ndim == 3 and is_on_device(array) and array.size and heads > 1
    if has_heads and array.strides[1] != size * array.dtype.itemsize:
        raise InputError(f"the last two axes of {name} must be contiguous on the device")
    return array


def check_context(device: Device, array: Any, name: str) -> None:
    if array.context != device.context:
        raise InputError(
            f"{name} belongs to another OpenCL context; make it on the queue of {device.id}, "
            "or pass its own queue as the device"
        )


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
    device: Device, out: Array, dtype: str, shape: tuple[int, ...], like: Array
) -> tuple[Strided, Callable[[], Array]]:
    """Where a kernel is to write, and a function that then gives the caller's array.

    That is `out`, or if that is None, a new one of the same kind as `like`.
    """
    if out is not None:
        target = checked_array(device, out, "out", dtype, shape)
        if is_on_device(out):
            return to_device(device, out), lambda: out
        if not target.flags.writeable:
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
            target[...] = device.download(buffer, shape, numpy_type)
            return out
        if is_on_device(like):
            return pyopencl.array.Array(device.queue, shape, numpy_type, data=buffer)
        result = device.download(buffer, shape, numpy_type)
        return dlpack.to_kind_of(like, result) if _is_foreign(like) else result

    return Strided(buffer, dtype, shape, _packed_strides(shape)), collect


def integers(values: Any, name: str) -> np.ndarray:
    """A list or array of whole numbers, as a one-dimensional int32 array."""
    if isinstance(values, np.ndarray) and values.dtype == np.int32 and values.ndim == 1:
        return values
    array = on_host(values, name)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a flat list of integers, not {array.dtype} of shape {array.shape}")
    if array.size and not -(2**31) <= lowest(array) <= highest(array) < 2**31:
        raise InputError(f"{name} holds a value that is out of range for 32 bits")
    return array.astype(np.int32)


def finite_numbers(
    values: Any, name: str, count: int, things: str, or_minus_infinity: bool = False
) -> np.ndarray:
    """One for each of `count` things, as f32."""
    try:
        array = on_host(values, name).astype(np.float32).reshape(-1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, one for each of the {things}") from error
    if array.size != count:
        raise InputError(f"{name} must have one value for each of the {count} {things}, not {array.size}")
    if not (np.isfinite(array) | (or_minus_infinity & np.isneginf(array))).all():
        raise InputError(f"{name} must be finite")
    return array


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


def _download(array: Any) -> np.ndarray:
    """pyopencl's `get` takes no view with gaps."""
    if array.flags.forc or not array.size:
        return array.get()
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(min(reach, 0) for reach in reaches)
    span = np.empty(sum(map(abs, reaches)) + array.dtype.itemsize, np.uint8)
    cl.enqueue_copy(array.queue, span, array.base_data, src_offset=array.offset - before)
    return np.ndarray(array.shape, array.dtype, span, before, array.strides)


def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
