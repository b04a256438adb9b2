"""Reductions, norms, products, prefix sums and TopK."""

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np
import openvino as ov
import pytest

from pagedcl.lowering.elements import tensor_of
from pagedcl.transformations import RMSNorm
from tests.oracle import on_device
from tests.single_layer.ops.harness import (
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
    compile_like_a_gpu,
    constant,
    element_of,
    exact,
)

CLOSE = {"tolerance": 1e-5, "noise": 1e-5}
EPSILON = 0.125


def mean(x, axis, keepdims):
    total, count = np.sum(x, axis, keepdims=keepdims), max(1, math.prod(x.shape[each] for each in axis))
    return np.sign(total) * (abs(total) // count) if x.dtype == object else total / count


def best(how, x, axis, keepdims):
    """NaN is passed over, as by OpenVINO's reference. The CPU plugin's answer depends on where it stands."""
    if element_of(x) not in FLOATS:
        start = getattr(np.iinfo(x.dtype), "min" if how == "max" else "max")
        return getattr(np, how)(x, axis, keepdims=keepdims, initial=start)
    start = np.nan if x.size else -np.inf if how == "max" else np.inf
    return getattr(np, "f" + how).reduce(exact(x), axis, keepdims=keepdims, initial=start)


def l2(x, axis, keepdims):
    squares = np.sum(exact(x) ** 2, axis, keepdims=keepdims)
    if element_of(x) in FLOATS:
        return np.sqrt(squares)
    return np.minimum(
        np.vectorize(math.isqrt, otypes=[object])(squares), np.array(np.iinfo(x.dtype).max, object)
    )


def exactly(function):
    return lambda x, axis, keepdims: np.asarray(function(exact(x), axis, keepdims=keepdims), exact(x).dtype)


REDUCTIONS = {
    "ReduceSum-1": (exactly(np.sum), NUMBERS),
    "ReduceProd-1": (exactly(np.prod), NUMBERS),
    "ReduceMean-1": (exactly(mean), NUMBERS),
    "ReduceMax-1": (partial(best, "max"), NUMBERS),
    "ReduceMin-1": (partial(best, "min"), NUMBERS),
    "ReduceL1-4": (exactly(lambda x, axis, keepdims: np.sum(abs(x), axis, keepdims=keepdims)), NUMBERS),
    "ReduceL2-4": (l2, (*FLOATS, "i8", "u8")),  # it is specified for floats only, and computed in f32
    "ReduceLogicalAnd-1": (np.all, ("boolean",)),
    "ReduceLogicalOr-1": (np.any, ("boolean",)),
}


def reductions(axes, keep):
    def reference(function, x, _):
        return function(x, tuple(axes), keepdims=keep)

    options = {"attributes": {"keep_dims": keep}, "constants": (np.array(axes, np.int64),), **CLOSE}
    return [
        Op(name, partial(reference, each), types, **options) for name, (each, types) in REDUCTIONS.items()
    ]


def softmax(name, axis):
    def reference(x):
        shifted = exact(x) - exact(x).max(axis, keepdims=True, initial=-np.inf)
        total = np.exp(shifted).sum(axis, keepdims=True)
        return shifted - np.log(total) if name.startswith("Log") else np.exp(shifted) / total

    return Op(name, reference, FLOATS, {"axis": axis}, **CLOSE)


def mvn(axes, normalize, mode):
    def reference(x, _):
        centred = exact(x) - mean(exact(x), axes, True)
        variance = mean(centred**2, axes, True)
        spread = np.sqrt(variance + EPSILON) if mode == "INSIDE_SQRT" else np.sqrt(variance) + EPSILON
        return centred / spread if normalize else centred

    attributes = {"normalize_variance": normalize, "eps": EPSILON, "eps_mode": mode}
    return Op("MVN-6", reference, FLOATS, attributes, constants=(np.array(axes, np.int64),), **CLOSE)


def normalize_l2(axes, mode):
    def reference(x, _):
        padded = {"add": np.add, "max": np.maximum}[mode](np.sum(exact(x) ** 2, axes, keepdims=True), EPSILON)
        return exact(x) / np.sqrt(padded) if axes else exact(x) != 0

    options = {"constants": (np.array(axes, np.int64),), "cpu_fault": "" if axes else "it keeps the sign"}
    return Op("NormalizeL2-1", reference, FLOATS, {"eps": EPSILON, "eps_mode": mode}, **options, **CLOSE)


def rms_norm(x, weight):
    return exact(x) / np.sqrt(mean(exact(x) ** 2, (-1,), True) + EPSILON) * weight


def cumulative_sum(axis, exclusive, reverse):
    def reference(x, _):
        lines = np.moveaxis(exact(x), axis, 0)[:: -1 if reverse else 1]
        sums = np.concatenate([np.zeros_like(lines[:1]), lines[:-1]]) if exclusive else lines
        return np.moveaxis(sums.cumsum(0)[:: -1 if reverse else 1], 0, axis)

    attributes = {"exclusive": exclusive, "reverse": reverse}
    return Op("CumSum-3", reference, NUMBERS, attributes, constants=(np.array(axis, np.int32),), **CLOSE)


def top(version, axis, k, mode, sort, **attributes):
    def reference(x, _):
        keys = exact(x) * (-1 if mode == "max" else 1)  # numpy sorts NaN last
        chosen = np.take(np.argsort(keys, axis, kind="stable"), range(min(k, x.shape[axis])), axis)
        chosen = np.sort(chosen, axis) if sort == "index" else chosen
        return [np.take_along_axis(x, chosen, axis), chosen]

    attributes |= {"axis": axis, "mode": mode, "sort": sort}
    return Op(f"TopK-{version}", reference, NUMBERS, attributes, constants=(np.array(k),))


def matmul(transpose_a, transpose_b):
    def reference(*factors):
        flags = transpose_a, transpose_b
        a, b = (exact(x.mT if flag and x.ndim > 1 else x) for x, flag in zip(factors, flags, strict=True))
        return np.asarray(a @ b, a.dtype)

    return Op(
        "MatMul-1", reference, NUMBERS, {"transpose_a": transpose_a, "transpose_b": transpose_b}, **CLOSE
    )


def einsum(equation):
    def reference(*factors):
        return np.asarray(np.einsum(equation, *map(exact, factors)), exact(factors[0]).dtype)

    return Op("Einsum-7", reference, NUMBERS, {"equation": equation}, **CLOSE)


NORMS = [
    [softmax("Softmax-8", -1), softmax("LogSoftmax-5", -1), normalize_l2((-1,), "add")],
    [mvn((-1,), True, "INSIDE_SQRT"), mvn((1, 2), True, "OUTSIDE_SQRT"), normalize_l2((2,), "max")],
    [softmax("Softmax-1", 1), softmax("LogSoftmax-5", 0), mvn((0, -1), False, "INSIDE_SQRT")],
    [normalize_l2((), "add"), normalize_l2((0, 2), "max")],
]
FEW = ("f32", "u8")
SCANS = [
    cumulative_sum(-1, False, False),
    *(
        replace(cumulative_sum(*each), elements=FEW)
        for each in [(0, True, False), (1, True, True), (1, False, True)]
    ),
]
TOPS = [
    top(11, -1, 3, "max", "value", stable=True),
    replace(top(3, 2, 1, "min", "value", index_element_type="i64"), elements=("f32", "i64")),
    replace(top(11, 0, 2, "min", "index", stable=True), elements=FEW),
    replace(top(1, 1, 1, "max", "none"), elements=FEW),
]
# The labels of each factor's axes. That of 1 stands for an axis that broadcasts.
PRODUCTS = [
    (matmul(False, False), "bik bkj"),
    (einsum("bik,bjk->jbi"), "bik bjk"),
    *(
        (replace(op, elements=("f32", "i32")), labels)
        for op, labels in [
            (matmul(True, True), "a1ki bjk"),
            (matmul(True, False), "k bkj"),
            (matmul(False, True), "ik k"),
            (matmul(False, False), "k k"),
            (einsum("Ab->b"), "ab"),
            (einsum("i,j,->ji"), "i j "),
            (einsum("ij,jk,kl->"), "ij jk kl"),
        ]
    ),
]
RMS_NORM = Op("RMSNorm-pagedcl", rms_norm, FLOATS, **CLOSE)
CHECKED = [
    RMS_NORM,
    *reductions([0], True),
    *itertools.chain(*NORMS),
    *SCANS,
    *TOPS,
    *(op for op, _ in PRODUCTS),
]


def summable(draw, shape):
    """Without the floats whose sums and products depend on the order in which they are taken."""
    x = draw.values(shape)
    if draw.element not in FLOATS:
        return x
    size = abs(exact(x))
    return np.where(np.isfinite(size) & ((size > 9) | (size < 1e-3)), draw.ordinary(shape), x)


def samples_for(seed, element, extreme=True, rank=3):
    draw = Draw(seed, element, extreme)
    shapes = [draw.shape(rank) for _ in range(12)] + extreme * [(2, 3, 0)[:rank], (0, 2, 3)[:rank]]
    return [[summable(draw, shape)] for shape in shapes]


def check_everywhere(batch, element, compile=on_device, rank=3):
    batch = [op for op in batch if element in op.elements]
    samples, ordinary = (samples_for(batch[0], element, extreme, rank) for extreme in (True, False))
    check_compiled(batch, samples, compile)
    for op in batch:
        check_on_host(op, samples + ordinary)
    if element in ("f32", "boolean"):
        check_on_cpu(batch, ordinary)


def with_each_element(ops):
    return [pytest.param(op, element, id=f"{op} {element}") for op in ops for element in op.elements]


@pytest.mark.parametrize("element", [*NUMBERS, "boolean"])
@pytest.mark.parametrize("compile", [on_device, compile_like_a_gpu])
def test_reducing_rows(compile, element):
    check_everywhere(reductions([-1], True), element, compile)


@pytest.mark.parametrize(
    ("axes", "keep", "element"),
    [
        *(([0, -1], False, each) for each in ("f32", "i64", "boolean")),
        ([2, 1, 0], True, "f32"),
        ([], False, "i8"),
    ],
)
def test_reducing_other_axes(axes, keep, element):
    check_everywhere(reductions(axes, keep), element)


def test_reducing_a_scalar():
    for op in reductions([], False)[:7]:
        check_everywhere([op], "f32", rank=0)


@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize("batch", NORMS, ids=lambda batch: str(batch[0]))
def test_norms(batch, element):
    check_everywhere(batch, element)


@pytest.mark.parametrize("element", FLOATS)
def test_rms_norm(element):
    draw, weight = Draw("rms", element, extreme=True), np.float32([2, -1, 0, 0.5])
    x = ov.op.Parameter(constant(draw.values(1)).get_element_type(), ov.PartialShape([-1, 4]))
    compiled = on_device(
        ov.Model(RMSNorm([x.output(0), constant(weight).output(0)], epsilon=EPSILON).outputs(), [x])
    )
    for rows in (40, 0, 1):
        inputs = [summable(draw, (rows, 4)), weight]
        assert_same(
            RMS_NORM, compiled([tensor_of(inputs[0])])[0], *RMS_NORM.expected(inputs), inputs, "alone"
        )


@pytest.mark.parametrize("compile", [on_device, compile_like_a_gpu])
def test_a_long_sum_keeps_its_small_terms(compile):
    x = np.full((1, 1, 2**21 + 5), 0.1, np.float32)
    batch = [op for op in reductions([-1], True) if op.name in ("ReduceSum-1", "ReduceMean-1")]
    check_compiled([replace(op, tolerance=1e-4) for op in batch], [[x], [x[..., :4097]]], compile)


@pytest.mark.parametrize(("op", "element"), with_each_element(SCANS))
def test_prefix_sums(op, element):
    check_everywhere([op], element)
    if element in INTEGERS:  # past one run of partial sums
        check_compiled([op], [[Draw(op, element, True).values(np.roll([600, 2, 2], op.constants[0]))]])


@pytest.mark.parametrize(("op", "element"), with_each_element(TOPS))
def test_top_k(op, element):
    draw = Draw(op, element, extreme=True)
    samples = [[draw.values(draw.shape(3))] for _ in range(20)] + [
        [cast(np.full((3, 3, 3), np.nan), element)]
    ]
    check_compiled([op], samples)
    check_on_host(op, samples)
    if element == "f32":
        check_on_cpu([op], [[draw.ordinary((4, 3, 5))]])


@pytest.mark.parametrize(
    ("op", "labels", "element"),
    [(op, labels, element) for op, labels in PRODUCTS for element in op.elements],
    ids=str,
)
def test_products(op, labels, element):
    def samples(extreme):
        draw = Draw(op, element, extreme)
        for _ in range(12):
            sizes = dict(zip("abijkl", draw.shape(6), strict=True)) | {"1": 1}
            yield [summable(draw, [sizes[label] for label in each]) for each in labels.split(" ")]

    check_compiled([op], list(samples(True)))
    check_on_host(op, list(samples(True)))
    if element == "f32":
        check_on_cpu([op], list(samples(False)))
