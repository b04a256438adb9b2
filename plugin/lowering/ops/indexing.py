"""Ops that read or write at positions held in another tensor.

A negative position counts from the end. One outside the tensor is refused, except that Gather gives zeros
and OneHot marks nothing. No kernel reads or writes there.
"""

from collections.abc import Callable, Sequence

from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.elements import C_TYPES
from pagedcl.lowering.fuser import Assignment
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.movement import normal_axis, replaced
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.ops.bounds import check_positions
from pagedcl.lowering.ops.elementwise import apply
from pagedcl.lowering.ops.reductions import combining
from pagedcl.lowering.tensors import Computed, Known, Tensor
from pagedcl.lowering.trace import Trace

_SCATTER_REDUCTIONS = {"sum": "sum", "prod": "product", "min": "min", "max": "max"}


@lowers("Gather", host_inputs=[2], moves=[0])
def gather(trace: Trace, node: Node, data: Tensor, indices: Tensor, along: Known) -> Tensor:
    axis, batch = normal_axis(along.numbers()[0], data.rank), node.attributes.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    if batch > axis:
        raise InputError(f"axis {axis} is one of the {batch} axes of the batch")
    _check_batch(data, indices, batch)
    end = axis + indices.rank - batch

    def read(kernel: Kernel, index: Index) -> Code:
        at = kernel.read(indices, [*index[:batch], *index[axis:end]])
        return _read_checked(kernel, data, [*index[:axis], at, *index[end:]], [axis])

    shape = (*data.shape[:axis], *indices.shape[batch:], *data.shape[axis + 1 :])
    return Computed(shape, data.dtype, read, data, indices)


@lowers("GatherElements", moves=[0])
def gather_elements(trace: Trace, node: Node, data: Tensor, indices: Tensor) -> Tensor:
    axis = normal_axis(node.attributes["axis"], data.rank)
    check_positions(trace, node, indices, [data.shape[axis]])
    return take_along(data, indices, axis)


def take_along(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    _check_corner(data, indices, axis)

    def read(kernel: Kernel, index: Index) -> Code:
        return _read_checked(kernel, data, replaced(index, axis, kernel.read(indices, index)), [axis])

    return Computed(indices.shape, data.dtype, read, data, indices)


@lowers("GatherND", moves=[0], accepts=lambda op: op.get_type_info().version_id != "opset5")
def gather_nd(trace: Trace, node: Node, data: Tensor, indices: Tensor) -> Tensor:
    batch, lead, depth = node.attributes["batch_dims"], indices.rank - 1, int(indices.shape[-1])
    _check_batch(data, indices, batch)
    check_positions(trace, node, indices, _leading(data.shape[batch:], depth))

    def read(kernel: Kernel, index: Index) -> Code:
        at = [kernel.read(indices, [*index[:lead], level]) for level in range(depth)]
        return _read_checked(kernel, data, [*index[:batch], *at, *index[lead:]], range(batch, batch + depth))

    return Computed((*indices.shape[:-1], *data.shape[batch + depth :]), data.dtype, read, data, indices)


@lowers("OneHot", host_inputs=[1])
def one_hot(trace: Trace, node: Node, indices: Tensor, depth: Known, on: Tensor, off: Tensor) -> Tensor:
    axis, [count] = normal_axis(node.attributes["axis"], indices.rank + 1), depth.numbers()
    if count < 0:
        raise InputError(f"the depth is {count}")
    wraps = str(node.attributes.get("negative_indices_mode")).lower() == "normalize"

    def read(kernel: Kernel, index: Index) -> Code:
        at = kernel.read(indices, [*index[:axis], *index[axis + 1 :]])
        return kernel.let("uchar", "{} == {}", _from_end(kernel, at, count) if wraps else at, index[axis])

    hot = Computed((*indices.shape[:axis], count, *indices.shape[axis:]), "boolean", read, indices)
    return apply(trace, node.dtype, "{0} ? {1} : {2}", hot, on, off)


@lowers("ScatterUpdate", host_inputs=[3])
def scatter_update(
    trace: Trace, node: Node, data: Tensor, indices: Tensor, updates: Tensor, along: Known
) -> Tensor:
    axis = normal_axis(along.numbers()[0], data.rank)
    end = axis + indices.rank
    _check_updates(updates, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))
    check_positions(trace, node, indices, [data.shape[axis]])

    def place(kernel: Kernel, index: Index) -> Index:
        at = _from_end(kernel, kernel.read(indices, index[axis:end]), data.shape[axis])
        return [*index[:axis], at, *index[end:]]

    return _scatter(trace, data, updates, place)


