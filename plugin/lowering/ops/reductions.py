"""Ops that combine many elements into each result."""

import math
from collections.abc import Sequence

import numpy as np

from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.elements import C_TYPES, is_float, wrapping
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.lengths import Length, is_fixed, like
from pagedcl.lowering.movement import normal_axis, replaced
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.ops.elementwise import apply, apply_steps, filled, takes_floats
from pagedcl.lowering.tensors import Computed, Known, Statistic, Tensor
from pagedcl.lowering.trace import Trace
from pagedcl.transformations.evaluate import NUMPY_TYPES

COMBINE = {
    "sum": "{0} + {1}",
    "product": "{0} * {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
}
_REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceProd": "product",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceLogicalAnd": "min",
    "ReduceLogicalOr": "max",
}
# Adding floats one by one loses the small ones once the total is large. So a longer sum is made of parts.
_LONGEST_PLAIN_SUM = 16384
_PARTIAL_SUMS = 4096


def combining(how: str, dtype: str) -> str:
    """COMBINE for the elements of a tensor. A maximum or minimum passes over NaN, and integers wrap."""
    if dtype == "boolean":
        return "{0} || {1}" if how in ("sum", "max") else "{0} && {1}"
    if how in ("sum", "product"):
        return wrapping(COMBINE[how], dtype)
    return f"f{how}({{0}}, {{1}})" if is_float(dtype) else COMBINE[how]


