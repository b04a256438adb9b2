"""softmax(scale * query @ key^T + mask) @ value, written out as ONNX does, becomes SDPA."""

import functools
import math

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    NodePass,
    before,
    constant,
    consumers,
    convert,
    either_order,
    integers,
    kind_of,
    replace,
    reshape,
    scalar,
    shape_of,
    sole_consumer,
    transpose,
)

_LARGEST_HEAD = 256  # what is wider is more likely some other product, and suits a GEMM better
_ABSORBING = -1e30  # adding this to a score is the same as putting it in the score's place


Steps = list[tuple[str, ov.Output]]


class FuseAttention(NodePass):
    """With `for_paging`, also takes attention whose tensors are [batch * heads, length, size].

    Its reshapes are then taken to split and merge those two axes. Nothing else would fit a causal
    mask, and paging goes on to prove that the mask is one, or discards the model.
    """

    ROOTS = ("opset1.Softmax", "opset8.Softmax")

    def __init__(self, for_paging: bool = False) -> None:
        super().__init__()
        self._for_paging = for_paging

    def rewrite(self, node: ov.Node) -> bool:
        rank = len(shape_of(node.output(0)))
        if rank < 3 or node.get_attributes()["axis"] % rank != rank - 1:
            return False
        weighing = _weighing(node.output(0), self._for_paging)
        scores = _match_scores(node.input_value(0), self._for_paging) if weighing else None
        if not weighing or not scores:
            return False
        product, steps = scores
        attributes = product.get_attributes()
        (query, key), value = product.input_values(), weighing.input_value(1)
        if attributes["transpose_a"] or not all(0 < shape_of(x)[-1] <= _LARGEST_HEAD for x in (query, value)):
            return False

        ranks = {rank, *(len(shape_of(each)) for each in (query, key, value))}
        reshaped = [shape_of(operand) for kind, operand in steps if kind == "Reshape"]
        heads = next((shape[1] for shape in reshaped if len(shape) == 4), DYNAMIC)
        is_merged = len(shape_of(query)) == 3 and heads != DYNAMIC
        if not (ranks <= {3, 4} if is_merged else ranks == {4} and not reshaped):
            return False
        query, factors = _without_factors(query)
        key, key_factors = _without_factors(key if attributes["transpose_b"] else _last_two_swapped(key))
        scale, mask = _scale_and_mask(factors + key_factors, steps, query.get_element_type(), heads)
        tensors = (_with_heads(each, heads) for each in (query, key, value))
        try:
            attention = ops.scaled_dot_product_attention(*tensors, mask, scale)
        except RuntimeError:  # MatMul and Add broadcast in more ways than SDPA does
            return False
        attention.set_friendly_name(weighing.get_friendly_name())
        result = attention.output(0)
        replace(
            weighing.output(0), result if len(shape_of(weighing.output(0))) == 4 else _regrouped(result, [-1])
        )
        return True


def _scale_and_mask(
    factors: list[ov.Output], steps: Steps, dtype: ov.Type, heads: int
) -> tuple[ov.Output, ov.Output]:
    scale = functools.reduce(lambda a, b: ops.multiply(a, b).output(0), factors, _filled(1, dtype))
    masks: list[ov.Output] = []
    is_merged = heads != DYNAMIC
    for kind, operand in steps:
        if kind == "Reshape":
            is_merged = len(shape_of(operand)) == 3
        elif kind == "Add":
            masks.append(
                _with_heads(operand, heads) if is_merged and shape_of(operand)[:1] != (1,) else operand
            )
        else:
            apply = ops.multiply if kind == "Multiply" else ops.divide
            scale, *masks = (apply(each, operand).output(0) for each in (scale, *masks))
    mask = functools.reduce(lambda a, b: ops.add(a, b).output(0), masks) if masks else _filled(0, dtype)
    if masks and (missing := 4 - len(shape_of(mask))):
        mask = ops.unsqueeze(mask, constant(range(missing))).output(0)
    return reshape(scale, []), mask


def _with_heads(value: ov.Output, heads: int) -> ov.Output:
    return _regrouped(value, [-1, heads]) if len(shape_of(value)) == 3 else value


def _regrouped(value: ov.Output, leading: list[int]) -> ov.Output:
    """Reshapes all but the last two axes."""
    last_two = ops.gather(ops.shape_of(value), constant([-2, -1]), constant(0))
    return ops.reshape(value, ops.concat([constant(leading), last_two], 0), special_zero=False).output(0)


def _last_two_swapped(value: ov.Output) -> ov.Output:
    *leading, rows, columns = range(len(shape_of(value)))
    return transpose(value, [*leading, columns, rows])


def _weighing(weights: ov.Output, for_paging: bool) -> ov.Node | None:
    """The MatMul that applies the weights, perhaps after NaNs become zeros, which SDPA does too."""
    readers = {reader.get_type_name(): reader for reader in consumers(weights)}
    if len(consumers(weights)) == 2 and readers.keys() == {"IsNaN", "Select"}:
        is_nan, instead, otherwise = readers["Select"].input_values()
        is_nan = before(is_nan, "Convert")
        if is_nan != readers["IsNaN"].output(0) or scalar(instead) != 0 or otherwise != weights:
            return None
        weights = readers["Select"].output(0)
    while for_paging and (reshaping := sole_consumer(weights, "Reshape")):
        weights = reshaping.output(0)
    matmul = sole_consumer(weights, "MatMul")
    return (
        matmul
        if matmul and matmul.input_value(0) == weights and not any(matmul.get_attributes().values())
        else None
    )


def _match_scores(scores: ov.Output, for_paging: bool) -> tuple[ov.Node, Steps] | None:
    """The MatMul of query and key, and what is then added to it or scales it, in order."""
    kind, node = kind_of(scores), scores.get_node()
    if len(consumers(scores)) != 1:
        return None
    if kind == "MatMul":
        return node, []
    if for_paging and kind == "Reshape" and (found := _match_scores(node.input_value(0), for_paging)):
        return found[0], [*found[1], (kind, scores)]
    if for_paging and kind == "Broadcast":
        return _match_scores(node.input_value(0), for_paging)
    if for_paging and kind == "Maximum" and (scalar(node.input_value(1)) or 0) <= _ABSORBING:
        return _match_scores(node.input_value(0), for_paging)  # this floor lifts masked scores only
    if kind == "Select":
        condition, *choices = node.input_values()
        for kept in (0, 1):
            fill = scalar(choices[1 - kept])
            if (
                fill is not None
                and fill <= _ABSORBING
                and (found := _match_scores(choices[kept], for_paging))
            ):
                choices[kept] = _filled(0, scores.get_element_type())
                return found[0], [*found[1], ("Add", ops.select(condition, *choices).output(0))]
    if kind in ("Add", "Multiply", "Divide"):
        for inner, operand in either_order(node)[: 1 if kind == "Divide" else 2]:
            if (kind == "Add" or _is_one_number(operand)) and (found := _match_scores(inner, for_paging)):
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
            if _is_one_number(factor) and len(shape_of(inner)) == len(shape_of(value)):
                inner, factors = _without_factors(inner)
                return inner, [*factors, factor]
    return value, []


def _is_one_number(value: ov.Output) -> bool:
    return DYNAMIC not in shape_of(value) and math.prod(shape_of(value)) == 1


def _filled(number: float, dtype: ov.Type) -> ov.Output:
    return convert(constant(number, "float32"), dtype)
