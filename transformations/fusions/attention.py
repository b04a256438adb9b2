"""softmax(scale * query @ key^T + mask) @ value, written out as ONNX does, becomes SDPA."""

import functools
import math

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    NodePass,
    constant,
    consumers,
    convert,
    either_order,
    integers,
    kind_of,
    replace_with_node,
    reshape,
    scalar,
    shape_of,
    sole_consumer,
    transpose,
)

_LAST_TWO_SWAPPED = (0, 1, 3, 2)
_LARGEST_HEAD = 256  # what is wider is more likely some other product, and suits a GEMM better
_ABSORBING = -1e30  # adding this to a score is the same as putting it in the score's place


class FuseAttention(NodePass):
    ROOTS = ("opset1.Softmax", "opset8.Softmax")

    def rewrite(self, node: ov.Node) -> bool:
        if len(shape_of(node.output(0))) != 4 or node.get_attributes()["axis"] % 4 != 3:
            return False
        weighing = _weighing(node.output(0))
        scores = _match_scores(node.input_value(0)) if weighing else None
        if not weighing or not scores:
            return False
        product, steps = scores
        attributes = product.get_attributes()
        (query, key), value = product.input_values(), weighing.input_value(1)
        if attributes["transpose_a"] or any(len(shape_of(each)) != 4 for each in (query, key, value)):
            return False
        if not all(0 < shape_of(each)[3] <= _LARGEST_HEAD for each in (query, value)):
            return False

        dtype = query.get_element_type()
        query, factors = _without_factors(query)
        key, key_factors = _without_factors(
            key if attributes["transpose_b"] else transpose(key, _LAST_TWO_SWAPPED)
        )
        scale, masks = _product(factors + key_factors, dtype), []
        for kind, operand in steps:
            if kind == "Add":
                masks.append(operand)
            else:
                apply = ops.multiply if kind == "Multiply" else ops.divide
                scale, *masks = (apply(each, operand).output(0) for each in (scale, *masks))
        mask = functools.reduce(lambda a, b: ops.add(a, b).output(0), masks) if masks else _filled(0, dtype)
        if masks and (missing := 4 - len(shape_of(mask))):
            mask = ops.unsqueeze(mask, constant(range(missing))).output(0)
        replace_with_node(
            weighing, ops.scaled_dot_product_attention(query, key, value, mask, reshape(scale, []))
        )
        return True


def _weighing(weights: ov.Output) -> ov.Node | None:
    """The MatMul that applies the weights, perhaps after NaNs become zeros, which SDPA does too."""
    readers = {reader.get_type_name(): reader for reader in consumers(weights)}
    if len(consumers(weights)) == 2 and readers.keys() == {"IsNaN", "Select"}:
        is_nan, instead, otherwise = readers["Select"].input_values()
        while kind_of(is_nan) == "Convert":
            is_nan = is_nan.get_node().input_value(0)
        if is_nan != readers["IsNaN"].output(0) or scalar(instead) != 0 or otherwise != weights:
            return None
        weights = readers["Select"].output(0)
    matmul = sole_consumer(weights, "MatMul")
    return (
        matmul
        if matmul and matmul.input_value(0) == weights and not any(matmul.get_attributes().values())
        else None
    )


def _match_scores(scores: ov.Output) -> tuple[ov.Node, list[tuple[str, ov.Output]]] | None:
    """The MatMul of query and key, and what is then added to it or scales it, in order."""
    kind, node = kind_of(scores), scores.get_node()
    if len(consumers(scores)) != 1:
        return None
    if kind == "MatMul":
        return node, []
    if kind == "Select":
        condition, *choices = node.input_values()
        for kept in (0, 1):
            fill = scalar(choices[1 - kept])
            if fill is not None and fill <= _ABSORBING and (found := _match_scores(choices[kept])):
                choices[kept] = _filled(0, scores.get_element_type())
                return found[0], [*found[1], ("Add", ops.select(condition, *choices).output(0))]
    if kind in ("Add", "Multiply", "Divide"):
        for inner, operand in either_order(node)[: 1 if kind == "Divide" else 2]:
            if (kind == "Add" or _is_one_number(operand)) and (found := _match_scores(inner)):
                return found[0], [*found[1], (kind, operand)]
    return None


def _without_factors(value: ov.Output) -> tuple[ov.Output, list[ov.Output]]:
    """A value before it was multiplied by single numbers, and those numbers."""
    node = value.get_node()
    if kind_of(value) == "Transpose" and (order := integers(node.input_value(1))):
        inner, factors = _without_factors(node.input_value(0))
        return (transpose(inner, order) if factors else value), factors
    if kind_of(value) == "Multiply":
        for inner, factor in either_order(node):
            if _is_one_number(factor) and len(shape_of(inner)) == 4:
                inner, factors = _without_factors(inner)
                return inner, [*factors, factor]
    return value, []


def _is_one_number(value: ov.Output) -> bool:
    return DYNAMIC not in shape_of(value) and math.prod(shape_of(value)) == 1


def _filled(number: float, dtype: ov.Type) -> ov.Output:
    return convert(constant(number, "float32"), dtype)


def _product(factors: list[ov.Output], dtype: ov.Type) -> ov.Output:
    return functools.reduce(lambda a, b: ops.multiply(a, b).output(0), factors, _filled(1, dtype))
