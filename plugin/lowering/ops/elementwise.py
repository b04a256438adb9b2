"""Ops that compute each element from the same element of their inputs."""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov

from pagedcl.errors import InputError
from pagedcl.lowering import movement
from pagedcl.lowering.elements import C_TYPES, is_float, unsigned_type, wrapping
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.lengths import is_fixed
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.tensors import Computed, Known, Tensor, View
from pagedcl.lowering.trace import Trace
from pagedcl.transformations.evaluate import NUMPY_TYPES

_WRAPPING = {
    "Add": "{0} + {1}",
    "Subtract": "{0} - {1}",
    "Multiply": "{0} * {1}",
    "Negative": "-{0}",
    "SquaredDifference": "({0} - {1}) * ({0} - {1})",
}
_ANY_TYPE = {
    "Maximum": "{0} > {1} ? {0} : {1}",
    "Minimum": "{0} < {1} ? {0} : {1}",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Equal": "{0} == {1}",
    "NotEqual": "{0} != {1}",
    "Less": "{0} < {1}",
    "LessEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterEqual": "{0} >= {1}",
    "LogicalAnd": "{0} && {1}",
    "LogicalOr": "{0} || {1}",
    "LogicalXor": "!{0} != !{1}",
    "LogicalNot": "!{0}",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "BitwiseLeftShift": "{0} << {1}",
    "BitwiseRightShift": "{0} >> {1}",
    "Select": "{0} ? {1} : {2}",
}
_FUNCTIONS = "Exp Log Sqrt Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
_FLOAT_ONLY = {
    **{name: name.lower() + "({0})" for name in _FUNCTIONS.split()},
    "Sigmoid": "1 / (1 + exp(-{0}))",
    "SoftPlus": "{0} > 20 ? {0} : log1p(exp({0}))",
    "SoftSign": "{0} / (1 + fabs({0}))",
    "Mish": "{0} * tanh(log1p(exp({0})))",
    "HSigmoid": "{0} < -3 ? 0 : {0} > 3 ? 1 : ({0} + 3) / 6",
    "HSwish": "{0} * ({0} < -3 ? 0 : {0} > 3 ? 1 : ({0} + 3) / 6)",
    "IsNaN": "isnan({0})",
    "IsFinite": "isfinite({0})",
}
# A CPU traps on an integer division by zero, and on that of the lowest integer by -1. The first gives 0 here.
_IS_MINUS_ONE = "{1} < 0 && {1} == -1"  # an unsigned integer can equal -1 too
_REMAINDER = f"!{{1}} || ({_IS_MINUS_ONE}) ? 0 : {{0}} % {{1}}"
_SIGNS_DIFFER = "{2} != 0 && ({2} < 0) != ({1} < 0)"  # those of a remainder and its divisor
# The steps for floats, and for integers.
_BY_TYPE = {
    "Abs": (["fabs({0})"], ["abs({0})"]),
    "Sign": (["isnan({0}) ? {0} : ({0} > 0) - ({0} < 0)"], ["({0} > 0) - ({0} < 0)"]),
    "Floor": (["floor({0})"], ["{0}"]),
    "Ceiling": (["ceil({0})"], ["{0}"]),
    "Mod": (["fmod({0}, {1})"], [_REMAINDER]),
    "FloorMod": tuple(
        [remainder, _SIGNS_DIFFER + " ? {2} + {1} : {2}"] for remainder in ("fmod({0}, {1})", _REMAINDER)
    ),
}
# OpenCL's division may be 2.5 ulp off, and then Floor(21 / 7) is 2. So the remainder corrects it.
_FLOAT_QUOTIENT = ["{0} / {1}", "{2} + fma(-{2}, {1}, {0}) / {1}", "isnormal({3}) ? {3} : {2}"]
_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt({0})",
    -0.5: "1 / sqrt({0} + 0.0f)",  # the sum makes -0 positive
    -1: "1 / {0}",
}
_GELU = {
    "erf": "0.5f * {0} * (1 + erf({0} * M_SQRT1_2_F))",
    # (1 + tanh(u)) / 2 as a sigmoid: not every driver's tanh reaches -1, and x would magnify what is left.
    "tanh": "{0} / (1 + exp(-1.5957691216f * ({0} + 0.044715f * {0} * {0} * {0})))",
}


