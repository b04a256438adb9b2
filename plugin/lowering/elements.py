"""Element types, by OpenVINO's names: how each is stored, and what generated kernels compute it in."""

import re

import numpy as np
import openvino as ov

from pagedcl.errors import InputError
from pagedcl.transformations.evaluate import NUMPY_TYPES, stored_data

# Every float is computed in f32, f64 too: many GPUs have no doubles.
C_TYPES = {
    **dict.fromkeys(("f16", "bf16", "f32", "f64"), "float"),
    **dict.fromkeys(("boolean", "u4", "u8"), "uchar"),
    **dict.fromkeys(("i4", "i8"), "char"),
    **{"i16": "short", "u16": "ushort", "i32": "int", "u32": "uint", "i64": "long", "u64": "ulong"},
}
NIBBLES = ("u4", "i4")  # two a byte, low one first; only constants are stored so
# Types of constants that a kernel reads as unsigned codes, which it looks up in a table of their values.
CODED = {"nf4": "u4", "f4e2m1": "u4", "f8e4m3": "u8", "f8e5m2": "u8", "f8e8m0": "u8"}


def is_float(element: str) -> bool:
    return C_TYPES.get(element) == "float"


def unsigned_type(element: str) -> str:
    """The C type in which arithmetic on these integers wraps around."""
    return "ulong" if element in ("i64", "u64") else "uint"


def wrapping(template: str, element: str) -> str:
    """A template of sums and products, made to wrap around. C leaves integer overflow undefined."""
    if is_float(element):
        return template
    return re.sub(r"\{\d*\}", rf"({unsigned_type(element)})\g<0>", template)


def full_type(element: str) -> str:
    """The type that holds a result without rounding it."""
    return "f32" if is_float(element) else element


def storable(element: str) -> str:
    """The type that holds a constant of this one on the device."""
    return "f32" if element == "f64" else CODED.get(element, element)


def as_stored(array: np.ndarray) -> np.ndarray:
    """The array as the device holds it: f64 becomes f32, and is refused if it is beyond that range."""
    if array.dtype != np.float64:
        return array
    most = np.finfo(np.float32).max
    # Masks and bounds use the type's own limits to mean "as far as can be".
    array = np.where(np.abs(array) == np.finfo(np.float64).max, np.copysign(most, array), array)
    beyond = array[np.isfinite(array) & (np.abs(array) > most)]
    if beyond.size:
        raise InputError(f"f64 is computed in f32, which cannot hold {beyond[0]}")
    return array.astype(np.float32)


def tensor_of(array: np.ndarray) -> ov.Tensor:
    """A tensor that shares the array's memory where it can."""
    if array.dtype == NUMPY_TYPES["bf16"]:
        tensor = ov.Tensor(ov.Type.bf16, array.shape)
        stored_data(tensor)[...] = array
        return tensor
    return ov.Tensor(np.require(array, requirements=["C", "W"]), shared_memory=array.size > 0)
