"""The calls that go to the OpenCL library itself, past pyopencl.

- Each `pyopencl.Kernel` gets a generated Python module, through a disk cache that needs a home directory.
  They are kept, and each takes longer than the last, until a step of a new size stalls for seconds.
- pyopencl asks for an event with every launch, which keeps an NVIDIA GPU idle for 2 to 3 us.
- It does not know Intel's query for subgroup sizes.

Where the library cannot be found, `SharedKernel` does the same through pyopencl, more slowly.
"""

import ctypes
import ctypes.util
import inspect
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from pagedcl.errors import DeviceError

Argument: TypeAlias = "cl.Buffer | np.generic | bytes | None"  # bytes are a struct, None a null pointer
Sizes: TypeAlias = tuple[int, ...]

_SUB_GROUP_SIZES_INTEL = 0x4108
_POINTER = struct.Struct("P")
_UNSET = object()
_bytes_of: Callable[[tuple], bytes] = b"".join  # for a numpy scalar, quicker than tobytes()

# Arguments that ctypes has converted already cost a call the least.
pointer = ctypes.c_void_p.from_param
_size = cache(ctypes.c_size_t.from_param)
_POINTER_SIZE = _size(_POINTER.size)


class Library(NamedTuple):
    quick: ctypes.PyDLL  # keeps the interpreter's lock, which another thread may take milliseconds to return
    waiting: ctypes.CDLL  # releases it


def _library_paths() -> Iterator[str | None]:
    """The library that pyopencl is linked to comes first. Its extension leads there, except on Windows.

    There, the wheel has a copy under a name of its own, in a folder beside the package.
    """
    extension = Path(inspect.getfile(cl.Context))
    yield str(extension)
    yield from map(str, extension.parents[1].glob("pyopencl.libs/[Oo]pen[Cc][Ll]*.dll"))
    yield ctypes.util.find_library("OpenCL")


@cache
def find_library() -> Library | None:
    for path in _library_paths():
        if path and hasattr(quick := ctypes.PyDLL(path), "clCreateKernel"):
            quick.clCreateKernel.restype = ctypes.c_void_p
            return Library(quick, ctypes.CDLL(path))
    return None


def subgroup_sizes(device: cl.Device) -> tuple[int, ...]:
    """Those that a kernel may require, on a device with cl_intel_required_subgroup_size."""
    sizes = (ctypes.c_size_t * 16)()
    if library := find_library():  # a refusal leaves the zeros
        handle, room = pointer(device.int_ptr), _size(ctypes.sizeof(sizes))
        library.quick.clGetDeviceInfo(handle, _SUB_GROUP_SIZES_INTEL, room, sizes, None)
    return tuple(size for size in sizes if size)


