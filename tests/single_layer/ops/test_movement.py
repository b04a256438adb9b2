"""Ops that move elements: by shapes, by slices, and by positions in another tensor.

Axes, bounds and sizes are inputs, so that one kernel serves all that are drawn.
"""

import itertools
import math
import operator
from dataclasses import replace
from functools import partial

import numpy as np
import openvino as ov
import pytest

from tests.oracle import on_device
from tests.single_layer.ops.harness import (
    ELEMENTS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Draw,
    Op,
    assert_same,
    cast,
    check_compiled,
    check_on_cpu,
    check_on_host,
    constant,
    element_of,
    exact,
)

CASES = []
FEW = ("f32", "u64")
FAR = [2**63 - 1, -(2**63), 2**31 - 1, -(2**31), 2**40]


def case(name, reference, elements=ELEMENTS, cpu_fault="", tolerance=0, **attributes):
    """Decorates the function that draws the op's inputs."""

    def register(inputs):
        op = Op(
            name, reference, elements, attributes, tolerance=tolerance, noise=tolerance, cpu_fault=cpu_fault
        )
        CASES.append((op, inputs))
        return inputs

    return register


def positions(draw, sizes, shape, negative=True):
    return draw.integers(np.negative(sizes) * negative, np.subtract(sizes, 1), shape)


def from_either_end(draw, axes, rank):
    return np.asarray(axes, np.int64) - rank * draw.integers(0, 1, np.shape(axes))


def bounds(draw, count):
    near = draw.integers(-6, 6, count)
    return np.where(draw.extreme & (draw.random.random(count) < 0.3), draw.random.choice(FAR, count), near)


def steps(draw, count):
    return draw.random.choice([1, 1, -1, 2, -2, 3] + draw.extreme * [2**63 - 1, -(2**62)], count)


def sliced(size, start, stop, step):
    """Python's slice, but going backward a start before the first element means that element."""
    return slice(start if start is None else max(int(start), -size), stop, step)


@case("Identity-16", lambda x: x)
@case("ShapeOf-1", lambda x: np.array(x.shape))
@case("ShapeOf-3", lambda x: np.array(x.shape), output_type="i32")
@case("NonZero-3", lambda x: np.array(np.nonzero(x)), output_type="i64")
@case("NonZero-3", lambda x: np.array(np.nonzero(x)), FEW, output_type="i32")
@case("Squeeze-1", np.squeeze, FEW, cpu_fault="it needs to know the rank")
def tensor(draw):
    return [draw.values(draw.shape(2))]


@case("Select-1", np.where)
def selection(draw):
    a, b, c = draw.shape(3)
    return [draw.integers(0, 1, (a, 1, c)).astype(bool), draw.values((b, 1)), draw.values(())]


@case("Select-1", np.where, ("i64",))
def selection_of_sizes(draw):
    shapes = [draw.shape(1), (1,)]
    condition, then = (shapes[draw.integers(0, 1)] for _ in range(2))
    return [draw.integers(0, 1, condition).astype(bool), draw.values(()), draw.values(then)]


@case("PRelu-1", lambda x, slope: np.where(exact(x) < 0, exact(x) * exact(slope)[:, None], exact(x)), FEW)
def slope_for_each_channel(draw):
    shape = draw.shape(3)
    return [draw.values(shape), draw.ordinary(shape[1])]


@case("Reshape-1", lambda x, target: x.reshape(target), special_zero=False)
def new_shape(draw):
    x = draw.values(draw.shape(3))
    target = draw.random.permutation([x.shape[0] * x.shape[2], x.shape[1]])
    target[draw.axis(2)] = -1 if x.size else 0
    return [x, target]


@case("Reshape-1", lambda x, _: x.reshape(len(x), math.prod(x.shape[1:])), FEW, special_zero=True)
def copied_size(draw):
    return [draw.values(draw.shape(3)), np.array([0, -1], np.int32)]


@case("Squeeze-1", lambda x, axes: x.squeeze(tuple(axes)))
@case("Squeeze-15", lambda x, axes: x.squeeze(tuple(axes)), FEW, allow_axis_skip=False)
def axis_of_one(draw):
    axis = draw.axis(3)
    return [np.expand_dims(draw.values(draw.shape(2)), int(axis)), axis[None]]


