"""Resizing, an axis at a time: out[o] = sum over t of weights[o, t] * x[positions[o, t]].

The host makes both tables, so every mode but `nearest` shares one kernel. It works in f32, as OpenVINO does:
which element is the nearest can depend on the last bit.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.errors import InputError
from pagedcl.lowering.elements import tensor_of
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.movement import normal_axis, replaced
from pagedcl.lowering.nodes import EVERY, Node, lowers
from pagedcl.lowering.ops.elementwise import takes_floats
from pagedcl.lowering.tensors import Computed, Known, Tensor
from pagedcl.lowering.trace import Trace

_F32 = np.float32
_ROUNDINGS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "round_prefer_floor": lambda at, scale: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at, scale: np.floor(at + 0.5),
    "floor": lambda at, scale: np.floor(at),
    "ceil": lambda at, scale: np.ceil(at),
    "simple": lambda at, scale: np.ceil(at) if scale < 1 else np.trunc(at),
}


def _is_plain(op: ov.Node) -> bool:
    attributes = op.get_attributes()
    if op.get_type_info().version_id == "opset1" or any([*attributes["pads_begin"], *attributes["pads_end"]]):
        return False
    return takes_floats(op) or attributes["mode"] == "nearest"


@lowers("Interpolate", host_inputs=EVERY[1:], accepts=_is_plain)
def interpolate(trace: Trace, node: Node, x: Tensor, *arguments: Known) -> Tensor:
    by_scales = node.attributes["shape_calculation_mode"] == "scales"
    if node.op.get_type_info().version_id == "opset4":  # it takes both sizes and scales
        arguments = (arguments[by_scales], *arguments[2:])
    target, *chosen = arguments
    axes = [normal_axis(axis, x.rank) for axis in chosen[0].numbers()] if chosen else range(x.rank)
    if len(axes) != target.size:
        raise InputError(f"{target.numbers()} is not one number for each of the axes {list(axes)}")

    resized, dims = {}, node.outputs[0].dims
    for axis, wanted in zip(axes, target.numbers(), strict=True):
        size = x.shape[axis]
        outputs = np.floor(_F32(size) * _F32(wanted) + _F32(1e-5)) if by_scales else wanted
        if outputs != size and not (size and 0 < outputs < 2**31):
            raise InputError(f"an axis of size {size} cannot be resized to {outputs:.0f}")
        keeps_scale = by_scales and not node.attributes["mode"].endswith("pillow")
        scale = _F32(wanted) if keeps_scale else _F32(outputs) / _F32(size or 1)
        is_fixed = dims is not None and dims[axis] is not None
        resized[axis] = int(outputs) if is_fixed else Length(outputs), scale
    shrinks = any(scale < 1 for _, scale in resized.values())
    for axis, (outputs, scale) in resized.items():
        if outputs != x.shape[axis]:
            x = _resample(
                trace, x, axis, outputs, *_tables(node.attributes, x.shape[axis], outputs, scale, shrinks)
            )
    return x


def _tables(
    attributes: Mapping[str, Any], size: int, outputs: int, scale: np.float32, shrinks: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The positions and weights, both [outputs, taps]."""
    mode, size, outputs = attributes["mode"], int(size), int(outputs)
    is_pillow, is_cubic = mode.endswith("pillow"), "cubic" in mode
    transformation = "half_pixel" if is_pillow else attributes["coordinate_transformation_mode"]
    centres = _source_coordinates(transformation, size, outputs, scale)[:, None]
    if mode == "nearest":
        return np.clip(_ROUNDINGS[attributes["nearest_mode"]](centres, float(scale)), 0, size - 1), None

    # Against aliasing, the filter is stretched over all the elements that an output stands for.
    stretch = max(1 / float(scale), 1) if is_pillow else 1
    if mode == "linear" and attributes["antialias"] and shrinks:
        stretch = 1 / float(scale)
    radius = int(np.ceil((1 + is_cubic) * stretch))
    positions = np.floor(centres) + np.arange(1 - radius, 1 + radius)
    distances = np.abs(positions - centres) / stretch
    weights = _cubic(distances, attributes["cube_coeff"]) if is_cubic else np.maximum(1 - distances, 0)
    if (
        is_pillow or mode == "linear"
    ):  # these leave out what is beyond the edge, and the others repeat the edge
        weights *= (positions >= 0) & (positions < size)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(_F32).tiny)
    return np.clip(positions, 0, size - 1), weights


def _source_coordinates(transformation: str, size: int, outputs: int, scale: np.float32) -> np.ndarray:
    at = np.arange(outputs, dtype=_F32)
    if outputs == 1 and transformation in ("align_corners", "pytorch_half_pixel"):
        return at
    if transformation == "align_corners":
        return at * _F32(size - 1) / _F32(outputs - 1)
    if transformation == "asymmetric":
        return at / scale
    return (at + 0.5) / scale - (0 if transformation == "tf_half_pixel_for_nn" else 0.5)


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Keys' filter, at distances d."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _resample(
    trace: Trace, x: Tensor, axis: int, outputs: int, positions: np.ndarray, weights: np.ndarray | None
) -> Tensor:
    shape = Length(outputs), Length(positions.shape[1])
    x = trace.store(x) if x.has_statistic else x
    sources = Known(tensor_of(positions.astype(np.int32)), shape, constant=False)
    factors = None if weights is None else Known(tensor_of(weights.astype(_F32)), shape, constant=False)

    def read(kernel: Kernel, index: Index) -> Code:
        def element(tap: Code | int) -> Code:
            return kernel.read(x, replaced(index, axis, kernel.read(sources, [index[axis], tap])))

        if factors is None:
            return element(0)

        def term(tap: Code) -> Code:
            return kernel.let("float", "{} * {}", kernel.read(factors, [index[axis], tap]), element(tap))

        return kernel.fold(index, shape[1], "float", 0, "{0} + {1}", term)

    result = Computed(replaced(x.shape, axis, outputs), x.dtype, read, x, sources)
    result.channels_last = x.channels_last
    return result if factors is None else trace.store(result)
