"""Descriptions of weights: stacks of experts."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pagedcl.transformations import describe_weight

RNG = np.random.default_rng(0)


def stored(values, element, transposed):
    """A constant whose axis 1 is the outputs, or whose last axis is."""
    values = np.moveaxis(values, 1, -1) if transposed else values
    constant = ov.op.Constant(getattr(ov.Type, element), ov.Shape(values.shape), values.ravel().tolist())
    return ops.convert(constant, "f16")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("element", "groups"), [("u4", (2,)), ("u4", ()), ("u8", (2,)), ("u8", ())])
def test_a_compressed_stack_is_described(element, groups, transposed):
    codes = RNG.integers(0, 16, (3, 6, 16)).reshape(3, 6, *groups, -1)
    zero_points = RNG.integers(0, 16, (3, 6, *groups, 1))
    scales = RNG.standard_normal(zero_points.shape).astype(np.float16)
    shifted = ops.subtract(stored(codes, element, transposed), stored(zero_points, element, transposed))
    stack = ops.multiply(shifted, stored(scales, "f16", transposed))
    if groups:
        stack = ops.reshape(stack, np.array([3, 16, 6] if transposed else [3, 6, 16]), False)
    expected = ((codes - zero_points) * scales.astype(float)).reshape(3, 6, 16)

    assert describe_weight(stack.output(0), transposed) is None
    weight = describe_weight(stack.output(0), transposed, stacked=True)
    assert weight.code_type == element
    np.testing.assert_array_equal(weight.floats(), expected)
    np.testing.assert_array_equal(weight.expert(2).select(slice(1, None, 2)).floats(), expected[2, 1::2])
    assert np.shares_memory(weight.expert(2).values, weight.values)


def test_only_a_stacks_last_axes_may_be_transposed():
    values = RNG.standard_normal((4, 4, 4)).astype(np.float32)

    def described(order):
        return describe_weight(ops.transpose(ops.constant(values), np.array(order)).output(0), stacked=True)

    np.testing.assert_array_equal(described([0, 2, 1]).floats(), values.swapaxes(1, 2))
    assert described([2, 1, 0]) is None
