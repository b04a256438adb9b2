"""For each op, whether it treats every token apart, and where the tokens lie in its result.

A layout maps BATCH and NEW to the axis that holds them, counted from the end, and to their stride
within that axis. A value whose layout lacks one of the two is the same all along it.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import openvino as ov

from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    TO_THE_END,
    Shape,
    integers,
    is_constant,
    shape_of,
)
from pagedcl.transformations.paging.static_model import BATCH, NEW, Sizes

Layout = dict[str, tuple[int, int]]

ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceiling Clamp
    Convert Cos Cosh Divide Elu Equal Erf Exp FakeConvert FakeQuantize Floor FloorMod Gelu Greater
    GreaterEqual HSigmoid HSwish HardSigmoid Identity IsFinite IsInf IsNaN Less LessEqual Log LogicalAnd
    LogicalNot LogicalOr LogicalXor Maximum Minimum Mish Mod Multiply Negative NotEqual Power PRelu Relu
    Round Select Selu Sigmoid Sign Sin Sinh SoftPlus SoftSign Sqrt SquaredDifference Subtract Swish Tan
    Tanh""".split()  # noqa: SIM905
)
_REDUCTIONS = ("L1", "L2", "LogicalAnd", "LogicalOr", "Max", "Mean", "Min", "Prod", "Sum")
_AXES_IN_INPUT = (
    "CumSum",
    "MVN",
    "NormalizeL2",
    "Split",
    "VariadicSplit",
    *(f"Reduce{r}" for r in _REDUCTIONS),
)
_AXIS_IN_ATTRIBUTE = ("Concat", "LogSoftmax", "Softmax", "TopK")


class MixesTokens(Exception):
    """The op is not known to treat every token apart."""