@case(
    "Squeeze-15",
    lambda x, axes: x.squeeze(axes[0]) if x.shape[axes[0]] == 1 else x,
    FEW,
    cpu_fault="it needs to know the rank",
    allow_axis_skip=True,
)
@case("Unsqueeze-1", lambda x, axes: np.expand_dims(x, tuple(axes)))
def any_axis(draw):
    return [draw.values(draw.shape(2)), draw.axis(2)[None]]


@case("Transpose-1", lambda x, order: x.transpose(order))
def order_of_axes(draw):
    return [draw.values(draw.shape(3)), draw.random.permutation(3)]


@case("Transpose-1", lambda x, _: x.T, FEW)
def no_order(draw):
    return [draw.values(draw.shape(2)), np.array([], np.int64)]


@case("Broadcast-1", lambda x, shape: np.broadcast_to(x, shape), FEW, mode="numpy")
@case("Broadcast-3", lambda x, shape: np.broadcast_to(x, shape), mode="numpy")
def larger_shape(draw):
    shape = np.array(draw.shape(3))
    return [draw.values(np.where(draw.integers(0, 1, 2), shape[1:], 1)), shape]


@case("Broadcast-3", lambda x, shape: np.broadcast_arrays(x, np.empty(shape))[0], FEW, mode="bidirectional")
def crossing_shape(draw):
    a, b, c = draw.shape(3)
    return [draw.values((a, 1, c)), np.array([b, 1])]


@case("Broadcast-3", lambda x, shape, _: np.broadcast_to(x[:, None], shape), FEW, mode="explicit")
def mapped_shape(draw):
    a, b, c = draw.shape(3)
    return [draw.values((a, c)), np.array([a, b, c]), np.array([0, 2])]


@case("Tile-1", lambda x, counts: np.tile(x, np.maximum(counts, 0)))
def more_counts(draw):
    return [draw.values(draw.shape(1)), draw.integers(-1 if draw.extreme else 1, 3, 2)]


@case("Tile-1", np.tile, FEW)
def fewer_counts(draw):
    return [draw.values(draw.shape(2)), np.array(draw.shape(1))]


def slice_axes(x, starts, stops, steps, axes=(0, 1)):
    index = [slice(None)] * x.ndim
    for axis, *entry in zip(axes, starts, stops, steps, strict=True):
        index[axis] = sliced(x.shape[axis], *entry)
    return x[tuple(index)]


@case("Slice-8", slice_axes)
def slices_of_axes(draw):
    axes = from_either_end(draw, draw.random.permutation(3)[:2], 3)
    return [draw.values(draw.shape(3)), bounds(draw, 2), bounds(draw, 2), steps(draw, 2), axes]


@case("Slice-8", slice_axes, FEW)
def slices(draw):
    return slices_of_axes(draw)[:4]


def strided_slice(pattern, elements=FEW, cpu_fault=""):
    """An entry is an ellipsis, a new axis, an index, or a slice that has a begin, an end, both or neither."""
    entries = pattern.split()
    masks = {"begin": (":", ":e", "0"), "end": (":", "b:"), "new_axis": ("new",), "shrink_axis": ("i", "0")}
    masks |= {"ellipsis": ("...",)}
    masks = {f"{name}_mask": [int(entry in marked) for entry in entries] for name, marked in masks.items()}

    def reference(x, begins, ends, steps):
        real = [entry for entry in entries if entry != "new"]
        index, sizes = [], list(x.shape)
        for entry, begin, end, step in zip(entries, begins, ends, steps, strict=True):
            if entry == "...":
                del sizes[: x.ndim - len(real) + 1]
            size = 0 if entry in ("...", "new") else sizes.pop(0)
            part = sliced(size, begin if "b" in entry else None, end if "e" in entry else None, step)
            index.append({"...": ..., "new": None, "i": begin, "0": 0}.get(entry, part))
        return x[tuple(index)]

    @case("StridedSlice-1", reference, elements, cpu_fault, **masks)
    def inputs(draw):
        count, is_index = len(entries), np.array(masks["shrink_axis_mask"], bool)
        begins = np.where(is_index, draw.integers(-2, 1, count), bounds(draw, count))
        shape = np.maximum(draw.shape(3), 2 * is_index.any())
        return [draw.values(shape), begins, bounds(draw, count), np.where(is_index, 1, steps(draw, count))]


