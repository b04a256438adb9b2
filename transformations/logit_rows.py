"""Makes a paged model compute its first output for chosen tokens only."""

import math

import openvino as ov
import openvino.opset13 as ops

from pagedcl.errors import ModelError
from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    constant,
    kind_of,
    new_input,
    require_model,
    shape_of,
)
from pagedcl.transformations.paging.layouts import ELEMENTWISE

LOGIT_ROWS = "logit_rows"


def select_logit_rows(paged: ov.Model) -> None:
    """Adds the input `logit_rows`, i32 [n]: the tokens whose logits are wanted. Changes the model.

    The rows are picked as early as the graph allows, which is usually after the last attention.
    A model that has that input already stays as it is.
    """
    require_model(paged)
    if any(LOGIT_ROWS in port.get_names() for port in paged.inputs):
        return
    result = paged.get_results()[0]
    cut, readers = result.input_value(0), [result.input(0)]
    if shape_of(cut).count(DYNAMIC) != 1:
        raise ModelError(f"the model's first output is {cut.get_partial_shape()}, not a row for each token")
    # Grow the part that will run on the chosen rows, and note each time that a single value feeds it.
    feeds = {cut: readers}
    while value := next((v for v, inside in feeds.items() if _can_absorb(v, len(inside))), None):
        del feeds[value]
        for port in value.get_node().inputs():
            if DYNAMIC in shape_of(source := port.get_source_output()):
                feeds[source] = [*feeds.get(source, []), port]
        if len(feeds) == 1:
            ((cut, readers),) = feeds.items()

    rows = new_input(LOGIT_ROWS, ov.Type.i32, [DYNAMIC])
    picked = ops.gather(cut, rows, constant(shape_of(cut).index(DYNAMIC)))
    picked.set_friendly_name("select_logit_rows")
    for port in readers:
        port.replace_source_output(picked.output(0))
    paged.add_parameters([rows])


def _can_absorb(value: ov.Output, readers_inside: int) -> bool:
    """Whether a value is wanted for the chosen rows alone, and its node runs on any number of rows."""
    node, kind = value.get_node(), kind_of(value)
    sources = [shape_of(source) for source in node.input_values()]
    if readers_inside < len(value.get_target_inputs()) or any(shape.count(DYNAMIC) > 1 for shape in sources):
        return False
    if kind in RESHAPES:
        same_rows = math.prod(sources[0]) == math.prod(shape_of(value))
        return same_rows and kind_of(node.input_values()[-1]) == "Constant"
    if kind == "MatMul":
        return DYNAMIC not in sources[1]
    return kind in ELEMENTWISE or kind in ("MVN", "ReduceMean")
