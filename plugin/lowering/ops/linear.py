"""Products with a constant matrix, on the tuned GEMM and GEMV."""

import math
from dataclasses import dataclass

import numpy as np

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.linear.scaling import activation_factor, needs_f32
from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.tensors import Computed, Storage, Tensor, View
from pagedcl.lowering.trace import Trace


@dataclass(frozen=True)
class _Layer:
    linear: Linear
    out_factor: float | None  # divided by this, the results are proved to fit f16

    @property
    def nbytes(self) -> int:
        return self.linear.nbytes

    @property
    def decompressed(self) -> bool:
        return self.linear.decompressed


class _Scaled(Computed):
    """A view times a factor. The next Linear reads the view as it is, and multiplies its sums instead."""

    def __init__(self, view: View, factor: float) -> None:
        def read(kernel: Kernel, index: Index) -> Code:
            return kernel.let("float", "{} * {}", kernel.read(view, index), kernel.scalar("f32", factor))

        super().__init__(view.shape, view.dtype, read, view)
        self.view, self.factor = view, factor


def rows_of(view: View) -> Rows:
    """A view whose rows are evenly spaced, once it has its buffer."""
    spacings = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size != 1]
    stride = spacings[-1] if spacings else view.shape[-1]
    return Rows(view.storage.buffer, view.storage.element, int(stride), int(view.offset))


def _pack_weights(node: Node, device: Device, precision: str) -> _Layer:
    op, matrices, result = node.op, node.op.matrices, node.outputs[0]
    input_bounds = np.abs(op.norm[0]) if op.norm else node.inputs[0].bounds
    if precision == "f16" and input_bounds is not None and needs_f32(input_bounds, matrices):
        precision = "f32"
    layer = Linear(device, matrices, dtype=precision, bias=op.bias, norm=op.norm, gate=op.gate)
    if result.between_linears:
        result.bounds = layer.output_bounds()
    return _Layer(layer, None if result.bounds is None else activation_factor(result.bounds))


@lowers(
    "Linear",
    accepts=is_ours,
    operands=lambda op: [op.input_value(0)] + ([op.residual] if op.attributes["has_residual"] else []),
    prepare=_pack_weights,
)
def linear(trace: Trace, node: Node, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """x stays f32 until the kernel has scaled its rows, unless it is known to fit f16."""
    layer, out_factor = node.prepared.linear, node.prepared.out_factor
    x, x_factor = (x.view, x.factor) if isinstance(x, _Scaled) else (x, 1)
    if x.shape[-1] != layer.inputs:
        raise InputError(f"rows of {x.shape[-1]} elements meet weights for {layer.inputs}")
    element = trace.precision if node.outputs[0].narrow or out_factor else "f32"
    out, count = View.empty((*x.shape[:-1], layer.outputs), node.dtype, element), int(math.prod(x.shape[:-1]))
    if not count:
        return out
    wide_first = ("f32", trace.precision)
    views = trace.by_rows([x], wide_first, matrix=True)
    if residual:
        whole = residual if residual.shape == out.shape else movement.broadcast(residual, out.shape)
        views += trace.by_rows([whole], wide_first, matrix=True)
    scratch = Storage("u8", layer.scratch_bytes(count))

    def bind() -> list[Launch]:
        source, *added = map(rows_of, views)
        return layer.bind(
            count, source, rows_of(out), scratch.buffer, *added, x_factor=x_factor, out_factor=out_factor or 1
        )

    trace.add_dispatch([*views, out, scratch], bind)
    return _Scaled(out, out_factor) if out_factor else out
