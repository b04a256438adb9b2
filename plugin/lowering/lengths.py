"""Telling sizes that are fixed by the model from those that change between runs."""

from collections.abc import Sequence

Shape = tuple[int, ...]


class Length(int):
    """An integer that may differ in the next run, as may whatever is computed from it.

    Kernels take these as arguments and plain integers as literals. So long as no choice looks at a
    Length's value, the text of a kernel is the same for every length.
    """

    def __add__(self, other: int) -> int:
        return self if is_fixed(other, 0) else Length(int(self) + int(other))

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __neg__(self) -> int:
        return Length(-int(self))

    def __mul__(self, other: int) -> int:
        if is_fixed(other, 0):
            return 0
        return self if is_fixed(other, 1) else Length(int(self) * int(other))

    __radd__ = __add__
    __rmul__ = __mul__


def is_fixed(number: object, value: int) -> bool:
    """Whether the number has this value in every run."""
    return type(number) is int and number == value


def like(value: int, *sources: int | None) -> int:
    """The value, as a length if anything that it was computed from is one."""
    return Length(value) if any(isinstance(source, Length) for source in sources) else int(value)


def same(first: int, second: int) -> bool:
    """Whether two sizes are known to be equal in every run."""
    return first is second or (type(first) is int and is_fixed(second, first))


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
