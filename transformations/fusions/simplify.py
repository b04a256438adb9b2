"""Removes ops that do nothing, and joins those that amount to one, such as two transposes."""

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    NodePass,
    before,
    consumers,
    either_order,
    integers,
    kind_of,
    replace,
    reshape,
    scalar,
    shape_of,
    transpose,
)


class Simplify(NodePass):
    ROOTS = tuple(
        f"opset13.{kind}" for kind in (*RESHAPES, "Transpose", "Convert", "Multiply", "Slice", "Concat")
    )

    def rewrite(self, node: ov.Node) -> bool:
        simpler = _simpler(node)
        # An output keeps its own node, so that it does not become another name for an input.
        if simpler is None or any(reader.get_type_name() == "Result" for reader in consumers(node.output(0))):
            return False
        replace(node.output(0), simpler)
        return True


def _simpler(node: ov.Node) -> ov.Output | None:
    kind, source = node.get_type_name(), node.input_value(0)
    if kind == "Convert":
        return source if source.get_element_type() == node.get_element_type() else None
    if kind == "Transpose":
        order = integers(node.input_value(1))
        return transpose(source, order) if order and kind_of(source) == "Transpose" else None
    shape = shape_of(node.output(0))
    if node.get_output_partial_shape(0).rank.is_dynamic:
        return None
    if kind == "Multiply":
        return _simpler_product(node)
    if kind == "Concat":
        axis = node.get_attributes()["axis"]
        parts = [part for part in node.input_values() if shape_of(part)[axis:][:1] != (0,)]
        return parts[0] if len(parts) == 1 else None
    if kind == "Slice":
        axes = integers(node.input_value(4)) if node.get_input_size() == 5 else None
        is_whole = axes and shape == shape_of(source) and all(shape[axis] != DYNAMIC for axis in axes)
        return source if is_whole and set(integers(node.input_value(3)) or ()) == {1} else None
    if shape.count(DYNAMIC) > 1 or 0 in shape:
        return None
    origin = before(source, *RESHAPES)
    if shape_of(origin) == shape and origin.get_partial_shape().rank.is_static:
        return origin
    return reshape(origin, shape) if origin != source else None


def _simpler_product(node: ov.Node) -> ov.Output | None:
    for value, factor in either_order(node):
        if kind_of(factor) == "Sigmoid" and factor.get_node().input_value(0) == value:
            return ops.swish(value).output(0)
        if scalar(factor) == 1 and shape_of(value) == shape_of(node.output(0)):
            return value
    return None