def layout_after(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    """The layout of a node's outputs, given those of its inputs. Shapes are static."""
    kind = node.get_type_name()
    if kind in ELEMENTWISE:
        return _merge(*layouts)
    shapes = [shape_of(value) for value in node.outputs()]
    if kind not in _RULES or any(DYNAMIC in shape for shape in shapes):
        raise MixesTokens
    layout = _RULES[kind](node, layouts, sizes)
    for shape in shapes:
        found = layout_of_shape(shape, sizes)
        if {factor: axis for factor, (axis, _) in layout.items()} != {f: a for f, (a, _) in found.items()}:
            raise MixesTokens
    return layout


def layout_of_shape(shape: Shape, sizes: Sizes) -> Layout:
    """The usual layout of a shape: where they share an axis, sequences lie one after another."""
    return _layout_of_shape(shape, *sizes.items())


@lru_cache(maxsize=256)
def _layout_of_shape(shape: Shape, *items: tuple[str, int]) -> Layout:
    sizes = Sizes(items)
    layout: Layout = {}
    for axis, size in enumerate(shape, -len(shape)):
        factors = sizes.extent(size).factors
        for factor in factors:
            if factor in layout or factor not in (BATCH, NEW):
                raise MixesTokens
            layout[factor] = axis, sizes[NEW] if factor == BATCH and NEW in factors else 1
    return layout


def token_axes(layout: Layout) -> set[int]:
    return {axis for axis, _ in layout.values()}


def is_shape_input(node: ov.Node, index: int, data: Layout) -> bool:
    """Whether an input may count tokens without making one token's result depend on the others."""
    kind = node.get_type_name()
    if kind == "Slice" and index == 2:
        return bool(token_axes(data).intersection(_sliced_axes(node)))
    return kind in ("Reshape", "Broadcast", "Tile") and index == 1


def _merge(*layouts: Layout) -> Layout:
    merged: Layout = {}
    for layout in layouts:
        for factor, place in layout.items():
            if merged.setdefault(factor, place) != place:
                raise MixesTokens
    return merged


def _moved(layout: Layout, move: Callable[[int], int]) -> Layout:
    return {factor: (move(axis), stride) for factor, (axis, stride) in layout.items()}


def _avoid(layout: Layout, axes: Sequence[int]) -> Layout:
    if token_axes(layout).intersection(axes):
        raise MixesTokens
    return layout


def _constants(node: ov.Node, index: int) -> list[int]:
    values = integers(node.input_value(index)) if index < node.get_input_size() else None
    if values is None:
        raise MixesTokens
    return values


def _from_end(node: ov.Node, axes: Sequence[int]) -> list[int]:
    rank = len(shape_of(node.input_value(0)))
    return [axis % rank - rank for axis in axes]


def _in_order(node: ov.Node, layout: Layout, sizes: Sizes) -> Layout:
    """For an op that adds or drops other axes: those of the tokens keep their order."""
    before = sorted(token_axes(layout))
    after = sorted(token_axes(layout_of_shape(shape_of(node.output(0)), sizes)))
    if len(before) != len(after):
        raise MixesTokens
    return _moved(layout, lambda axis: after[before.index(axis)])


def _along_axes(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    in_input = node.get_type_name() in _AXES_IN_INPUT
    axes = _constants(node, 1) if in_input else [node.get_attributes()["axis"]]
    return _in_order(node, _avoid(_merge(*layouts), _from_end(node, axes)), sizes)


def _reshape(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    before, after = shape_of(node.input_value(0)), shape_of(node.output(0))
    found = layout_of_shape(after, sizes)
    layout = {}
    for factor, (axis, stride) in layouts[0].items():
        if factor not in found:
            raise MixesTokens
        # A reshape keeps each element's offset, and so the distance between two tokens.
        distance = stride * math.prod(before[len(before) + axis + 1 :])
        target = found[factor][0]
        inner, left_over = divmod(distance, math.prod(after[len(after) + target + 1 :]))
        if left_over or after[target] % (inner * sizes[factor]):
            raise MixesTokens
        layout[factor] = target, inner
    return layout


def _transpose(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    rank = len(shape_of(node.output(0)))
    order = _constants(node, 1) or list(range(rank))[::-1]
    return _moved(layouts[0], lambda axis: order.index(axis + rank) - rank)


def _repeat(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    if node.get_attributes().get("mode") == "explicit":
        raise MixesTokens
    before, after = shape_of(node.input_value(0)), shape_of(node.output(0))
    spread = {
        factor: place for factor, place in layout_of_shape(after, sizes).items() if factor not in layouts[0]
    }
    if any(-axis <= len(before) and before[axis] != 1 for axis in token_axes(spread)):
        raise MixesTokens
    return spread | layouts[0]


def _sliced_axes(node: ov.Node) -> list[int]:
    given = node.get_input_size() == 5
    return _from_end(node, _constants(node, 4) if given else range(shape_of(node.input_value(1))[0]))


def _slice(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    for place, axis in enumerate(_sliced_axes(node)):
        if axis in token_axes(layouts[0]):
            # A stop that is the length itself is probed later. Any other would cut long prompts.
            stop, length = node.input_value(2), shape_of(node.input_value(0))[axis]
            stops = integers(stop)
            cut = stops and stops[place] < TO_THE_END and (stops[place] != length or is_constant(stop))
            if cut or _constants(node, 1)[place] != 0 or _constants(node, 3)[place] != 1:
                raise MixesTokens
    return layouts[0]


def _strided_slice(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    attributes = node.get_attributes()

    def flag(name: str, place: int) -> bool:
        return attributes[f"{name}_mask"][place : place + 1] == [1]

    places = range(shape_of(node.input_value(1))[0])
    places_with_axis = [place for place in places if not flag("new_axis", place)]
    axis = -len(shape_of(node.input_value(0)))
    for done, place in enumerate(places_with_axis, 1):
        if flag("ellipsis", place):
            axis = done - len(places_with_axis)
            continue
        if axis in token_axes(layouts[0]):
            from_start = flag("begin", place) or _constants(node, 1)[place] == 0
            to_end = flag("end", place) or _constants(node, 2)[place] >= TO_THE_END
            if not (from_start and to_end and _constants(node, 3)[place] == 1):
                raise MixesTokens
        axis += 1
    return _in_order(node, layouts[0], sizes)


def _pad(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    pads = zip(_constants(node, 1), _constants(node, 2), strict=True)
    return _avoid(layouts[0], _from_end(node, [axis for axis, pad in enumerate(pads) if any(pad)]))


def _gather(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    (axis,) = _from_end(node, _constants(node, 2))
    if node.get_attributes().get("batch_dims"):
        raise MixesTokens
    grown = len(shape_of(node.input_value(1))) - 1
    data = _moved(_avoid(layouts[0], [axis]), lambda other: other - grown if other < axis else other)
    return _merge(data, _moved(layouts[1], lambda other: other + axis + 1))


def _indexed_elements(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    """GatherElements and ScatterElementsUpdate, which pair data and indices along every other axis."""
    is_gather = node.get_type_name() == "GatherElements"
    (axis,) = _from_end(node, [node.get_attributes()["axis"]] if is_gather else _constants(node, 3))
    data = _avoid(layouts[0], [axis])
    paired = {factor: place for factor, place in layouts[1].items() if place[0] != axis}
    if paired != data or not (is_gather or data == layouts[1] == layouts[2]):
        raise MixesTokens
    return layouts[1]


def _matmul(node: ov.Node, layouts: Sequence[Layout], sizes: Sizes) -> Layout:
    attributes = node.get_attributes()
    if min(len(shape_of(value)) for value in node.input_values()) < 2:
        raise MixesTokens
    left, right = (
        _moved(layout, lambda axis: {-1: -2, -2: -1}.get(axis, axis)) if attributes[flag] else layout
        for layout, flag in zip(layouts, ("transpose_a", "transpose_b"), strict=True)
    )
    return _merge(_avoid(left, [-1]), _avoid(right, [-2]))


_RULES: dict[str, Callable[[ov.Node, Sequence[Layout], Sizes], Layout]] = {
    **dict.fromkeys(_AXES_IN_INPUT + _AXIS_IN_ATTRIBUTE, _along_axes),
    **dict.fromkeys(RESHAPES, _reshape),
    "Broadcast": _repeat,
    "ConvertLike": lambda node, layouts, sizes: layouts[0],
    "Gather": _gather,
    "GatherElements": _indexed_elements,
    "MatMul": _matmul,
    "OneHot": lambda node, layouts, sizes: _in_order(node, layouts[0], sizes),
    "Pad": _pad,
    "ScatterElementsUpdate": _indexed_elements,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Tile": _repeat,
    "Transpose": _transpose,
}