strided_slice("b:e b: :e", ELEMENTS)
strided_slice("i ... new b:e")
strided_slice("new : 0", cpu_fault="it reads out of bounds")
strided_slice("... i")


@case("Split-1", lambda x, axis: np.split(x, 2, axis), num_splits=2)
def even_parts(draw):
    return [draw.values(np.multiply(draw.shape(2), 2)), draw.axis(2)]


def split(x, axis, lengths):
    lengths = np.where(lengths < 0, x.shape[axis] - lengths.sum() - 1, lengths)
    return np.split(x, lengths.cumsum()[:-1], axis)


@case("VariadicSplit-1", split)
def uneven_parts(draw):
    lengths, axis, shape = np.array(draw.shape(3)), draw.axis(2), np.array(draw.shape(2))
    shape[axis] = lengths.sum()
    lengths[draw.axis(3)] = -1
    return [draw.values(shape), axis, lengths]


@case("Concat-1", lambda *pieces: np.concatenate(pieces, -2), axis=-2)
def pieces(draw):
    a, c = draw.shape(2)
    return [draw.values((a, b, c)) for b in draw.shape(3)]


def pad(x, begins, ends, fill=0):
    padded = np.pad(x, np.maximum([begins, ends], 0).T, constant_values=np.asarray(fill, x.dtype))
    return padded[tuple(map(slice, np.maximum(-begins, 0), padded.shape + np.minimum(ends, 0)))]


@case("Pad-12", pad, pad_mode="constant")
def pads_and_crops(draw):
    shape = np.array(draw.shape(2))
    begins = draw.integers(-shape - 1 if draw.extreme else 1 - shape, 2, 2)
    ends = draw.integers(
        -shape - begins if draw.extreme else np.maximum(1 - shape - np.minimum(begins, 0), -1), 3, 2
    )
    return [draw.values(shape), begins, ends, draw.values(())]


@case("Pad-1", pad, FEW, pad_mode="constant")
def pads(draw):
    return [draw.values(draw.shape(2)), draw.integers(0, 2, 2), draw.integers(0, 2, 2)]


def arange(start, stop, step):
    if element_of(start) in INTEGERS:
        return np.array(range(int(start), int(stop), int(step)), start.dtype)
    count = math.ceil((np.float32(stop) - np.float32(start)) / np.float32(step))
    return exact(start) + np.arange(count) * exact(step)


