"""Moves the transposes around a convolution, which wants its channels first, until they cancel."""

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import NodePass, constant, integers, kind_of, replace, transpose

_SWAP = [0, 2, 1]


class SinkTransposes(NodePass):
    """Past splits and products, and into the MatMul that undoes them, which can then become a Linear."""

    ROOTS = ("opset13.VariadicSplit", "opset13.Multiply", "opset13.MatMul")

    def rewrite(self, node: ov.Node) -> bool:
        first, second = map(_unswapped, node.input_values()[:2])
        results = _without_swaps(node, first, second) if first else []
        for old, new in zip(node.outputs(), results, strict=False):
            replace(old, new)
        return bool(results)


def _without_swaps(node: ov.Node, first: ov.Output, second: ov.Output | None) -> list[ov.Output]:
    kind, attributes = node.get_type_name(), node.get_attributes()
    if kind == "MatMul" and attributes["transpose_a"]:
        return ops.matmul(first, node.input_value(1), False, attributes["transpose_b"]).outputs()
    if kind == "Multiply" and second:
        return [transpose(ops.multiply(first, second).output(0), _SWAP)]
    if kind == "VariadicSplit" and integers(node.input_value(1)) in ([1], [-2]):
        parts = ops.variadic_split(first, constant(2), node.input_value(2))
        return [transpose(part, _SWAP) for part in parts.outputs()]
    return []


def _unswapped(value: ov.Output) -> ov.Output | None:
    is_swap = kind_of(value) == "Transpose" and integers(value.get_node().input_value(1)) == _SWAP
    return value.get_node().input_value(0) if is_swap else None
