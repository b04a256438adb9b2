"""The values of a trace: elements in memory, and expressions of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.lowering.elements import NIBBLES, as_stored, full_type, storable
from pagedcl.lowering.lengths import Length, Shape, contiguous_strides
from pagedcl.transformations.evaluate import NUMPY_TYPES, stored_data

Reader = Callable[..., Any]  # given a `Kernel` and an index, writes the code for that element


@dataclass(eq=False)
class Storage:
    """Device memory for `size` elements. Until it has a buffer, the arena is free to choose one."""

    element: str
    size: int
    buffer: cl.Buffer | None = None
    content: np.ndarray | None = None  # uploaded when a kernel first needs it

    @property
    def nbytes(self) -> int:
        return int(self.size) * NUMPY_TYPES[self.element].itemsize

    def upload(self, device: Device) -> cl.Buffer:
        if self.buffer is None and self.content is not None:
            self.buffer = device.upload(self.content, "a constant")
        return self.buffer


class Tensor:
    constant = False  # depends on weights alone; storing it would undo their compression
    has_statistic = False  # holds a reduction of each row that no kernel has computed yet
    channels_last = False  # it is [batch, channels, ...], made from memory where the channels are adjacent
    complexity = 1  # about the number of kernel arguments that reading it takes
    stored: "View | None" = None

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class View(Tensor):
    """Elements in memory, at `offset + sum(index * strides)`. They may be narrower than `dtype`."""

    def __init__(
        self,
        storage: Storage,
        shape: Sequence[int],
        dtype: str,
        strides: Sequence[int] | None = None,
        offset: int = 0,
        constant: bool = False,
    ) -> None:
        super().__init__(shape, dtype)
        self.storage = storage
        self.strides = contiguous_strides(shape) if strides is None else tuple(strides)
        self.offset = offset
        self.constant = constant
        self.complexity = 1 + sum(isinstance(stride, Length) for stride in self.strides)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: str, element: str | None = None) -> "View":
        return cls(Storage(element or full_type(dtype), math.prod(shape)), shape, dtype)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> "View":
        return View(self.storage, shape, self.dtype, strides, offset, self.constant)


class Known(View):
    """A value that the host has: a constant, or the result of arithmetic on shapes."""

    def __init__(self, value: ov.Tensor, shape: Sequence[int], constant: bool) -> None:
        dtype = value.element_type.get_type_name()
        self.value = value
        self.array = stored_data(value)
        storage = Storage(storable(dtype), math.prod(shape), content=as_stored(self.array))
        super().__init__(storage, shape, dtype, constant=constant)

    def numbers(self) -> list:
        """The elements in a flat list, with integers marked as lengths unless they are constant."""
        numbers = self.array.ravel().tolist()
        return numbers if self.constant or self.array.dtype.kind not in "iu" else list(map(Length, numbers))


class Computed(Tensor):
    """An expression of other tensors, evaluated inside whichever kernel reads it."""

    def __init__(self, shape: Sequence[int], dtype: str, reader: Reader, *operands: Tensor) -> None:
        super().__init__(shape, dtype)
        self.reader = reader
        operands = tuple(operand.stored or operand for operand in operands)
        self.constant = all(operand.constant for operand in operands)
        self.has_statistic = any(operand.has_statistic for operand in operands)
        self.complexity = 1 + sum(operand.complexity for operand in operands)


class Reshaped(Computed):
    """The elements of `source` in the same order, so storing either one stores both."""

    def __init__(self, source: Tensor, shape: Sequence[int], reader: Reader) -> None:
        super().__init__(shape, source.dtype, reader, source)
        self.source = source


class Statistic(Computed):
    """A reduction of each row, shaped [..., 1]. A kernel that goes row by row computes it in passing."""

    def __init__(self, source: Tensor, dtype: str, reader: Reader) -> None:
        super().__init__((*source.shape[:-1], 1), dtype, reader, source)
        self.has_statistic = True


def is_scalar(tensor: Tensor) -> bool:
    """Whether a kernel can take the tensor's one element as an argument."""
    return (
        isinstance(tensor, View)
        and tensor.storage.content is not None
        and type(tensor.storage.size) is int
        and tensor.storage.size == 1
        and tensor.storage.element not in NIBBLES
    )
