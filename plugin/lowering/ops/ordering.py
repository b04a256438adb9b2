"""Ops in which an element's result depends on those that come before it."""

from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.elements import C_TYPES, is_float
from pagedcl.lowering.fuser import Assignment
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.lengths import Length, is_fixed, like
from pagedcl.lowering.movement import normal_axis, replaced
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.ops.elementwise import apply, filled
from pagedcl.lowering.ops.indexing import take_along
from pagedcl.lowering.ops.reductions import COMBINE, combining, reduce
from pagedcl.lowering.tensors import Computed, Known, Tensor, View
from pagedcl.lowering.trace import Trace

_RUN = 256  # a long prefix is added up from the sums of runs of this many elements


def prefix_sums(trace: Trace, x: Tensor, axis: int, inclusive: bool) -> Tensor:
    x, size, ctype = trace.reusable(x), x.shape[axis], C_TYPES[x.dtype]
    add = combining("sum", x.dtype)

    def add_up(kernel: Kernel, terms: Tensor, index: Index, first: Operand, count: Operand) -> Code:
        def term(step: Code) -> Code:
            return kernel.read(terms, replaced(index, axis, kernel.position([first, step], [1, 1])))

        return kernel.fold(index, count, ctype, 0, add, term)

    def read_run(kernel: Kernel, index: Index) -> Code:
        first = kernel.position([index[axis]], [_RUN])
        return add_up(kernel, x, index, first, kernel.let("extent", "MIN({}, {} - {})", _RUN, size, first))

    runs = trace.store(Computed(replaced(x.shape, axis, like(-(-size // _RUN), size)), x.dtype, read_run, x))

    def read(kernel: Kernel, index: Index) -> Code:
        whole = kernel.let("extent", "{} / {}", index[axis], _RUN)
        rest = kernel.let("extent", "{} % {} + {}", index[axis], _RUN, int(inclusive))
        first = kernel.position([whole], [_RUN])
        parts = add_up(kernel, runs, index, 0, whole), add_up(kernel, x, index, first, rest)
        return kernel.let(ctype, add, *parts)

    return trace.store(Computed(x.shape, x.dtype, read, x, runs))


@lowers("CumSum", host_inputs=[1])
def cumulative_sum(trace: Trace, node: Node, x: Tensor, along: Known | None = None) -> Tensor:
    axis = normal_axis(along.numbers()[0] if along else 0, x.rank)
    size = x.shape[axis]

    def in_order(tensor: Tensor) -> Tensor:
        return movement.narrow(tensor, axis, size - 1, size, -1) if node.attributes["reverse"] else tensor

    return in_order(prefix_sums(trace, in_order(x), axis, inclusive=not node.attributes["exclusive"]))


@lowers("NonZero", accepts=lambda op: op.get_input_partial_shape(0).rank != 0)
def non_zero(trace: Trace, node: Node, x: Tensor) -> Tensor:
    """Only the count visits the host, since it is a shape."""
    flags = trace.store(movement.reshape(apply(trace, "i32", "{0} != 0", x), [x.size]))
    count = Length(trace.fetch(reduce(trace, flags, [0], "sum")).array.item())
    earlier, found = prefix_sums(trace, flags, 0, inclusive=False), View.empty((x.rank, count), node.dtype)

    def read_coordinate(kernel: Kernel, index: Index) -> Code:
        coordinate: Operand = 0
        for axis, at in enumerate(kernel.unravel(index[1], x.shape)):
            coordinate = kernel.let("extent", "{} == {} ? {} : {}", index[0], axis, at, coordinate)
        return kernel.let(C_TYPES[node.dtype], "{}", coordinate)

    def place(kernel: Kernel, index: Index) -> Index:
        flag, column = kernel.read(flags, index[1:]), kernel.read(earlier, index[1:])
        return [index[0], kernel.let("extent", "{} ? {} : -1", flag, column)]

    trace.assign([Assignment(found, Computed((x.rank, *flags.shape), node.dtype, read_coordinate), place)])
    return found


@lowers("TopK", host_inputs=[1])
def top_k(trace: Trace, node: Node, x: Tensor, count: Known) -> list[Tensor]:
    """Each element counts those that come before it. That is quadratic, and meant for choosing experts.

    Equal elements keep their order, and NaN comes after every number.
    """
    axis, [k], x = normal_axis(node.attributes["axis"], x.rank), count.numbers(), trace.reusable(x)
    how, size, index_type = node.attributes["mode"].lower(), x.shape[axis], node.outputs[1].dtype
    if k < 0:
        raise InputError(f"k is {k}")

    def read_rank(kernel: Kernel, index: Index) -> Code:
        def comes_first(other: Code) -> Code:
            values = kernel.read(x, replaced(index, axis, other)), kernel.read(x, index)
            better, tied = "{0} > {1}" if how == "max" else "{0} < {1}", "{0} == {1}"
            if is_float(x.dtype):
                better += " || isnan({1}) > isnan({0})"
                tied += " || (isnan({0}) && isnan({1}))"
            return kernel.let("int", f"{better} || (({tied}) && {{2}} < {{3}})", *values, other, index[axis])

        return kernel.fold(index, size, "int", 0, COMBINE["sum"], comes_first)

    if is_fixed(k, 1):  # an argmax, perhaps of a whole vocabulary: only the best need a rank
        best = reduce(trace, x, [axis], how)
        ranks = trace.store(apply(trace, "i32", "{0} != {1} && {1} == {1}", x, best))
    else:
        ranks = trace.store(Computed(x.shape, "i32", read_rank, x))
        if node.attributes["sort"].lower() == "index":
            chosen = trace.store(apply(trace, "i32", "{0} < {1}", ranks, filled(min(k, size), "i32")))
            places = prefix_sums(trace, chosen, axis, inclusive=False)
            ranks = trace.store(apply(trace, "i32", "{0} ? {1} : -1", chosen, places))

    def read_position(kernel: Kernel, index: Index) -> Code:
        def if_ranked_here(at: Code) -> Code:
            rank = kernel.read(ranks, replaced(index, axis, at))
            return kernel.let("extent", "{} == {} ? {} : {}", rank, index[axis], at, size - 1)

        found = kernel.fold(index, size, "extent", size - 1, COMBINE["min"], if_ranked_here)
        return kernel.let(C_TYPES[index_type], "{}", found)

    taken = like(min(k, size), k, size)
    positions = trace.store(Computed(replaced(x.shape, axis, taken), index_type, read_position, ranks))
    return [take_along(x, positions, axis), positions]
