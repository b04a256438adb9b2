"""x / sqrt(mean(x * x) + epsilon) * weight becomes RMSNorm."""

from dataclasses import dataclass

import numpy as np
import openvino as ov

from pagedcl.transformations.graph import (
    DYNAMIC,
    NodePass,
    constant,
    either_order,
    integers,
    kind_of,
    last_axis_constant,
    replace,
    scalar,
    shape_of,
    sole_consumer,
    transpose,
)
from pagedcl.transformations.ops import RMSNorm

_HEADS_FIRST = [0, 2, 1, 3]


@dataclass
class NormMatch:
    x: ov.Output
    weight: np.ndarray
    epsilon: float


class FuseRMSNorm(NodePass):
    ROOTS = ("opset13.Multiply", "opset13.Divide")

    def rewrite(self, node: ov.Node) -> bool:
        match = _match_unweighted(node.output(0))
        if not match:
            return False
        weighting = sole_consumer(node.output(0), "Multiply")
        if weighting and (weighted := match_rms_norm(weighting.output(0))):
            node, match = weighting, weighted
        # A norm of heads goes before the transpose that put them first, which RoPE's then cancels.
        x, order = match.x, None
        if kind_of(x) == "Transpose" and integers(x.get_node().input_value(1)) == _HEADS_FIRST:
            x, order = x.get_node().input_value(0), _HEADS_FIRST
        norm = RMSNorm([x, constant(match.weight, np.float32)], epsilon=match.epsilon)
        norm.set_friendly_name(node.get_friendly_name())
        replace(node.output(0), transpose(norm.output(0), order) if order else norm.output(0))
        return True


def match_rms_norm(value: ov.Output) -> NormMatch | None:
    if kind_of(value) == "Multiply":
        for normalised, factor in either_order(value.get_node()):
            match = _match_unweighted(normalised)
            if match and (weight := last_axis_constant(factor, like=normalised)) is not None:
                return NormMatch(match.x, weight, match.epsilon)
    return _match_unweighted(value)


def _match_unweighted(value: ov.Output) -> NormMatch | None:
    kind, node = kind_of(value), value.get_node()
    if kind not in ("Multiply", "Divide") or not value.get_element_type().is_real():
        return None
    for x, factor in either_order(node)[: 2 if kind == "Multiply" else 1]:
        base, exponent = _as_power(factor)
        if exponent != (-0.5 if kind == "Multiply" else 0.5) or kind_of(base) != "Add":
            continue
        for mean, addend in either_order(base.get_node()):
            shape = shape_of(x)
            if _is_mean_square(mean, x) and shape == shape_of(value) and shape[-1] != DYNAMIC:
                epsilon = scalar(addend)
                return None if epsilon is None else NormMatch(x, np.ones(shape[-1], np.float32), epsilon)
    return None


def _as_power(value: ov.Output) -> tuple[ov.Output, float]:
    """Roots, reciprocals and powers of a value, as that value and one exponent."""
    kind, node = kind_of(value), value.get_node()
    if kind == "Sqrt":
        source, exponent = node.input_value(0), 0.5
    elif kind == "Divide" and scalar(node.input_value(0)) == 1:
        source, exponent = node.input_value(1), -1.0
    elif kind == "Power" and (given := scalar(node.input_value(1))) is not None:
        source, exponent = node.input_value(0), given
    else:
        return value, 1.0
    base, earlier = _as_power(source)
    return base, earlier * exponent


def _is_mean_square(mean: ov.Output, x: ov.Output) -> bool:
    node = mean.get_node()
    if kind_of(mean) != "ReduceMean" or not node.get_attributes()["keep_dims"]:
        return False
    square = node.input_value(0).get_node()
    if square.get_type_name() == "Power":
        is_square = square.input_value(0) == x and scalar(square.input_value(1)) == 2
    else:
        is_square = square.get_type_name() == "Multiply" and square.input_values() == [x, x]
    return is_square and integers(node.input_value(1)) in ([-1], [len(shape_of(x)) - 1])
