"""Variables: tensors that stay on the device from one run to the next."""

from pagedcl.lowering import movement
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.ops.elementwise import filled
from pagedcl.lowering.tensors import Tensor, View
from pagedcl.lowering.trace import Trace


@lowers("ReadValue", moves=[0])
def read_value(trace: Trace, node: Node, initial: Tensor | None = None) -> Tensor:
    value = node.outputs[0]
    trace.replayable = False  # the next run finds the variable in another buffer, and often longer
    current = trace.state.get(node.attributes["variable_id"])
    if current is None:
        initial = initial or filled(0, value.dtype, [size or 0 for size in value.dims or ()])
        [current] = trace.copy([initial], trace.precision if value.narrow else None)
    # The same kernels must serve the first run and the later ones, whatever the initial value's shape.
    return View(current.storage, value.settle([Length(size) for size in current.shape]), value.dtype)


def _is_cache(assign: Node) -> bool:
    """Whether the variable only collects what other nodes read, and so may be rounded if they round it.

    Any other, such as a running total, would be rounded again at every run.
    """
    value = assign.op.input_value(0)
    readers = {port.get_node().get_type_name() for port in value.get_target_inputs()}
    return value.get_node().get_type_name() == "Concat" and bool(readers - {"Assign", "ShapeOf"})


@lowers("Assign", rounded_inputs=lambda node: [0] if _is_cache(node) else [])
def assign(trace: Trace, node: Node, x: Tensor) -> Tensor:
    if not isinstance(x, View) or not _is_whole_and_unplaced(x):
        [x] = trace.copy([x], trace.precision if node.inputs[0].narrow else None)
    # With a buffer of its own, it is not the arena's to reuse.
    x.storage.buffer = trace.device.allocate(x.storage.nbytes, "the model's state")
    trace.new_state[node.attributes["variable_id"]] = x
    return x


def _is_whole_and_unplaced(view: View) -> bool:
    """Whether the kernel that computes the view can write straight into the variable."""
    storage = view.storage
    unplaced = storage.buffer is None and storage.content is None
    return unplaced and movement.is_contiguous(view) and view.size == storage.size
