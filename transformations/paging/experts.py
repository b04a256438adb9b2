"""Recognises an expert that runs only on the tokens routed to it, and shows that it treats each apart.

    rows, choices = NonZero(routed)
    total[rows] += expert(x[rows]) * weights[rows, choices]

Between NonZero and the sum, values have one row for each routed token. In a static model, that axis is the
only dynamic one.
"""

import math

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    constant,
    either_order,
    integers,
    kind_of,
    shape_of,
    upstream,
)
from pagedcl.transformations.paging.layouts import ELEMENTWISE, MixesTokens


def dispatch_inputs(node: ov.Node) -> list[ov.Output] | None:
    """If the node sums an expert's results in, the values of which its row r reads only row r."""
    attributes = node.get_attributes() if node.get_type_name() == "ScatterElementsUpdate" else {}
    if attributes.get("reduction") != "sum" or integers(node.input_value(3)) != [0]:
        return None
    total, indices, updates = node.input_values()[:3]
    rows = _before_moves(indices)
    split = rows.get_node()
    if kind_of(rows) != "Split" or rows.get_index() or kind_of(split.input_value(0)) != "NonZero":
        return None
    routed = split.input_value(0).get_node().input_value(0)
    if len(shape_of(routed)) != 2 or split.get_output_size() != 2 or integers(split.input_value(1)) != [0]:
        return None
    try:
        return [total, routed, *_gathered(updates, rows, split.output(1))]
    except MixesTokens:
        return None


def _gathered(value: ov.Output, rows: ov.Output, choices: ov.Output) -> list[ov.Output]:
    """The values whose rows were picked to compute this one. Raises unless each row was computed alone."""
    value = _before_moves(value)
    node, kind = value.get_node(), kind_of(value)
    inputs = node.input_values()
    if not _has_routed_rows(value):
        raise MixesTokens
    if kind == "Gather" and integers(inputs[2]) == [0] and not node.get_attributes().get("batch_dims"):
        return [
            inputs[0] if _before_moves(inputs[1]) == rows else _table(inputs[0], inputs[1], rows, choices)
        ]
    if kind == "MatMul" and not node.get_attributes()["transpose_a"] and len(shape_of(inputs[0])) == 2:
        operands = inputs[:1] if _is_constant(inputs[1]) else []
    elif kind in ELEMENTWISE or (kind in ("Split", "VariadicSplit") and integers(inputs[1]) in ([1], [-1])):
        operands = [each for each in inputs if not _is_constant(each)]
    else:
        operands = []
    if not operands or any(len(shape_of(each)) != len(shape_of(value)) for each in operands):
        raise MixesTokens
    return [source for each in operands for source in _gathered(each, rows, choices)]


def _table(flat: ov.Output, index: ov.Output, rows: ov.Output, choices: ov.Output) -> ov.Output:
    """The table of which `flat[index]` is `table[rows, choices]`."""
    if kind_of(flat) == "Reshape" and kind_of(index) == "Add":
        table = flat.get_node().input_value(0)
        for column, start in either_order(index.get_node()):
            if _before_moves(column) != choices or kind_of(start) != "Multiply":
                continue
            for row, stride in either_order(start.get_node()):
                if _before_moves(row) == rows and _is_row_length(stride, table, flat, choices):
                    return table
    raise MixesTokens


def _is_row_length(stride: ov.Output, table: ov.Output, flat: ov.Output, choices: ov.Output) -> bool:
    routed = shape_of(choices.get_node().input_value(0).get_node().input_value(0))
    if (
        shape_of(table) != routed
        or shape_of(flat)[0] != math.prod(routed)
        or shape_of(stride) not in ((), (1,))
    ):
        return False
    # Shape inference works the stride out, even if it is made from shapes.
    sized = ops.broadcast(constant(0), ops.reshape(stride, constant([1]), special_zero=False))
    return shape_of(sized.output(0)) == routed[1:]


def _before_moves(value: ov.Output) -> ov.Output:
    """Looks through ops that change a row's type or shape, and leave it in its place."""
    while (kind := kind_of(value)) in (*RESHAPES, "Broadcast", "Convert") and _has_routed_rows(value):
        source = value.get_node().input_value(0)
        before, after = shape_of(source), shape_of(value)
        if kind in RESHAPES:
            keeps_rows = math.prod(before) == math.prod(after) and (
                before == (1, DYNAMIC) or _has_routed_rows(source)
            )
        else:
            keeps_rows = len(before) == len(after) and _has_routed_rows(source)
        if not keeps_rows:
            break
        value = source
    return value


def _has_routed_rows(value: ov.Output) -> bool:
    shape = shape_of(value)
    return shape[:1] == (DYNAMIC,) and DYNAMIC not in shape[1:]


def _is_constant(value: ov.Output) -> bool:
    return not _has_routed_rows(value) and all(
        node.get_input_size() or node.get_type_name() == "Constant" for node in upstream([value])
    )