def reduce(trace: Trace, x: Tensor, axes: Sequence[int], how: str) -> Tensor:
    """Combine the elements along these axes, which stay, with a size of 1."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    lines = movement.transpose(x, [*kept, *sorted(axes)])
    lines = movement.reshape(lines, (*lines.shape[: len(kept)], length))
    along_rows, ctype, combine = kept == list(range(len(kept))), C_TYPES[x.dtype], combining(how, x.dtype)
    in_parts = (
        how == "sum" and is_float(x.dtype) and (isinstance(length, Length) or length > _LONGEST_PLAIN_SUM)
    )

    def read(kernel: Kernel, index: Index) -> Code:
        def term(step: Operand) -> Code:
            return kernel.read(lines, [*index[:-1], step])

        def partial_sum(first: Code) -> Code:
            def later_term(step: Code) -> Code:
                return term(kernel.position([first, step], [1, _PARTIAL_SUMS]))

            count = kernel.let("extent", "({} - {} - 1) / {} + 1", length, first, _PARTIAL_SUMS)
            return kernel.fold([first], count, ctype, 0, combine, later_term)

        start = kernel.scalar(x.dtype, _neutral(how, x.dtype, length))
        if not in_parts:
            return kernel.fold(index, length, ctype, start, combine, term, shared=along_rows)
        parts = kernel.let("extent", "MIN({}, {})", length, _PARTIAL_SUMS)
        return kernel.fold(index, parts, ctype, start, combine, partial_sum, shared=along_rows)

    if along_rows:
        total: Tensor = Statistic(lines, x.dtype, read)
    else:
        total = trace.store(Computed((*lines.shape[:-1], 1), x.dtype, read, lines))
    return movement.reshape(total, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def mean(trace: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    """That of no elements is zero, and that of integers is rounded toward zero."""
    count = max(1, math.prod(x.shape[axis] for axis in axes))
    if is_float(x.dtype):
        return apply(trace, x.dtype, "{0} / {1}", reduce(trace, x, axes, "sum"), filled(count))
    # The sum may fit no type, but the sums of the quotients and of the remainders by the count do.
    wide = "u64" if x.dtype == "u64" else "i64"
    divisor = filled(count, wide)
    sums = [
        reduce(trace, apply(trace, wide, part, x, divisor), axes, "sum") for part in ("{} / {}", "{} % {}")
    ]
    steps = ["{0} + {1} / {2}", "{1} % {2}", "{3} - ({3} > 0 && {4} < 0) + ({3} < 0 && {4} > 0)"]
    return apply(trace, x.dtype, "{0}", apply_steps(trace, wide, steps, *sums, divisor))


def _l1_norm(trace: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(
        trace, apply(trace, x.dtype, "fabs({0})" if is_float(x.dtype) else "abs({0})", x), axes, "sum"
    )


def _l2_norm(trace: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    squares = reduce(trace, apply(trace, "f32", "(float){0} * {0}", x), axes, "sum")
    if is_float(x.dtype):
        return apply(trace, x.dtype, "sqrt({0})", squares)
    # Rounded down, though OpenCL's root of a perfect square may be a little low.
    root = apply_steps(trace, "f32", ["rint(sqrt({0}))", "{1} - ({1} * {1} > {0})"], squares)
    return apply(trace, x.dtype, f"convert_{C_TYPES[x.dtype]}_sat({{0}})", root)


@lowers(*_REDUCTIONS, "ReduceMean", "ReduceL1", "ReduceL2", host_inputs=[1])
def reduction(trace: Trace, node: Node, x: Tensor, along: Known) -> Tensor:
    axes = _axes(along, x)
    if node.type in _REDUCTIONS:
        total = reduce(trace, x, axes, _REDUCTIONS[node.type])
    else:
        total = {"ReduceMean": mean, "ReduceL1": _l1_norm, "ReduceL2": _l2_norm}[node.type](trace, x, axes)
    if node.attributes["keep_dims"]:
        return total
    return movement.reshape(total, [size for axis, size in enumerate(x.shape) if axis not in axes])


@lowers("Softmax", "LogSoftmax", accepts=takes_floats)
def softmax(trace: Trace, node: Node, x: Tensor) -> Tensor:
    axes = [normal_axis(node.attributes["axis"], x.rank)] if x.rank else []
    shifted = apply(trace, x.dtype, "{0} - {1}", x, reduce(trace, x, axes, "max"))
    total = reduce(trace, apply(trace, x.dtype, "exp({0})", shifted), axes, "sum")
    return apply(
        trace, x.dtype, "exp({0}) / {1}" if node.type == "Softmax" else "{0} - log({1})", shifted, total
    )


@lowers("MVN", host_inputs=[1], accepts=lambda op: op.get_input_size() == 2 and takes_floats(op))
def mean_variance_norm(trace: Trace, node: Node, x: Tensor, along: Known) -> Tensor:
    axes = _axes(along, x)
    if not node.attributes["normalize_variance"]:
        return apply(trace, x.dtype, "{0} - {1}", x, mean(trace, x, axes))
    inside = node.attributes["eps_mode"].lower() == "inside_sqrt"
    return _standardised(trace, x, axes, node.attributes["eps"], inside)


def _standardised(
    trace: Trace, x: Tensor, axes: Sequence[int], epsilon: float, inside: bool = True
) -> Tensor:
    centred = apply(trace, x.dtype, "{0} - {1}", x, mean(trace, x, axes))
    variance = mean(trace, apply(trace, x.dtype, "{0} * {0}", centred), axes)
    inverse = "1 / sqrt({0} + {1})" if inside else "1 / (sqrt({0}) + {1})"
    return apply(
        trace, x.dtype, "{0} * {1}", centred, apply(trace, x.dtype, inverse, variance, filled(epsilon))
    )


@lowers("GroupNormalization", accepts=takes_floats)
def group_norm(trace: Trace, node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups, (batch, channels, *sizes) = node.attributes["num_groups"], x.shape
    if channels % groups:
        raise InputError(f"{channels} channels do not make {groups} groups")
    rows = movement.reshape(x, (batch, groups, like(channels // groups, channels) * math.prod(sizes)))
    normal = movement.reshape(
        trace.store(_standardised(trace, rows, [2], node.attributes["epsilon"])), x.shape
    )
    return apply(trace, x.dtype, "{0} * {1} + {2}", normal, *_by_channel(x, scale, bias))


@lowers(
    "BatchNormInference", accepts=lambda op: op.get_type_info().version_id != "opset1" and takes_floats(op)
)
def batch_norm(trace: Trace, node: Node, x: Tensor, *scale_bias_mean_variance: Tensor) -> Tensor:
    operands = *_by_channel(x, *scale_bias_mean_variance), filled(node.attributes["epsilon"])
    return apply(trace, x.dtype, "({0} - {3}) * {1} / sqrt({4} + {5}) + {2}", x, *operands)


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [movement.reshape(vector, (x.shape[1], *[1] * (x.rank - 2))) for vector in vectors]


@lowers("NormalizeL2", host_inputs=[1], accepts=takes_floats)
def normalize_l2(trace: Trace, node: Node, x: Tensor, along: Known) -> Tensor:
    if not along.size:  # the specification has each element divided by itself
        return apply(trace, x.dtype, "{0} != 0", x)
    squares = reduce(trace, apply(trace, x.dtype, "{0} * {0}", x), _axes(along, x), "sum")
    padded = "{1} + {2}" if node.attributes["eps_mode"].lower() == "add" else "{1} < {2} ? {2} : {1}"
    return apply(trace, x.dtype, f"{{0}} / sqrt({padded})", x, squares, filled(node.attributes["eps"]))


@lowers("MatMul")
def matmul(trace: Trace, node: Node, a: Tensor, b: Tensor) -> Tensor:
    """Products of two activations, and of stacks of weights. Those with one matrix are Linear by now."""
    left = _as_matrix(a, (1, *a.shape), node.attributes["transpose_a"])
    right = _as_matrix(b, (*b.shape, 1), node.attributes["transpose_b"])
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if depth != right.shape[-2]:
        raise InputError(f"the shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    batch = movement.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1))
    multiply = combining("product", node.dtype)
    if is_fixed(depth, 1):  # an outer product, as in RoPE's angles
        return movement.reshape(apply(trace, node.dtype, multiply, left, right), shape)
    left, right = (movement.broadcast(trace.reusable(x), (*batch, *x.shape[-2:])) for x in (left, right))
    ctype = C_TYPES[node.dtype]

    def read(kernel: Kernel, index: Index) -> Code:
        def product(step: Code) -> Code:
            factors = (
                kernel.read(left, [*index[:-1], step]),
                kernel.read(right, replaced(index, len(batch), step)),
            )
            return kernel.let(ctype, multiply, *factors)

        return kernel.fold(index, depth, ctype, 0, combining("sum", node.dtype), product)

    return movement.reshape(
        trace.store(Computed((*batch, rows, columns), node.dtype, read, left, right)), shape
    )


@lowers("Einsum", accepts=lambda op: _einsum_labels(op.get_attributes()["equation"]) is not None)
def einsum(trace: Trace, node: Node, *operands: Tensor) -> Tensor:
    *inputs, output = _einsum_labels(node.attributes["equation"]) or []
    order = [*output, *sorted(set("".join(inputs)) - set(output))]
    factors = []
    for labels, x in zip(inputs, operands, strict=True):
        x = movement.transpose(trace.reusable(x), [labels.index(label) for label in order if label in labels])
        sizes = iter(x.shape)
        factors.append(movement.reshape(x, [next(sizes) if label in labels else 1 for label in order]))
    product = apply(trace, node.dtype, wrapping(" * ".join("{}" for _ in factors), node.dtype), *factors)
    total = reduce(trace, product, range(len(output), len(order)), "sum") if order[len(output) :] else product
    return movement.reshape(total, product.shape[: len(output)])


def _einsum_labels(equation: str) -> list[str] | None:
    """The labels of each input and of the output, if it is spelled out and has no ellipsis or diagonal."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    plain = "->" in equation and "." not in equation and all(len(set(term)) == len(term) for term in terms)
    return terms if plain else None


def _as_matrix(x: Tensor, shape_if_vector: Sequence[int], transposed: bool) -> Tensor:
    if x.rank == 1:
        return movement.reshape(x, shape_if_vector)
    return movement.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if transposed else x


def _axes(along: Known, x: Tensor) -> list[int]:
    return sorted({normal_axis(axis, max(x.rank, 1)) for axis in along.numbers()} & set(range(x.rank)))


def _neutral(how: str, dtype: str, length: int) -> float:
    if how in ("sum", "product"):
        return int(how == "product")
    if is_float(dtype):  # NaN gives way to any number, so only a line that has none ends as NaN
        return math.nan if length else math.inf if how == "min" else -math.inf
    if dtype == "boolean":
        return int(how == "min")
    return getattr(np.iinfo(NUMPY_TYPES[dtype]), "max" if how == "min" else "min")