class DirectKernel:
    """A kernel object of the driver's. The caller keeps the buffers among its arguments alive."""

    def __init__(self, library: Library, program: cl.Program, name: str) -> None:
        self._name, self._library = name, library
        self._enqueue = library.waiting.clEnqueueNDRangeKernel
        self._call: tuple = ()
        self._values: dict[int, object] = {}  # that are set already, by index
        self._handle = None
        status = ctypes.c_int()
        address = library.quick.clCreateKernel(pointer(program.int_ptr), name.encode(), ctypes.byref(status))
        if status.value:
            raise self._failure("clCreateKernel", status.value)
        self._handle = pointer(address)

    def __del__(self) -> None:
        if self._handle:
            self._library.quick.clReleaseKernel(self._handle)

    def set(self, arguments: Sequence[Argument], global_size: Sizes, local_size: Sizes | None) -> None:
        set_argument, handle, pack = self._library.quick.clSetKernelArg, self._handle, _POINTER.pack
        values = self._values
        for index, argument in enumerate(arguments):
            if isinstance(argument, cl.MemoryObjectHolder):
                values[index] = _UNSET  # a freed buffer's address may come back as another's
                status = set_argument(handle, index, _POINTER_SIZE, pack(argument.int_ptr))
            else:
                value = None if argument is None else _bytes_of((argument,))
                if values.get(index, _UNSET) == value:
                    continue
                status = set_argument(handle, index, _size(len(value)) if value else _POINTER_SIZE, value)
                values[index] = _UNSET if status else value
            if status:
                raise self._failure(f"clSetKernelArg({index})", status)
        self._call = (handle, *_grid(global_size, local_size), 0, None)

    def enqueue(self, queue: cl.CommandQueue, handle: object) -> None:
        """`handle` is `pointer(queue.int_ptr)`, made once for many launches."""
        if status := self._enqueue(handle, *self._call, None):
            raise self._failure("clEnqueueNDRangeKernel", status)

    def enqueue_with_event(self, queue: cl.CommandQueue) -> cl.Event:
        event = ctypes.c_void_p()
        if status := self._enqueue(pointer(queue.int_ptr), *self._call, ctypes.byref(event)):
            raise self._failure("clEnqueueNDRangeKernel", status)
        return cl.Event.from_int_ptr(event.value, retain=False)

    def _failure(self, call: str, status: int) -> DeviceError:
        return DeviceError(f"{call} failed for {self._name}: {cl.status_code.to_string(status, '%d')}")


class SharedKernel:
    """The same with one `pyopencl.Kernel` for all launches, whose arguments are set each time."""

    _lock = threading.Lock()

    def __init__(self, program: cl.Program, name: str) -> None:
        self._program, self._name = program, name

    def set(self, arguments: Sequence[Argument], global_size: Sizes, local_size: Sizes | None) -> None:
        self._arguments, self._grid = arguments, (global_size, local_size)

    def enqueue(self, queue: cl.CommandQueue, handle: object) -> None:
        self.enqueue_with_event(queue)

    def enqueue_with_event(self, queue: cl.CommandQueue) -> cl.Event:
        try:
            with self._lock:
                return _pyopencl_kernel(self._program, self._name)(queue, *self._grid, *self._arguments)
        except cl.Error as error:
            raise DeviceError(f"{self._name} cannot be launched: {error}") from error


class PendingProgram:
    """Stands for a program that another thread may still be building."""

    def __init__(self, wait: Callable[[], cl.Program]) -> None:
        self.wait = wait

    @property
    def int_ptr(self) -> int:
        return self.wait().int_ptr


class UnbuiltProgram:
    """What a dry run has in place of a program. It stands for its kernels too, and launches nothing."""

    def __init__(self, source: tuple[str, tuple[str, ...]]) -> None:
        self.source = source
        self.kernel_name = ""  # of the first that was launched

    def set(self, arguments: Sequence[Argument], global_size: Sizes, local_size: Sizes | None) -> None:
        pass

    def enqueue(self, queue: cl.CommandQueue, handle: object) -> None:
        pass

    def enqueue_with_event(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_marker(queue)


Kernel: TypeAlias = DirectKernel | SharedKernel | UnbuiltProgram


def make_kernel(program: "cl.Program | PendingProgram | UnbuiltProgram", name: str) -> Kernel:
    if isinstance(program, PendingProgram):
        program = program.wait()
    if isinstance(program, UnbuiltProgram):
        program.kernel_name = program.kernel_name or name
        return program
    library = find_library()
    return DirectKernel(library, program, name) if library else SharedKernel(program, name)


_pyopencl_kernel = cache(cl.Kernel)


@lru_cache(maxsize=1024)
def _grid(global_size: Sizes, local_size: Sizes | None) -> tuple:
    """clEnqueueNDRangeKernel's dimensions, offsets, global sizes and local sizes."""
    array = ctypes.c_size_t * len(global_size)
    local = local_size and ctypes.byref(array(*local_size))
    return len(global_size), None, ctypes.byref(array(*global_size)), local