@case("Range-1", arange, NUMBERS, tolerance=1e-6)
def range_bounds(draw):
    if draw.element in FLOATS:
        start, step = draw.integers(-9, 9) / 10, draw.random.choice([0.1, 0.3, -0.2, 1])
        stop = start + step * draw.integers(-2 * draw.extreme, 9)
    else:
        start, stop = (int(draw.values(())) for _ in range(2))
        start, stop = (start, stop) if draw.extreme else sorted([start, stop])
        step = max(1, abs(stop - start) // 5) * (-1 if draw.element[0] == "i" and stop < start else 1)
    return [np.array(each, draw.values(()).dtype) for each in (start, stop, step)]


@case("Range-4", lambda *x: np.arange(*map(int, x)), ("f32",), "it rounds each element", output_type="i64")
@case("Range-4", arange, ("f32",), tolerance=1e-6, output_type="f32")
def fractional_bounds(draw):
    return [cast(draw.random.uniform(*span), "f32") for span in [(-5, 0), (0, 9), (1, 3)]]


@case("Range-4", lambda *x: np.arange(*x), ("i32",), output_type="u8")
def downward_bounds(draw):
    return [cast(draw.integers(*span), "i32") for span in [(100, 255), (-1, 9), (-60, -20)]]


def gather(x, at, axis, batch=0):
    if batch:
        lines = [gather(*each, axis % x.ndim - 1, batch - 1) for each in zip(x, at, strict=True)]
        return np.stack(lines)
    size, at = x.shape[axis], exact(at)
    with_zeros = np.insert(x, size, 0, axis)
    return with_zeros.take(np.where((at >= -size) & (at < size), at % max(size, 1), size).astype(int), axis)


@case("Gather-8", gather)
def any_positions(draw):
    count = draw.shape(1)
    return [draw.values(draw.shape(2)), bounds(draw, count), draw.axis(2)]


@case("Gather-8", gather, INTEGERS)
def positions_of_each_type(draw):
    return [np.float32([1, 2, 3, 4, 5]), draw.values(draw.shape(1)), np.array(0)]


@case("Gather-1", gather, FEW)
def one_position(draw):
    x, axis = draw.values(draw.shape(2, empty=False)), draw.axis(2)
    return [x, positions(draw, x.shape[axis], (), negative=False), axis]


@case("Gather-7", partial(gather, batch=1), FEW, batch_dims=1)
@case("Gather-8", partial(gather, batch=1), FEW, batch_dims=-1)
def positions_by_batch(draw):
    x, axis = draw.values(draw.shape(3, empty=False)), from_either_end(draw, draw.integers(1, 2), 3)
    return [x, positions(draw, x.shape[axis], (len(x), *draw.shape(1)), negative=False), np.asarray(axis)]


@case("GatherElements-6", lambda x, at: np.take_along_axis(x, at, -2), axis=-2)
def positions_by_line(draw):
    (a, c), [b] = draw.shape(2), draw.shape(1, empty=False)
    return [draw.values((a, b, c)), positions(draw, b, (a, *draw.shape(1), c))]


@case("GatherND-8", lambda x, at: x[tuple(at.T)], batch_dims=0)
def coordinates(draw):
    x = draw.values(draw.shape(2, empty=False) + draw.shape(1))
    return [x, positions(draw, x.shape[:2], (*draw.shape(1), 2))]


@case("GatherND-8", lambda x, at: x[np.arange(len(x)), at[:, 0]], FEW, batch_dims=1)
def coordinates_by_batch(draw):
    x = draw.values(draw.shape(3, empty=False))
    return [x, cast(positions(draw, x.shape[1], (len(x), 1)), "i32")]


def one_hot(at, depth, on, off, axis=-1, wraps=False):
    at = np.where(wraps & (at < 0), at + depth, at)
    return np.where(np.moveaxis(at[..., None] == np.arange(depth), -1, axis), on, off)


@case("OneHot-1", one_hot, axis=-1)
@case("OneHot-16", partial(one_hot, axis=0), FEW, axis=0, negative_indices_mode="ignore_negative")
@case("OneHot-16", partial(one_hot, wraps=True), FEW, axis=1, negative_indices_mode="normalize")
def classes(draw):
    return [bounds(draw, draw.shape(1)), draw.integers(1, 4), draw.values(()), draw.values(())]


def scatter(x, at, updates, axis):
    result = x.copy()
    result[(slice(None),) * (axis % x.ndim) + (at,)] = updates
    return result


def distinct_positions(draw, size):
    """The order of updates to one place is unspecified."""
    at = draw.random.permutation(size)[: draw.integers(not draw.extreme, 4)]
    return from_either_end(draw, at, size) if draw.extreme else at


@case("ScatterUpdate-3", scatter, NUMBERS)
def updated_lines(draw, rank=2):
    x, axis = draw.values(draw.shape(rank)), draw.axis(rank)
    at = distinct_positions(draw, x.shape[axis])
    return [x, at, draw.values(x.take(at, axis).shape), axis]


@case("ScatterUpdate-3", scatter, ("i32", "i64"))
def updated_vector(draw):
    return updated_lines(draw, rank=1)


def scatter_nd(x, at, updates):
    result = x.copy()
    result[tuple(at.T)] = updates
    return result


@case("ScatterNDUpdate-4", scatter_nd, FEW)
@case("ScatterNDUpdate-15", scatter_nd, reduction="none")
def updated_places(draw):
    x = draw.values(draw.shape(3))
    rows = distinct_positions(draw, len(x)) if x.shape[1] else np.array([], int)
    at = np.stack([rows, positions(draw, max(x.shape[1], 1), len(rows))], -1)
    return [x, at, draw.values((len(at), x.shape[2]))]


@case("ScatterNDUpdate-4", scatter_nd, ("i64",))
def updated_places_of_a_vector(draw):
    x, at, updates, _ = updated_vector(draw)
    return [x, at[:, None], updates]


def scatter_elements(x, at, updates, axis, combine=lambda _, new: new, use_init_val=True):
    result, touched = exact(x), np.full(x.shape, use_init_val)
    for index in np.ndindex(at.shape):
        place = list(index)
        place[axis] = at[index]
        place, new = tuple(place), exact(updates)[index]
        result[place], touched[place] = combine(result[place], new) if touched[place] else new, True
    return result.astype(bool) if x.dtype == bool else result


@case("ScatterElementsUpdate-3", scatter_elements, FEW)
def updated_elements(draw, rank=2):
    """Positions repeat, and the updates may cover only a corner."""
    x, axis = draw.values(draw.shape(rank, empty=False)), np.array(-1)
    shape = (*draw.integers(not draw.extreme, x.shape[:-1], rank - 1), *draw.shape(1))
    return [x, positions(draw, x.shape[axis], shape, negative=draw.extreme), draw.values(shape), axis]


@case("ScatterElementsUpdate-12", scatter_elements, ("i64",), reduction="none")
def updated_elements_of_a_vector(draw):
    return updated_elements(draw, rank=1)


def passing_over_nan(choose):
    return lambda old, new: choose(old, new) if old == old else new


for reduction, combine, use_init_val, elements in [
    ("sum", operator.add, True, ("f16", *INTEGERS, "boolean")),
    ("prod", operator.mul, False, ("f16", "u16", "boolean")),
    ("min", passing_over_nan(min), True, ("f32", "i64", "boolean")),
    ("max", passing_over_nan(max), False, ("f32", "u32", "boolean")),
]:
    reference = partial(scatter_elements, combine=combine, use_init_val=use_init_val)
    options = {"tolerance": 1e-6, "reduction": reduction, "use_init_val": use_init_val}
    case("ScatterElementsUpdate-12", reference, elements, **options)(updated_elements)

CHECKED = [op for op, _ in CASES]


def samples_for(op, inputs, element, extreme, count=12):
    draw = Draw(op, element, extreme)
    return [[np.asarray(each) for each in inputs(draw)] for _ in range(count)]


def named(cases):
    return [
        pytest.param(*each, id=" ".join(map(str, [each[0], each[1].__name__, *each[2:]]))) for each in cases
    ]


@pytest.mark.parametrize(("op", "inputs"), named(CASES))
def test_each_type_on_the_device_and_on_the_host(op, inputs):
    for element in op.elements:
        samples = samples_for(op, inputs, element, extreme=True)
        check_compiled([op], samples)
        check_on_host(op, samples + samples_for(op, inputs, element, extreme=False))


@pytest.mark.parametrize(("op", "inputs"), named(CASES))
def test_static_shapes_and_constant_arguments(op, inputs):
    """Sizes and bounds are then literals of the kernel, and small nodes of constants are folded."""
    for x, *rest in samples_for(op, inputs, op.elements[0], extreme=True, count=1):
        fixed = replace(op, constants=tuple(rest))
        parameter = ov.op.Parameter(constant(x).get_element_type(), ov.Shape(x.shape))
        folded = [] if op.name.startswith("Range") else fixed.node([constant(x)]).outputs()
        outputs = on_device(ov.Model(fixed.node([parameter]).outputs() + folded, [parameter]))([x]).to_tuple()
        for actual, expected in zip(outputs, itertools.cycle(fixed.expected([x])), strict=False):
            assert_same(op, actual, expected, [x, *rest], "with static shapes")


@pytest.mark.parametrize(("op", "inputs"), named([each for each in CASES if not each[0].cpu_fault]))
def test_the_references_agree_with_the_cpu_plugin(op, inputs):
    element = next((each for each in ("f32", "i32") if each in op.elements), op.elements[0])
    for x, *rest in samples_for(op, inputs, element, extreme=False, count=2):
        check_on_cpu([replace(op, constants=tuple(rest))], [[x]])
