"""Finding a model's ports, and the tensors that pass through them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
from openvino.utils.data_helpers import OVDict

from pagedcl.errors import InputError
from pagedcl.lowering.elements import tensor_of
from pagedcl.transformations.evaluate import NUMPY_TYPES, stored_data
from pagedcl.transformations.graph import port_name


class Results(OVDict):
    """The outputs of one run, by port, name or index."""

    def __getitem__(self, key: Any) -> np.ndarray:
        return self._dict[key] if isinstance(key, ov.Output) else super().__getitem__(key)


def find_port(ports: Sequence[ov.Output], key: object, kind: str) -> int:
    """The position of the port with this name or index. A port of another copy of the model will do too."""
    if key is None and len(ports) == 1:
        return 0
    if isinstance(key, int | np.integer) and 0 <= key < len(ports):
        return int(key)
    if isinstance(key, ov.Output) and key in ports:
        return ports.index(key)
    if isinstance(key, str | ov.Output | ov.ConstOutput):
        name = key if isinstance(key, str) else port_name(key)
        for position, port in enumerate(ports):
            if name in port.get_names() or name == port_name(port):
                return position
    problem = f"say which {kind} is meant" if key is None else f"the model has no {kind} {key!r}"
    raise InputError(f"{problem}; its {kind}s are: {', '.join(map(port_name, ports))}")


def as_array(what: str, value: object, element: ov.Type, copy: bool) -> np.ndarray:
    """The value as an array of this type. A tensor must have it already; anything else is converted."""
    if isinstance(value, ov.Tensor):
        if value.element_type != element:
            raise InputError(
                f"{what} must be {element.get_type_name()}, not {value.element_type.get_type_name()}"
            )
        return stored_data(value).copy() if copy else stored_data(value)
    dtype = NUMPY_TYPES[element.get_type_name()]
    try:
        given = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not a tensor: {error}") from error
    if given.dtype.kind not in "biuf" and given.dtype != NUMPY_TYPES["bf16"]:
        raise InputError(f"{what} must hold numbers, not {given.dtype}")
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(dtype, order="C", copy=copy)
    if dtype.kind in "iu" and given.dtype != dtype and not np.array_equal(array, given):
        raise InputError(f"{what} holds values that are not {element.get_type_name()}")
    return array


def check_shape(what: str, shape: Sequence[int], allowed: ov.PartialShape) -> None:
    if not allowed.compatible(ov.PartialShape(list(shape))):
        raise InputError(f"{what} has shape {list(shape)}, but the model takes {allowed}")


def blank_tensor(element: ov.Type, shape: ov.PartialShape) -> ov.Tensor:
    """Zeros, in the smallest shape that fits."""
    sizes = [dim.get_min_length() for dim in shape] if shape.rank.is_static else [0]
    return owned_tensor(np.zeros(sizes, NUMPY_TYPES.get(element.get_type_name(), np.float32)))


def owned_tensor(array: np.ndarray) -> ov.Tensor:
    """A copy in memory of OpenVINO's, which can therefore change its shape."""
    if array.dtype == NUMPY_TYPES["bf16"]:
        return tensor_of(array)
    return ov.Tensor(np.require(array, requirements=["C", "W"]))


def resize_tensor(tensor: ov.Tensor, shape: Sequence[int], name: str) -> None:
    try:
        tensor.shape = tuple(shape)
    except RuntimeError as error:
        raise InputError(f"the tensor that was set for {name} is too small for {list(shape)}") from error


def memory_of(value: object) -> np.ndarray:
    """The caller's own memory, whatever its type; of anything but a tensor or an array, only the shape."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, ov.Tensor) and value.size:
        return value.data.reshape(*list(value.shape)[:-1], -1)  # types under 8 bits come flat
    return np.broadcast_to(np.float32(0), tuple(getattr(value, "shape", ())))