@lowers("ScatterNDUpdate", accepts=lambda op: op.get_attributes().get("reduction", "none") == "none")
def scatter_nd(trace: Trace, node: Node, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    lead, depth = indices.rank - 1, int(indices.shape[-1])
    shape = (*indices.shape[:-1], *data.shape[depth:])
    updates = updates if shape else movement.reshape(updates, ())  # one element may come in any shape
    _check_updates(updates, shape)
    check_positions(trace, node, indices, _leading(data.shape, depth))

    def place(kernel: Kernel, index: Index) -> Index:
        at = [kernel.read(indices, [*index[:lead], level]) for level in range(depth)]
        return [*(_from_end(kernel, at[level], data.shape[level]) for level in range(depth)), *index[lead:]]

    return _scatter(trace, data, updates, place)


@lowers(
    "ScatterElementsUpdate",
    host_inputs=[3],
    accepts=lambda op: op.get_attributes().get("reduction") != "mean",
)
def scatter_elements(
    trace: Trace, node: Node, data: Tensor, indices: Tensor, updates: Tensor, along: Known
) -> Tensor:
    """Each element looks through the updates of its line in order, so that repeated positions never race."""
    axis, ctype = normal_axis(along.numbers()[0], data.rank), C_TYPES[data.dtype]
    _check_corner(data, indices, axis)
    _check_updates(updates, indices.shape)
    how = _SCATTER_REDUCTIONS.get(node.attributes.get("reduction", "none"))
    combine = combining(how, data.dtype) if how else "{1}"
    indices, updates = trace.reusable(indices), trace.reusable(updates)
    check_positions(trace, node, indices, [data.shape[axis]])
    others = [each for each in range(data.rank) if each != axis]  # the updates may cover only part of these

    def read(kernel: Kernel, index: Index) -> Code:
        total = kernel.variable(index, ctype, kernel.read(data, index))
        fresh = kernel.variable(index, "uchar", int(not node.attributes.get("use_init_val", True)))

        def update(step: Code) -> None:
            line = replaced(index, axis, step)
            at = _from_end(kernel, _read_checked(kernel, indices, line, others), data.shape[axis])
            hit = kernel.let("uchar", "{} == {}", at, index[axis])
            for other in others:
                hit = kernel.let("uchar", "{} && {} < {}", hit, index[other], indices.shape[other])
            value = _read_checked(kernel, updates, line, others).name
            result = f"{fresh.name} ? {value} : ({combine.format(total.name, value)})"
            step.scope.lines.append(f"if ({hit.name}) {total.name} = {result}, {fresh.name} = 0;")

        kernel.loop(total.scope, indices.shape[axis], update, shared=False)
        return total

    return trace.store(Computed(data.shape, data.dtype, read, data, indices, updates))


def _scatter(trace: Trace, data: Tensor, updates: Tensor, place: Callable[[Kernel, Index], Index]) -> Tensor:
    [result] = trace.copy([data])
    trace.assign([Assignment(result, updates, place)])
    return result


def _from_end(kernel: Kernel, at: Operand, size: int) -> Code:
    return kernel.let("long", "{0} < 0 ? {0} + {1} : {0}", at, size)


def _read_checked(kernel: Kernel, data: Tensor, index: Index, axes: Sequence[int]) -> Code:
    """Read at an index whose coordinates on these axes may be anything."""
    if not axes:
        return kernel.read(data, index)
    axis, size = axes[0], data.shape[axes[0]]

    def inside(at: Code) -> Code:
        return _read_checked(kernel, data, replaced(index, axis, at), axes[1:])

    return kernel.choose(
        index, _from_end(kernel, index[axis], size), C_TYPES[data.dtype], [(0, size, inside)]
    )


def _leading(sizes: Sequence[int], count: int) -> Sequence[int]:
    if count > len(sizes):
        raise InputError(f"positions of {count} coordinates do not fit the shape {list(sizes)}")
    return sizes[:count]


def _check_batch(data: Tensor, indices: Tensor, batch: int) -> None:
    if data.shape[:batch] != indices.shape[:batch]:
        raise InputError(f"the batches of {list(data.shape)} and {list(indices.shape)} differ")


def _check_corner(data: Tensor, indices: Tensor, axis: int) -> None:
    if any(a > b for a, b in zip(replaced(indices.shape, axis, 0), data.shape, strict=True)):
        raise InputError(f"indices of shape {list(indices.shape)} exceed data of shape {list(data.shape)}")


def _check_updates(updates: Tensor, shape: Sequence[int]) -> None:
    if updates.shape != tuple(shape):
        raise InputError(f"the updates have shape {list(updates.shape)}, not {list(shape)}")
