"""RMSNorm and RoPE: expressions like any other, which paged attention takes apart to do them itself."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pagedcl.cl_kernels.arrays import Strided
from pagedcl.cl_kernels.attention.heads import NewHeads, Projection, Rotation
from pagedcl.lowering import movement
from pagedcl.lowering.kernel import Code, Index, Kernel, Operand
from pagedcl.lowering.lengths import Shape
from pagedcl.lowering.nodes import Node, is_ours, lowers
from pagedcl.lowering.ops.elementwise import apply, filled
from pagedcl.lowering.ops.linear import rows_of
from pagedcl.lowering.ops.reductions import mean
from pagedcl.lowering.tensors import Computed, Reader, Reshaped, Tensor, View
from pagedcl.lowering.trace import Trace


class Tables(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool


class _Normed(Computed):
    def __init__(self, x: Tensor, weight: Tensor, epsilon: float, result: Tensor) -> None:
        super().__init__(result.shape, result.dtype, lambda kernel, index: kernel.read(result, index), result)
        self.x, self.weight, self.epsilon = x, weight, epsilon


class _Rotated(Computed):
    def __init__(self, x: Tensor, tables: Tables, reader: Reader) -> None:
        super().__init__(x.shape, x.dtype, reader, x, tables.cos, tables.sin)
        self.x, self.tables = x, tables


@lowers("RMSNorm", accepts=is_ours)
def rms_norm(trace: Trace, node: Node, x: Tensor, weight: Tensor) -> Tensor:
    epsilon = node.attributes["epsilon"]
    squares = mean(trace, apply(trace, x.dtype, "{0} * {0}", x), [x.rank - 1])
    scale = apply(trace, x.dtype, "1 / sqrt({0} + {1})", squares, filled(epsilon))
    return _Normed(x, weight, epsilon, apply(trace, x.dtype, "{0} * {1} * {2}", x, scale, weight))


@lowers("RoPE", moves=[0], accepts=is_ours)
def rope(trace: Trace, node: Node, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size, rotary = node.attributes["head_size"], int(cos.shape[-1])
    heads = movement.reshape(x, (*x.shape[:-1], int(x.shape[-1]) // size, size))
    tables = Tables(cos, sin, node.attributes["interleaved"])
    cos, sin = (movement.broadcast(table, (*x.shape[:-1], rotary)) for table in (cos, sin))
    gap = 1 if tables.interleaved else rotary // 2  # between an element and its partner

    def read(kernel: Kernel, index: Index) -> Code:
        *token, head, column = index

        def element(at: Operand) -> Code:
            return kernel.read(heads, [*token, head, at])

        def rotated(at: Operand) -> Code:
            first = kernel.let("uchar", "{} % {} < {}", at, 2 * gap, gap)
            partner = element(kernel.let("extent", "{0} ? {1} + {2} : {1} - {2}", first, at, gap))
            turned = kernel.let("float", "{0} ? -{1} : {1}", first, partner)
            cosine, sine = kernel.read(cos, [*token, at]), kernel.read(sin, [*token, at])
            return kernel.let("float", "{} * {} + {} * {}", element(at), cosine, turned, sine)

        if rotary == size:
            return rotated(column)
        ranges = [(0, rotary, rotated), (rotary, size, lambda _: element(column))]
        return kernel.choose(index, column, "float", ranges)

    return movement.reshape(_Rotated(heads, tables, read), x.shape)


class _Raw(NamedTuple):
    """[tokens, heads, size], and what is left to do to it."""

    x: Tensor
    normed: _Normed | None
    tables: Tables | None


def lower_heads(
    trace: Trace, tensors: Sequence[Tensor], shapes: Sequence[Shape]
) -> tuple[list[View], Callable[[], NewHeads]]:
    """A query, and perhaps a key and a value, without the norms and the RoPE that attention can do itself.

    Returns the views that it will read, and a function that describes them once they have their buffers.
    """
    raws: list[_Raw] = []
    tables = None
    for tensor, shape in zip(tensors, shapes, strict=True):
        raws.append(_take_apart(tensor, shape, tables))
        tables = tables or raws[-1].tables
    needs_f32 = any(raw.normed or _lies_in_pieces(raw.x, "f32") for raw in raws)
    sources = _in_pieces(trace, [raw.x for raw in raws], "f32" if needs_f32 else trace.precision)
    norms = [trace.store(raw.normed.weight) if raw.normed else None for raw in raws]
    by_token = [movement.reshape(each, (shapes[0][0], each.shape[-1])) for each in (tables or ())[:2]]
    angles = _in_pieces(trace, by_token, "f32")

    def describe() -> NewHeads:
        projections = [
            Projection(
                strided(source),
                (norm.storage.buffer, raw.normed.epsilon) if norm and raw.normed else None,
                raw.tables is not None,
            )
            for raw, source, norm in zip(raws, sources, norms, strict=True)
        ]
        if not tables:
            return NewHeads(projections)
        cos, sin = map(rows_of, angles)
        return NewHeads(projections, Rotation(cos, sin, int(tables.cos.shape[-1]), tables.interleaved))

    return [*sources, *filter(None, norms), *angles], describe


def _take_apart(x: Tensor, shape: Shape, shared: Tables | None) -> _Raw:
    """Attention has one pair of tables: `shared`, if an earlier tensor has chosen it."""
    tables, normed, last = None, None, _before_reshaping(x)
    if isinstance(last, _Rotated) and last.shape[-2:] == shape[1:] and shared in (None, last.tables):
        cos, sin, interleaved = last.tables
        has_each_token = cos.size == sin.size == shape[0] * cos.shape[-1]
        if has_each_token and Rotation.can_turn(cos.shape[-1], interleaved):
            x, tables, last = last.x, last.tables, _before_reshaping(last.x)
    if isinstance(last, _Normed) and last.shape[-1] == shape[-1]:
        x, normed = last.x, last
    return _Raw(movement.reshape(x, shape), normed, tables)


def _before_reshaping(x: Tensor) -> Tensor:
    x = x.source if isinstance(x, Reshaped) else x
    return x.stored or x


def _lies_in_pieces(x: Tensor, element: str) -> bool:
    view = x.stored or x
    if not isinstance(view, View) or view.storage.element != element or view.strides[-1] != 1:
        return False
    return math.gcd(8, view.offset, *view.strides[:-1]) == 8


def _in_pieces(trace: Trace, tensors: Sequence[Tensor], element: str) -> list[View]:
    """Views whose rows consist of whole pieces of this type. One kernel copies those that do not."""
    copies = iter(trace.copy([x for x in tensors if not _lies_in_pieces(x, element)], element))
    return [trace.store(x) if _lies_in_pieces(x, element) else next(copies) for x in tensors]


def strided(view: View) -> Strided:
    element = "bool" if view.storage.element == "boolean" else view.storage.element
    strides = (*map(int, view.strides[:-1]), 1 if view.shape[-1] == 1 else int(view.strides[-1]))
    return Strided(view.storage.buffer, element, tuple(map(int, view.shape)), strides, int(view.offset))
