"""Ops that compute each element from the same element of their inputs."""

from collections.abc import Sequence

import openvino as ov

from pagedcl.lowering import movement
from pagedcl.lowering.elements import C_TYPES, is_float
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.lengths import is_fixed
from pagedcl.lowering.nodes import Node, lowers
from pagedcl.lowering.tensors import Computed, Known, Tensor, View
from pagedcl.lowering.trace import Trace

_ANY_TYPE = {
    "Add": "{0} + {1}",
    "Subtract": "{0} - {1}",
    "Multiply": "{0} * {1}",
    "Negative": "-{0}",
    "Abs": "{0} < 0 ? -{0} : {0}",
    "Sign": "({0} > 0) - ({0} < 0)",
    "Maximum": "{0} > {1} ? {0} : {1}",
    "Minimum": "{0} < {1} ? {0} : {1}",
    "Relu": "{0} < 0 ? 0 : {0}",
    "SquaredDifference": "({0} - {1}) * ({0} - {1})",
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
    "HSigmoid": "clamp({0} + 3, 0.0f, 6.0f) / 6",
    "HSwish": "{0} * clamp({0} + 3, 0.0f, 6.0f) / 6",
    "IsNaN": "isnan({0})",
    "IsFinite": "isfinite({0})",
}
# For floats, and for integers. An integer division by zero would crash a CPU runtime.
_BY_TYPE = {
    "Floor": ("floor({0})", "{0}"),
    "Ceiling": ("ceil({0})", "{0}"),
    "Mod": ("fmod({0}, {1})", "{1} ? {0} % {1} : 0"),
    "FloorMod": ("{0} - {1} * floor({0} / {1})", "{1} ? ({0} % {1} + {1}) % {1} : 0"),
}
_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt({0})",
    -0.5: "1 / sqrt({0})",
    -1: "1 / {0}",
}
_GELU = {
    "erf": "0.5f * {0} * (1 + erf({0} * M_SQRT1_2_F))",
    "tanh": "0.5f * {0} * (1 + tanh(0.7978845608f * ({0} + 0.044715f * {0} * {0} * {0})))",
}


def apply(trace: Trace, dtype: str, template: str, *operands: Tensor) -> Tensor:
    """The template of the operands' elements, broadcast together."""
    shape = movement.broadcast_shapes(*(operand.shape for operand in operands))
    expanded = [expand(trace, operand, shape) for operand in operands]

    def read(kernel: Kernel, index: Index) -> Code:
        return kernel.let(C_TYPES[dtype], template, *(kernel.read(each, index) for each in expanded))

    return Computed(shape, dtype, read, *expanded)


