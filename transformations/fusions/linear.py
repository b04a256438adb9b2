"""MatMuls by constant weights become Linear, together with what surrounds them.

That is the RMSNorm before; the other projections of the same input (QKV); and after, the bias, the
gate of a gated MLP and the residual connection.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.fusions.rms_norm import NormMatch, match_rms_norm
from pagedcl.transformations.graph import (
    DYNAMIC,
    SDPA,
    NodePass,
    constant,
    consumers,
    is_near_source,
    kind_of,
    last_axis_constant,
    other_operand,
    replace,
    scalar,
    shape_of,
    sole_consumer,
)
from pagedcl.transformations.ops import Linear
from pagedcl.transformations.weights import describe_weight

_LONGEST_PATH = 50  # values between a projection and attention
_NOT_ATTENTION = 3


@dataclass
class Projection:
    matmul: ov.Node
    transposed: bool
    format: object
    bias: np.ndarray | None
    result: ov.Output

    @property
    def outputs(self) -> int:
        return shape_of(self.result)[-1]


class FuseLinear(NodePass):
    ROOTS = ("opset13.MatMul",)

    def __init__(self) -> None:
        super().__init__()
        self._done: set[int] = set()

    def rewrite(self, node: ov.Node) -> bool:
        if node.get_instance_id() in self._done:
            return False
        x = node.input_value(0)
        readers = consumers(x)
        projections = [projection for reader in readers if (projection := _match_projection(reader, x))]
        self._done.update(projection.matmul.get_instance_id() for projection in projections)
        norm = _norm_before(x) if len(projections) == len(readers) else None
        if norm:
            for target in x.get_target_inputs():
                if target.get_node().get_type_name() == "ShapeOf":
                    target.replace_source_output(norm.x)
        if len(projections) > 2:
            projections.sort(key=lambda projection: _attention_input(projection.result))
        stacks: dict[object, list[Projection]] = {}
        for projection in projections:
            stacks.setdefault((projection.format, projection.transposed), []).append(projection)
        for stack in stacks.values():
            _fuse_stack(x, norm, stack)
        return bool(projections)


def _norm_before(x: ov.Output) -> NormMatch | None:
    """The RMSNorm that gives x, perhaps with its tokens laid out anew, as they are for a router."""
    if kind_of(x) != "Reshape":
        return match_rms_norm(x)
    source, target = x.get_node().input_values()
    norm = match_rms_norm(source) if shape_of(source)[-1:] == shape_of(x)[-1:] else None
    if norm:
        norm.x = ops.reshape(norm.x, target, x.get_node().get_attributes()["special_zero"]).output(0)
    return norm


def _match_projection(node: ov.Node, x: ov.Output) -> Projection | None:
    if node.get_type_name() != "MatMul" or node.input_value(0) != x or len(shape_of(x)) < 2:
        return None
    attributes = node.get_attributes()
    transposed = not attributes["transpose_b"]
    weight = None if attributes["transpose_a"] else describe_weight(node.input_value(1), transposed)
    if weight is None:
        return None
    result, bias = node.output(0), None
    if add := sole_consumer(result, "Add"):
        bias = last_axis_constant(other_operand(add, result), like=result)
        result = result if bias is None else add.output(0)
    return Projection(node, transposed, weight.format, bias, result)


def _attention_input(value: ov.Output) -> int:
    """Which input of attention a value leads to, so that QKV is stacked in that order in every layer."""
    waiting, seen = deque([value]), {value}
    while waiting:
        for target in waiting.popleft().get_target_inputs():
            node = target.get_node()
            if node.get_type_name() in (SDPA, "PagedAttention"):
                return target.get_index()
            if node.get_type_name() not in ("MatMul", "ShapeOf") and len(seen) < _LONGEST_PATH:
                fresh = [output for output in node.outputs() if output not in seen]
                seen.update(fresh)
                waiting.extend(fresh)
    return _NOT_ATTENTION


def _fuse_stack(x: ov.Output, norm: NormMatch | None, stack: list[Projection]) -> None:
    """Fuses projections of one input whose weights have one format."""
    rest = list(stack)
    for first in stack:
        if gated := _match_gated(first, rest):
            parts, gate, product = gated
            rest = [projection for projection in rest if not any(projection is part for part in parts)]
            replace(product, _linear(x, norm, parts, gate=gate))
    if len(rest) > 1:
        sizes = constant([projection.outputs for projection in rest])
        results = ops.variadic_split(_linear(x, norm, rest), constant(-1), sizes).outputs()
        for projection, result in zip(rest, results, strict=True):
            replace(projection.result, result)
    elif rest:
        result = rest[0].result
        add = sole_consumer(result, "Add")
        if add and _is_residual(residual := other_operand(add, result), result):
            replace(add.output(0), _linear(x, norm, rest, residual=residual))
        else:
            replace(result, _linear(x, norm, rest))


def _match_gated(
    first: Projection, stack: list[Projection]
) -> tuple[list[Projection], str, ov.Output] | None:
    """gate(first) * another projection, or the same of the two halves of `first`."""
    split = sole_consumer(first.result, "Split", "VariadicSplit")
    halves = split.outputs() if split else []
    if len(halves) == 2 and all(2 * shape_of(half)[-1] == first.outputs for half in halves):
        gated, candidates = halves[0], {halves[1]: [first]}
    else:
        gated = first.result
        candidates = {other.result: [first, other] for other in stack if other.outputs == first.outputs}
    activation = sole_consumer(gated, "Swish", "Gelu", "Relu")
    product = activation and sole_consumer(activation.output(0), "Multiply")
    if not activation or not product or not (gate := gate_name(activation)):
        return None
    second = other_operand(product, activation.output(0))
    if second not in candidates or not sole_consumer(second, "Multiply"):
        return None
    return candidates[second], gate, product.output(0)


def gate_name(activation: ov.Node) -> str | None:
    kind = activation.get_type_name()
    if kind == "Gelu":
        return "gelu_tanh" if activation.get_attributes().get("approximation_mode") == "TANH" else "gelu"
    if kind == "Swish":
        return "silu" if activation.get_input_size() == 1 or scalar(activation.input_value(1)) == 1 else None
    return "relu"


def _is_residual(addend: ov.Output, result: ov.Output) -> bool:
    """Two unknown dimensions might broadcast, but not those of a block's input and its result."""
    if shape_of(addend) != shape_of(result) or addend == result:
        return False
    return DYNAMIC not in shape_of(result) or is_near_source(addend, result)


def _linear(
    x: ov.Output,
    norm: NormMatch | None,
    parts: list[Projection],
    gate: str = "",
    residual: ov.Output | None = None,
) -> ov.Output:
    inputs = [norm.x if norm else x, *(part.matmul.input_value(1) for part in parts)]
    if has_bias := any(part.bias is not None for part in parts):
        biases = [np.zeros(part.outputs) if part.bias is None else part.bias for part in parts]
        inputs.append(constant(np.concatenate(biases), np.float32))
    if norm:
        inputs.append(constant(norm.weight, np.float32))
    if residual:
        inputs.append(residual)
    node = Linear(
        inputs,
        count=len(parts),
        transposed=parts[0].transposed,
        has_bias=has_bias,
        has_norm=bool(norm),
        has_residual=bool(residual),
        epsilon=norm.epsilon if norm else 0,
        gate=gate,
    )
    node.set_friendly_name(parts[0].matmul.get_friendly_name())
    return node.output(0)
