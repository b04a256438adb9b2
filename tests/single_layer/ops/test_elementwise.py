"""Each elementwise op, for each type that it takes, on every pair of extreme values and on random ones."""

import itertools
import math
import operator
from functools import partial

import numpy as np
import pytest

from pagedcl.transformations.evaluate import NUMPY_TYPES
from tests.oracle import on_device
from tests.single_layer.ops.harness import (
    ELEMENTS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Draw,
    Op,
    cast,
    check_compiled,
    check_on_cpu,
    check_on_host,
    element_of,
    exact,
    extremes,
)

erf = np.vectorize(math.erf, otypes=[float])


def unary(name, function, elements=FLOATS, tolerance=2e-6, **options):
    return Op(name, lambda *x: function(*map(exact, x)), elements, takes=(0,), tolerance=tolerance, **options)


def binary(name, function, elements=NUMBERS, tolerance=2e-7, **options):
    return Op(name, lambda x, y: function(exact(x), exact(y)), elements, tolerance=tolerance, **options)


def of_integers(name, function, **options):
    return binary(name, np.vectorize(function, otypes=[object]), INTEGERS, **options)


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def integer_power(x, y):
    return pow(x, y, 2**64) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0


def shifted(direction):
    """A count outside the type's width is unspecified. As on the CPU plugin, its low bits count."""
    return lambda x, y: direction(exact(x), exact(y) % max(32, 8 * x.itemsize))


def clamp(low, high):
    def reference(x):
        least, most = (
            (low, high) if x.dtype != object or math.isinf(low) else (math.ceil(low), math.floor(high))
        )
        return np.where(x < least, least, np.where(x > most, most, x))

    return unary("Clamp-1", reference, NUMBERS, attributes={"min": low, "max": high})


def power(exponent):
    """C's pow and sqrt differ for -inf. The CPU plugin uses sqrt."""
    function = {0.5: np.sqrt, -0.5: lambda x: 1 / np.sqrt(x + 0)}.get(exponent, lambda x: x**exponent)
    return unary("Power-1", lambda x, _: function(x), ("f32",), constants=(np.array(exponent, np.float32),))


def is_infinite(positive, negative):
    attributes = {"detect_positive": positive, "detect_negative": negative}
    return unary(
        "IsInf-10", lambda x: np.isinf(x) & np.where(x > 0, positive, negative), attributes=attributes
    )


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def round_away(x):
    return np.trunc(x + np.copysign(0.5, x))