def expand(trace: Trace, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast x, without computing a row's statistics again for each copy of the row."""
    padded = (1,) * (len(shape) - x.rank) + x.shape
    repeats_rows = any(
        is_fixed(a, 1) and not is_fixed(b, 1) for a, b in zip(padded[:-1], shape, strict=False)
    )
    return movement.broadcast(trace.store(x) if x.has_statistic and repeats_rows else x, shape)


def filled(value: float, dtype: str = "f32", shape: Sequence[int] = ()) -> Tensor:
    return Computed(shape, dtype, lambda kernel, index: kernel.scalar(dtype, value))


def _broadcasts_like_numpy(op: ov.Node) -> bool:
    return str(op.get_attributes().get("auto_broadcast")).lower() != "pdpd"


@lowers(*_ANY_TYPE, accepts=_broadcasts_like_numpy)
def any_type(trace: Trace, node: Node, *operands: Tensor) -> Tensor:
    return apply(trace, node.dtype, _ANY_TYPE[node.type], *operands)


@lowers(*_FLOAT_ONLY, accepts=lambda op: op.get_input_element_type(0).is_real())
def float_only(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, _FLOAT_ONLY[node.type], x)


@lowers(*_BY_TYPE, accepts=_broadcasts_like_numpy)
def by_type(trace: Trace, node: Node, *operands: Tensor) -> Tensor:
    return apply(trace, node.dtype, _BY_TYPE[node.type][not is_float(node.dtype)], *operands)


@lowers("Divide", accepts=_broadcasts_like_numpy)
def divide(trace: Trace, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if is_float(node.dtype):
        return apply(trace, node.dtype, "{0} / {1}", x, y)
    floor = " - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0))" if node.attributes["m_pythondiv"] else ""
    return apply(trace, node.dtype, "{1} ? {0} / {1}" + floor + " : 0", x, y)


@lowers("Power", accepts=_broadcasts_like_numpy)
def power(trace: Trace, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if not is_float(node.dtype):
        return apply(trace, node.dtype, "rint(pow((float){0}, (float){1}))", x, y)
    exponent = float(y.array.item()) if isinstance(y, Known) and y.constant and y.size == 1 else 0
    return apply(trace, node.dtype, _POWERS.get(exponent, "pow({0}, {1})"), x, y)


@lowers("BitwiseNot")
def bitwise_not(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, "!{0}" if node.dtype == "boolean" else "~{0}", x)


@lowers("Convert", "ConvertLike", moves=[0])
def convert(trace: Trace, node: Node, x: Tensor, like: Tensor | None = None) -> Tensor:
    if node.dtype == x.dtype:
        return x
    if node.dtype == "boolean":
        template = "{0} != 0"
    elif is_float(x.dtype) and not is_float(node.dtype):
        template = f"convert_{C_TYPES[node.dtype]}_sat({{0}})"
    elif is_float(x.dtype) and node.dtype in ("f16", "bf16"):
        template = f"WIDEN({node.dtype}, NARROW({node.dtype}, {{0}}))"
    elif is_float(x.dtype) and isinstance(x, View):  # reading it widens it anyway
        return View(x.storage, x.shape, node.dtype, x.strides, x.offset, x.constant)
    else:
        template = "{0}"
    return apply(trace, node.dtype, template, x)


@lowers("Clamp")
def clamp(trace: Trace, node: Node, x: Tensor) -> Tensor:
    largest = 3.4028234e38  # the bounds are doubles
    low, high = (filled(max(-largest, min(node.attributes[name], largest))) for name in ("min", "max"))
    ctype = C_TYPES[node.dtype]
    if is_float(node.dtype):
        return apply(trace, node.dtype, "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}", x, low, high)
    template = f"clamp({{0}}, convert_{ctype}_sat_rtp({{1}}), convert_{ctype}_sat_rtn({{2}}))"
    return apply(trace, node.dtype, template, x, low, high)


@lowers("Round")
def round_to_integer(trace: Trace, node: Node, x: Tensor) -> Tensor:
    function = "rint" if node.attributes["mode"].lower() == "half_to_even" else "round"
    return apply(trace, node.dtype, function + "({0})", x) if is_float(x.dtype) else x


@lowers("Gelu")
def gelu(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, _GELU[node.attributes.get("approximation_mode", "erf").lower()], x)


@lowers("Swish")
def swish(trace: Trace, node: Node, x: Tensor, beta: Tensor | None = None) -> Tensor:
    return apply(trace, node.dtype, "{0} / (1 + exp(-{0} * {1}))", x, beta or filled(1))


@lowers("Elu")
def elu(trace: Trace, node: Node, x: Tensor) -> Tensor:
    return apply(trace, node.dtype, "{0} < 0 ? {1} * expm1({0}) : {0}", x, filled(node.attributes["alpha"]))


@lowers("PRelu")
def prelu(trace: Trace, node: Node, x: Tensor, slope: Tensor) -> Tensor:
    if slope.rank == 1 and x.rank > 2 and slope.shape[0] == x.shape[1]:  # one slope a channel
        slope = movement.reshape(slope, (*slope.shape, *[1] * (x.rank - 2)))
    return apply(trace, node.dtype, "{0} < 0 ? {0} * {1} : {0}", x, slope)


@lowers("IsInf")
def is_infinite(trace: Trace, node: Node, x: Tensor) -> Tensor:
    positive, negative = (int(node.attributes[name]) for name in ("detect_positive", "detect_negative"))
    return apply(trace, node.dtype, f"isinf({{0}}) && ({{0}} > 0 ? {positive} : {negative})", x)
