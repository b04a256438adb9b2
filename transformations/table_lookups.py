"""Slices of a table of positions become lookups, which work for tokens in any order.

The two agree wherever the positions lie inside the table, and the probe finds how far that is.
"""

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import (
    DYNAMIC,
    NodePass,
    constant,
    consumers,
    integers,
    replace_with_node,
    reshape,
    scalar,
    shape_of,
)


class SliceToLookup(NodePass):
    ROOTS = ("opset13.Slice",)

    def rewrite(self, node: ov.Node) -> bool:
        table, start, stop, step, *axes = node.input_values()
        if DYNAMIC in shape_of(table) or scalar(step) != 1 or integers(stop) is not None:
            return False
        axis = integers(axes[0]) if axes else [0]
        if axis is None or len(shape_of(table)) < 2:
            return False
        if scalar(start) == 0:  # table[:total][positions]
            return _skip_slice(node.output(0), table, axis[0])
        if integers(start) is None:  # table[past:total]
            positions = ops.range(reshape(start, []), reshape(stop, []), constant(1), "i64")
            replace_with_node(node, ops.gather(table, positions, constant(axis[0])))
            return True
        return False


def _skip_slice(part: ov.Output, table: ov.Output, axis: int) -> bool:
    """Makes each lookup in the start of a table read the whole table."""
    rank, changed = len(shape_of(table)), False
    for reader in consumers(part):
        if reader.get_type_name() == "Convert":
            whole = ops.convert(table, reader.get_element_type()).output(0)
            changed |= _skip_slice(reader.output(0), whole, axis)
        elif reader.get_type_name() == "Gather" and reader.input_value(0) == part:
            same_axis = integers(reader.input_value(2)) in ([axis % rank], [axis % rank - rank])
            if same_axis and integers(reader.input_value(1)) is None:  # a constant may count from the end
                reader.set_argument(0, table)
                changed = True
    return changed