FUNCTIONS = {"Exp-1": np.exp, "Log-1": np.log, "Sqrt-1": np.sqrt, "Erf-1": erf, "Sigmoid-1": sigmoid}
FUNCTIONS |= {
    f"{name}-1": getattr(np, name.lower()) for name in ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"]
}
FUNCTIONS |= {f"A{name}-1": getattr(np, "arc" + name) for name in ("sin", "cos", "tan")}
FUNCTIONS |= {f"A{name}-4": getattr(np, "arc" + name) for name in ("sinh", "cosh", "tanh")}
COMPARISONS = {"Equal": "eq", "NotEqual": "ne", "Less": "lt", "LessEqual": "le", "Greater": "gt"}
COMPARISONS |= {"GreaterEqual": "ge"}
BITS, BOOLEAN = (*INTEGERS, "boolean"), ("boolean",)
IN_F32 = "it takes the remainder of a rounded quotient"
OPS = [
    *(unary(name, function) for name, function in FUNCTIONS.items()),
    *(binary(f"{name}-1", getattr(operator, short), ELEMENTS) for name, short in COMPARISONS.items()),
    binary("Add-1", operator.add),
    binary("Subtract-1", operator.sub),
    binary("Multiply-1", operator.mul),
    binary("SquaredDifference-1", lambda x, y: (x - y) ** 2, tolerance=1e-6),
    # NaN is unspecified. As on the CPU plugin, the second operand is taken unless the first one wins.
    binary("Maximum-1", lambda x, y: np.where(x > y, x, y)),
    binary("Minimum-1", lambda x, y: np.where(x < y, x, y)),
    binary("Divide-1", operator.truediv, FLOATS),
    binary("Mod-1", np.fmod, FLOATS, cpu_fault=IN_F32),
    binary("FloorMod-1", np.mod, FLOATS, cpu_fault=IN_F32),
    binary("Power-1", np.power, FLOATS, tolerance=1e-5),
    *map(power, (1, 2, 3, 0.5, -0.5, -1, 0)),
    # Dividing an integer by zero is unspecified. It must not end the process.
    of_integers("Divide-1", lambda x, y: y and x // y),
    of_integers("Divide-1", lambda x, y: y and truncated(x, y), attributes={"m_pythondiv": False}),
    of_integers("Mod-1", lambda x, y: y and x - y * truncated(x, y)),
    of_integers("FloorMod-1", lambda x, y: y and x % y),
    of_integers("Power-1", integer_power, cpu_fault="it goes through f32"),
    unary("Negative-1", operator.neg, NUMBERS, tolerance=0),
    unary("Abs-1", abs, NUMBERS, tolerance=0),
    unary("Sign-1", np.sign, NUMBERS),
    unary("Floor-1", np.floor, NUMBERS),
    unary("Ceiling-1", np.ceil, NUMBERS),
    unary("Round-5", np.rint, attributes={"mode": "half_to_even"}),
    unary("Round-5", round_away, attributes={"mode": "half_away_from_zero"}),
    unary("Round-5", operator.pos, INTEGERS, attributes={"mode": "half_to_even"}),
    clamp(-2.5, 3.5),
    clamp(1.0, 2.0**24 + 1),
    clamp(-1e300, 1e300),
    clamp(-math.inf, math.inf),
    unary("Relu-1", lambda x: np.where(x < 0, 0, x), NUMBERS),
    binary("PRelu-1", lambda x, slope: np.where(x < 0, x * slope, x)),
    unary("Elu-1", lambda x: np.where(x < 0, 0.25 * np.expm1(x), x), attributes={"alpha": 0.25}),
    unary("Gelu-2", gelu, noise=1e-6),
    unary("Gelu-7", gelu, noise=1e-6, attributes={"approximation_mode": "ERF"}),
    unary("Gelu-7", tanh_gelu, noise=1e-6, attributes={"approximation_mode": "TANH"}),
    unary("Swish-4", lambda x: x * sigmoid(x)),
    unary("Swish-4", lambda x, beta: x * sigmoid(beta * x), ("f32",), constants=(np.array(0.5, np.float32),)),
    unary("SoftPlus-4", partial(np.logaddexp, 0)),
    unary("SoftSign-9", lambda x: x / (1 + abs(x))),
    unary("Mish-4", lambda x: x * np.tanh(np.logaddexp(0, x))),
    unary("HSigmoid-5", lambda x: np.clip(x + 3, 0, 6) / 6),
    unary("HSwish-4", lambda x: x * np.clip(x + 3, 0, 6) / 6),
    unary("IsNaN-10", np.isnan),
    unary("IsFinite-10", np.isfinite),
    *itertools.starmap(is_infinite, itertools.product([False, True], repeat=2)),
    Op("LogicalAnd-1", np.logical_and, BOOLEAN),
    Op("LogicalOr-1", np.logical_or, BOOLEAN),
    Op("LogicalXor-2", np.logical_xor, BOOLEAN),
    Op("LogicalNot-1", np.logical_not, BOOLEAN, takes=(0,)),
    Op("BitwiseAnd-13", operator.and_, BITS),
    Op("BitwiseOr-13", operator.or_, BITS),
    Op("BitwiseXor-13", operator.xor, BITS),
    Op("BitwiseNot-13", operator.invert, BITS, takes=(0,)),
    Op("BitwiseLeftShift-15", shifted(operator.lshift), INTEGERS),
    Op("BitwiseRightShift-15", shifted(operator.rshift), INTEGERS),
]


def converted(x, element):
    if element in INTEGERS and element_of(x) in FLOATS:
        return np.vectorize(int, otypes=[object])(exact(x))
    return cast(cast(x, "f32") if element in FLOATS else x, element)


def conversions(element):
    """From each type, given a model that has an input of each."""
    reference, attributes = partial(converted, element=element), {"destination_type": element}
    return [
        *(Op("Convert-1", reference, attributes=attributes, takes=(at,)) for at in range(len(ELEMENTS))),
        Op("ConvertLike-1", lambda x, _: reference(x), takes=(0, ELEMENTS.index(element))),
    ]


CHECKED = OPS + conversions("f32")


def taking(element):
    return [op for op in OPS if element in op.elements]


def pairs(element):
    """Every pair of extreme values, and then ordinary ones."""
    draw, values = Draw("pairs", element, extreme=False), extremes(element)
    return [np.concatenate([each.ravel(), draw.ordinary(60)]) for each in np.meshgrid(values, values)]


@pytest.mark.parametrize("element", ELEMENTS)
def test_on_the_device(element):
    x, y = pairs(element)
    check_compiled(taking(element), [[x, y], [x[:0], y[:0]]])


@pytest.mark.parametrize("element", ["f32", "i64"])
def test_scalars_where_the_precision_is_f16(element):
    """They are joined as results of rank 1, and no elementwise op is rounded to the precision."""
    x, y = pairs(element)
    batch = [op for op in taking(element) if op.takes is None and op.name != "PRelu-1"]
    samples = [[x[at : at + 1], y[at, ...]] for at in range(0, len(x), 7)]
    check_compiled(batch, samples, partial(on_device, precision="f16"))


@pytest.mark.parametrize("element", ELEMENTS)
def test_on_the_host(element):
    """One pair at a time, since a single unusual value may send a whole node to the device."""
    samples = [[x[None], y[None]] for x, y in zip(*pairs(element), strict=True)]
    for op in taking(element):
        check_on_host(op, samples[: len(extremes(element))] + samples[-9:] if op.takes else samples)


@pytest.mark.parametrize("element", ["f32", "i32", "boolean"])
def test_the_references_agree_with_the_cpu_plugin(element):
    draw = Draw("cpu", element, extreme=False)
    x, y = draw.values(200), draw.values(200)
    check_on_cpu(
        taking(element), [[x, np.where(y == 0, cast(3, element), abs(y)) if element == "i32" else y]]
    )


def convertible(source, target):
    x = np.concatenate([extremes(source), Draw(target, source, extreme=False).ordinary(20)])
    if source in FLOATS and target in INTEGERS:  # the rest is unspecified; within i32, the CPU plugin wraps
        limits = np.iinfo(NUMPY_TYPES[target if target.endswith(("32", "64")) else "i32"])
        x = x[(exact(x) >= limits.min) & (exact(x) < limits.max)]
    return np.resize(x, 40)


@pytest.mark.parametrize("target", ELEMENTS)
def test_conversion(target):
    inputs = [convertible(source, target) for source in ELEMENTS]
    check_compiled(conversions(target), [inputs, [x[:0] for x in inputs]])
    for op in conversions(target):
        check_on_host(op, [[x[at : at + 1] for x in inputs] for at in range(24)])
