"""Holds an op to a numpy statement of its specification, on the device and on the host.

The CPU plugin is the oracle for ordinary values, and so checks those statements too. It cannot judge the
rest: it cuts integers to 32 bits, computes many of them in f32, and crashes on some empty tensors.
"""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset15 as ops
from openvino.utils.node_factory import NodeFactory

import pagedcl
from pagedcl.api.compiled_model import CompiledModel
from pagedcl.config import Config
from pagedcl.lowering import host
from pagedcl.lowering.elements import tensor_of
from pagedcl.lowering.graph import Graph
from pagedcl.lowering.tensors import Known
from pagedcl.transformations.evaluate import NUMPY_TYPES
from tests.oracle import on_cpu, on_device

FLOATS = ("f32", "f16", "bf16", "f64")
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
NUMBERS = FLOATS + INTEGERS
ELEMENTS = (*NUMBERS, "boolean")
_NAMES = {dtype: name for name, dtype in NUMPY_TYPES.items()}
factory = cache(NodeFactory)


@dataclass(frozen=True)
class Op:
    """`name` is as in the specification, such as "TopK-11". `constants` follow the inputs that it takes."""

    name: str
    reference: Callable
    elements: tuple = ELEMENTS
    attributes: dict = field(default_factory=dict)
    takes: tuple | None = None  # the positions of its inputs among the model's, if it does not take all
    constants: tuple = ()
    tolerance: float = 0  # relative, for floats, beside the rounding to their type
    noise: float = 0  # absolute
    cpu_fault: str = ""  # how the CPU plugin departs from the specification even for ordinary values

    def __str__(self):
        return " ".join(map(str, [self.name, *self.attributes.values(), *self.constants]))

    def arguments(self, inputs):
        return [*(inputs[at] for at in self.takes or range(len(inputs))), *self.constants]

    def node(self, inputs):
        kind, version = self.name.split("-")
        sources = [constant(x) if isinstance(x, np.ndarray) else x for x in self.arguments(inputs)]
        return factory(f"opset{version}").create(kind, sources, self.attributes)

    def expected(self, inputs):
        with np.errstate(all="ignore"):
            results = self.reference(*self.arguments(inputs))
        return [np.asarray(each) for each in (results if isinstance(results, list) else [results])]


class Draw:
    """Seeded inputs of one type: small ordinary ones, or with extreme values and empty axes among them."""

    def __init__(self, seed, element, extreme):
        self.random = np.random.default_rng(zlib.crc32(f"{seed} {element}".encode()))
        self.element, self.extreme = element, extreme

    def integers(self, low, high, shape=()):
        """From low to high, both included."""
        return np.asarray(self.random.integers(low, np.add(high, 1), shape))

    def shape(self, rank, empty=True):
        odds = [0.08, 0.22, 0.2, 0.25, 0.25] if self.extreme and empty else [0, 0.25, 0.25, 0.25, 0.25]
        return tuple(self.random.choice(5, rank, p=odds).tolist())

    def axis(self, rank):
        return self.integers(-rank, rank - 1)

    def ordinary(self, shape):
        if self.element in FLOATS:
            return cast(cast(self.random.normal(0, 2, shape), "f32"), self.element)
        return cast(self.integers(-9 * self.element.startswith("i"), 9, shape), self.element)

    def values(self, shape):
        if not self.extreme:
            return self.ordinary(shape)
        unusual = np.asarray(self.random.choice(extremes(self.element), shape), NUMPY_TYPES[self.element])
        return np.where(self.random.random(shape) < 0.4, unusual, self.ordinary(shape))


def cast(values, element):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(NUMPY_TYPES[element])


def element_of(array):
    return _NAMES[array.dtype]


def exact(array):
    """Floats as float64, and integers as Python's, which never overflow."""
    return array.astype(np.float64 if element_of(array) in FLOATS else object)


def wrapped(integers, element):
    return cast(np.asarray(np.asarray(integers, object) % 2**64, np.uint64), element)