def apply(trace: Trace, dtype: str, template: str, *operands: Tensor) -> Tensor:
    """The template of the operands' elements, broadcast together."""
    return apply_steps(trace, dtype, [template], *operands)


def apply_steps(trace: Trace, dtype: str, templates: Sequence[str], *operands: Tensor) -> Tensor:
    """Like `apply`, with each template's value as one more operand of those after it."""
    shape = movement.broadcast_shapes(*(operand.shape for operand in operands))
    expanded = [expand(trace, operand, shape) for operand in operands]

    def read(kernel: Kernel, index: Index) -> Code:
        values = [kernel.read(each, index) for each in expanded]
        for template in templates:
            values.append(kernel.let(C_TYPES[dtype], template, *values))
        return values[-1]

    result = Computed(shape, dtype, read, *expanded)
    result.channels_last = any(each.channels_last and each.rank == len(shape) for each in operands)
    return result


def expand(trace: Trace, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast x, without computing a row's statistics again for each copy of the row."""
    padded = (1,) * (len(shape) - x.rank) + x.shape
    repeats_rows = any(
        is_fixed(a, 1) and not is_fixed(b, 1) for a, b in zip(padded[:-1], shape, strict=False)
    )
    return movement.broadcast(trace.store(x) if x.has_statistic and repeats_rows else x, shape)


def filled(value: float, dtype: str = "f32", shape: Sequence[int] = ()) -> Tensor:
    return Computed(shape, dtype, lambda kernel, index: kernel.scalar(dtype, value))


def takes_floats(op: ov.Node) -> bool:
    return op.get_input_element_type(0).is_real()


def _broadcasts_like_numpy(op: ov.Node) -> bool:
    return str(op.get_attributes().get("auto_broadcast")).lower() != "pdpd"


@lowers(*_WRAPPING, accepts=_broadcasts_like_numpy)
def arithmetic(trace: Trace, node: Node, *operands: Tensor) -> Tensor:
    return apply(trace, node.dtype, wrapping(_WRAPPING[node.type], node.dtype), *operands)


@lowers(*_ANY_TYPE, accepts=_broadcasts_like_numpy)
def any_type(trace: Trace, node: Node, *operands: Tensor) -> Tensor:
    return apply(trace, node.dtype, _ANY_TYPE[node.type], *operands)


@lowers(*_FLOAT_ONLY, accepts=takes_floats)
def float_only(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, _FLOAT_ONLY[node.type], x)


@lowers(*_BY_TYPE, accepts=_broadcasts_like_numpy)
def by_type(trace: Trace, node: Node, *operands: Tensor) -> Tensor:
    return apply_steps(trace, node.dtype, _BY_TYPE[node.type][not is_float(node.dtype)], *operands)


@lowers("Divide", accepts=_broadcasts_like_numpy)
def divide(trace: Trace, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if is_float(node.dtype):
        return apply_steps(trace, node.dtype, _FLOAT_QUOTIENT, x, y)
    quotient = f"!{{1}} ? 0 : {_IS_MINUS_ONE} ? {wrapping('-{0}', node.dtype)} : {{0}} / {{1}}"
    if not node.attributes["m_pythondiv"]:
        return apply(trace, node.dtype, quotient, x, y)
    return apply_steps(trace, node.dtype, [_REMAINDER, quotient, f"{{3}} - ({_SIGNS_DIFFER})"], x, y)


@lowers("Power", accepts=_broadcasts_like_numpy)
def power(trace: Trace, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if not is_float(node.dtype):
        return _integer_power(trace, x, y)
    exponent = float(y.array.item()) if isinstance(y, Known) and y.constant and y.size == 1 else 0
    return apply(trace, node.dtype, _POWERS.get(exponent, "pow({0}, {1})"), x, y)


def _integer_power(trace: Trace, x: Tensor, y: Tensor) -> Tensor:
    """By repeated squaring. A negative power is rounded toward zero."""
    shape = movement.broadcast_shapes(x.shape, y.shape)
    x, y = expand(trace, x, shape), expand(trace, y, shape)

    def read(kernel: Kernel, index: Index) -> Code:
        base, exponent = kernel.read(x, index), kernel.read(y, index)
        square, total = (kernel.variable(index, unsigned_type(x.dtype), start) for start in (base, 1))

        def take_bit(bit: Code) -> None:
            bit.scope.lines.append(f"if ({exponent.name} >> {bit.name} & 1) {total.name} *= {square.name};")
            bit.scope.lines.append(f"{square.name} *= {square.name};")

        kernel.loop(total.scope, 8 * NUMPY_TYPES[x.dtype].itemsize, take_bit, shared=False)
        return kernel.let(C_TYPES[x.dtype], "{} < 0 && abs({}) != 1 ? 0 : {}", exponent, base, total)

    return Computed(shape, x.dtype, read, x, y)


@lowers("BitwiseNot")
def bitwise_not(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, "!{0}" if node.dtype == "boolean" else "~{0}", x)


@lowers("Convert", "ConvertLike")
def convert(trace: Trace, node: Node, x: Tensor, like: Tensor | None = None) -> Tensor:
    if node.dtype == x.dtype:
        return x
    if node.dtype == "boolean":
        template = "{0} != 0"
    elif is_float(x.dtype) and not is_float(node.dtype):
        # The result is unspecified if it does not fit. OpenVINO's goes through a signed integer, and wraps.
        through = {"u32": "long", "i64": "long", "u64": "ulong"}.get(node.dtype, "int")
        template = f"convert_{through}_sat({{0}})"
    elif node.dtype in ("f16", "bf16") and C_TYPES[x.dtype] not in ("char", "uchar"):  # bytes are exact
        template = f"WIDEN({node.dtype}, NARROW({node.dtype}, {{0}}))"
    elif is_float(x.dtype) and isinstance(x, View):  # reading it widens it anyway
        return View(x.storage, x.shape, node.dtype, x.strides, x.offset, x.constant)
    else:
        template = "{0}"
    return apply(trace, node.dtype, template, x)


@lowers("Clamp")
def clamp(trace: Trace, node: Node, x: Tensor) -> Tensor:
    bounds = node.attributes["min"], node.attributes["max"]  # doubles
    if is_float(node.dtype):
        with np.errstate(over="ignore"):
            low, high = (filled(float(np.float32(bound))) for bound in bounds)
        return apply(trace, node.dtype, "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}", x, low, high)
    limits = np.iinfo(NUMPY_TYPES[node.dtype])
    least, most = (max(limits.min, min(bound, limits.max)) for bound in bounds)
    low, high = filled(math.ceil(least), node.dtype), filled(math.floor(most), node.dtype)
    return apply(trace, node.dtype, "min(max({0}, {1}), {2})", x, low, high)


@lowers("Round")
def round_to_integer(trace: Trace, node: Node, x: Tensor) -> Tensor:
    function = "rint" if node.attributes["mode"].lower() == "half_to_even" else "round"
    return apply(trace, node.dtype, function + "({0})", x) if is_float(x.dtype) else x


@lowers("Gelu", accepts=takes_floats)
def gelu(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, _GELU[node.attributes.get("approximation_mode", "erf").lower()], x)


@lowers("Swish", accepts=takes_floats)
def swish(trace: Trace, node: Node, x: Tensor, beta: Tensor | None = None) -> Tensor:
    return apply(trace, node.dtype, "{0} / (1 + exp(-{0} * {1}))", x, beta or filled(1))


@lowers("Elu", accepts=takes_floats)
def elu(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, "{0} < 0 ? {1} * expm1({0}) : {0}", x, filled(node.attributes["alpha"]))


@lowers("PRelu")
def prelu(trace: Trace, node: Node, x: Tensor, slope: Tensor) -> Tensor:
    if slope.rank == 1 and x.rank > 2 and slope.shape[0] == x.shape[1]:  # one slope a channel
        slope = movement.reshape(slope, (*slope.shape, *[1] * (x.rank - 2)))
    if movement.broadcast_shapes(x.shape, slope.shape) != x.shape:
        raise InputError(f"slopes of shape {list(slope.shape)} do not broadcast to {list(x.shape)}")
    product = wrapping("{0} * {1}", slope.dtype)
    return apply(trace, node.dtype, f"{{0}} < 0 ? {product} : {{0}}", x, slope)


@lowers("IsInf")
def is_infinite(trace: Trace, node: Node, x: Tensor) -> Tensor:
    positive, negative = (int(node.attributes[name]) for name in ("detect_positive", "detect_negative"))
    return apply(trace, node.dtype, f"isinf({{0}}) && ({{0}} > 0 ? {positive} : {negative})", x)
