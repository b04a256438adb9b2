"""Products with a constant matrix, on the tuned GEMM and GEMV."""

import math

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.linear import Linear
from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.tensors import Storage, Tensor, View
from pagedcl.lowering.trace import Trace


def rows_of(view: View) -> Rows:
    """A view whose rows are evenly spaced, once it has its buffer."""
    spacings = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size != 1]
    stride = spacings[-1] if spacings else view.shape[-1]
    return Rows(view.storage.buffer, view.storage.element, int(stride), int(view.offset))


def _pack_weights(node: Node, device: Device, precision: str) -> Linear:
    op = node.op
    return Linear(device, op.matrices, dtype=precision, bias=op.bias, norm=op.norm, gate=op.gate)


@lowers(
    "Linear",
    accepts=is_ours,
    operands=lambda op: [op.input_value(0)] + ([op.residual] if op.attributes["has_residual"] else []),
    rounded_inputs=lambda node: [] if node.attributes["has_norm"] else [0],
    prepare=_pack_weights,
)
def linear(trace: Trace, node: Node, x: Tensor, residual: Tensor | None = None) -> Tensor:
    layer: Linear = node.prepared
    if x.shape[-1] != layer.inputs:
        raise InputError(f"rows of {x.shape[-1]} elements meet weights for {layer.inputs}")
    element = trace.precision if node.outputs[0].narrow else "f32"
    out, count = View.empty((*x.shape[:-1], layer.outputs), node.dtype, element), int(math.prod(x.shape[:-1]))
    if not count:
        return out
    wide_first = ("f32", trace.precision)
    views = trace.by_rows([x], wide_first if node.attributes["has_norm"] else wide_first[::-1], matrix=True)
    if residual:
        whole = residual if residual.shape == out.shape else movement.broadcast(residual, out.shape)
        views += trace.by_rows([whole], wide_first, matrix=True)
    scratch = Storage("u8", layer.scratch_bytes(count))

    def bind() -> list[Launch]:
        source, *added = map(rows_of, views)
        return layer.bind(count, source, rows_of(out), scratch.buffer, *added)

    trace.add_dispatch([*views, out, scratch], bind)
    return out