def extremes(element):
    if element == "boolean":
        return np.array([False, True])
    if element in FLOATS:  # f64 has the range of f32 here
        limits = ml_dtypes.finfo(NUMPY_TYPES["f32" if element == "f64" else element])
        sizes = [0, 1, 2.5, 100, np.inf, *map(float, (limits.max, limits.tiny, limits.smallest_subnormal))]
        return cast([np.nan, *sizes, *np.negative(np.float64(sizes))], element)
    limits = np.iinfo(NUMPY_TYPES[element])
    values = {0, 1, 2, -1, -2, 7, 200, 2**24 + 1, 2**31, 2**53 + 1, -(2**40), limits.max // 2 + 1}
    values |= {limits.min, limits.min + 1, limits.max - 1, limits.max}
    return np.array(sorted(x for x in values if limits.min <= x <= limits.max), NUMPY_TYPES[element])


def constant(array):
    return ov.op.Constant(tensor_of(array), shared_memory=False)


def parameters_for(op, arrays):
    """Of any shape, except for VariadicSplit's lengths, which tell the number of its outputs."""
    shapes = [[-1] * each.ndim for each in arrays]
    if op.name == "VariadicSplit-1":
        shapes[2:] = [list(each.shape) for each in arrays[2:]]
    return [ops.parameter(shape, tensor_of(x).element_type) for shape, x in zip(shapes, arrays, strict=True)]


def compile_like_a_gpu(model):
    """A work-group then shares each row."""
    device = copy.copy(pagedcl.get_device())
    device.caps = replace(device.caps, is_gpu=True)
    return CompiledModel(model, device, Config(precision="f16", cpu_fallback=False))


def assert_same(op, actual, expected, inputs, where):
    try:
        _compare(op, actual, expected)
    except AssertionError as error:
        error.add_note(f"{op} {where}, given {inputs}")
        raise


def _compare(op, actual, expected):
    assert actual.shape == expected.shape
    element = element_of(actual)
    if element not in FLOATS:
        expected = wrapped(expected, element) if expected.dtype == object else expected
        assert actual.tolist() == expected.tolist()
        return
    computed_in = "f32" if element == "f64" else element
    actual, expected = (exact(cast(each, computed_in)) for each in (actual, expected))
    if actual.tobytes() == expected.tobytes():
        return
    if op.tolerance:  # a GPU may flush what is below the normal numbers
        limits = ml_dtypes.finfo(NUMPY_TYPES[computed_in])
        relative, absolute = op.tolerance + float(limits.eps), op.noise + float(limits.tiny)
        np.testing.assert_allclose(actual, expected, relative, absolute)
    else:
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def _join(nodes):
    """In runs that each fit one kernel's arguments."""
    return ops.concat([ops.concat(nodes[at : at + 12], -1) for at in range(0, len(nodes), 12)], -1)


def check_compiled(batch, samples, compile=on_device, where="on the device"):
    """Several ops must have results of one shape. They are joined, since each output costs a kernel."""
    parameters = parameters_for(batch[0], samples[0])
    nodes = [op.node(parameters) for op in batch]
    by_type = {}
    for op, node in zip(batch, nodes, strict=True):
        by_type.setdefault(str(node.get_output_element_type(0)), []).append((op, node))
    joined = [_join([node for _, node in group]) for group in by_type.values() if len(batch) > 1]
    compiled = compile(ov.Model(joined or nodes[0].outputs(), parameters))
    for inputs in samples:
        request = compiled.create_infer_request()
        outputs = request.infer(list(map(tensor_of, inputs))).to_tuple()
        if not joined:
            for actual, expected in zip(outputs, batch[0].expected(inputs), strict=True):
                assert_same(batch[0], actual, expected, inputs, where)
        for group, output in zip(by_type.values(), outputs, strict=True) if joined else ():
            for (op, _), actual in zip(group, np.split(output, len(group), -1), strict=True):
                assert_same(op, actual, op.expected(inputs)[0], inputs, where)


def check_on_cpu(batch, samples):
    if sound := [op for op in batch if not op.cpu_fault]:
        loose = [replace(op, tolerance=max(op.tolerance, 1e-5), noise=max(op.noise, 1e-5)) for op in sound]
        check_compiled(loose, samples, on_cpu, "on the CPU plugin")


def on_host(op, inputs):
    """A function from such inputs to the op's results, or to None where the host leaves it to the device."""
    parameters = parameters_for(op, inputs)
    [node] = Graph(ov.Model(op.node(parameters).outputs(), parameters), cpu_fallback=False).nodes

    def evaluate(inputs):
        known = [Known(tensor_of(each), each.shape, constant=False) for each in op.arguments(inputs)]
        try:
            results = host.evaluate(node, known)
        except pagedcl.InputError as refusal:
            assert "f64 is computed in f32" in str(refusal)
            return None
        return results and [each.array for each in results]

    return evaluate


def check_on_host(op, samples):
    evaluate = on_host(op, samples[0])
    for inputs in samples:
        if results := evaluate(inputs):
            for actual, expected in zip(results, op.expected(inputs), strict=True):
                assert_same(op, actual, expected, inputs, "on the host")
