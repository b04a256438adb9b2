"""The layers that keep a state in a slot for each sequence. The runner binds them to its plan and slots."""

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.recurrent import Convolution, DeltaRule, Recurrence, SelectiveScan
from pagedcl.errors import InputError
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.ops.linear import rows_of
from pagedcl.lowering.tensors import Tensor, View
from pagedcl.lowering.trace import Trace


def _make_layer(node: Node, device: Device, precision: str) -> Recurrence:
    op, attributes = node.op, node.attributes
    if node.type == "CausalConv":
        return Convolution(
            device, op.weight, op.bias, attributes["activation"] == "silu", attributes["history"]
        )
    heads, *sizes = op.state_shape
    if node.type == "SelectiveScan":
        return SelectiveScan(device, heads, attributes["num_groups"], *sizes)
    epsilon = attributes["epsilon"] if attributes["normalize"] else None
    return DeltaRule(
        device, heads, attributes["num_k_heads"], sizes[0], sizes[1], attributes["scale"], epsilon
    )


@lowers(
    "CausalConv",
    "GatedDeltaRule",
    "SelectiveScan",
    accepts=is_ours,
    operands=lambda op: op.input_values()[: len(op.widths)],
    prepare=_make_layer,
)
def recurrence(trace: Trace, node: Node, *inputs: Tensor) -> Tensor:
    """All is f32 at any precision: a state would keep each rounding for as long as it remembers."""
    tokens = inputs[0].shape[0]
    *expected, out_shape = [(tokens, width) for width in node.prepared.widths]
    if [each.shape for each in inputs] != expected:
        raise InputError(f"the inputs are {[each.shape for each in inputs]}, not {expected}")
    views = [*trace.by_rows(inputs, ["f32"], matrix=True), View.empty(out_shape, node.dtype, "f32")]
    bind = trace.paging[node].bind
    trace.add_dispatch(views, lambda: bind(*map(rows_of, views)))
    return views[-1]
