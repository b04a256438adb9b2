"""Chains of small ops against OpenVINO's CPU plugin, with one set of kernels for every length.

ops/ holds each op alone to its specification.
"""

import copy
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset15 as op
import pytest

from pagedcl.api.compiled_model import CompiledModel
from pagedcl.config import Config
from tests.oracle import on_cpu, on_device


def ints(*values):
    return op.constant(np.array(values, np.int64))


def number(value, dtype=np.float32):
    return op.constant(np.array(value, dtype))


def size(x, axis):
    return op.gather(op.shape_of(x), ints(axis), number(0, np.int64))


def joined(*nodes):
    """Many results as one output, which takes only one kernel."""
    return op.concat([op.convert(node, "f32") for node in nodes], -1)


def binary(*names):
    return lambda x, i: joined(*(getattr(op, name)(x, op.reduce_max(x, ints(1), True)) for name in names))


def reductions(axes, keep):
    names = ["sum", "mean", "prod", "max", "min", "l1", "l2"]
    return lambda x, i: joined(*(getattr(op, f"reduce_{name}")(x, ints(*axes), keep) for name in names))


def logic(x, i):
    a, b = op.greater(x, number(0)), op.less(i, number(1, np.int64))
    pairs = [op.logical_and, op.logical_or, op.logical_xor, op.bitwise_and]
    return joined(
        *(each(a, b) for each in pairs), op.bitwise_not(a), op.logical_not(b), op.select(a, x, op.negative(x))
    )


def causal_mask(x, i):
    steps = op.range(number(0, np.int64), op.squeeze(size(x, 1), ints(0)), number(1, np.int64), "i64")
    return op.select(op.less_equal(steps, op.unsqueeze(steps, ints(1))), number(0), number(-65504))


def compressed_table(element):
    def build(x, i):
        codes = np.random.default_rng(1).integers(0, 256, 6 * 64 * element.bitwidth // 8, np.uint8)
        table = ov.Tensor(element, [6, 2, 32])
        table.data.view(np.uint8).ravel()[:] = codes
        scales = number(np.linspace(0.5, 2, 12).reshape(6, 2, 1))
        weights = (op.convert(ov.op.Constant(table), "f32") - number(3)) * scales
        return op.gather(op.reshape(weights, ints(6, 64), False), op.abs(i), ints(0))

    return build


def strided_slice(x, i):
    """x[0, ..., None, 1::2]"""
    masks = {
        "shrink_axis": [1, 0, 0, 0],
        "ellipsis": [0, 1, 0, 0],
        "new_axis": [0, 0, 1, 0],
        "end": [0, 0, 0, 1],
    }
    masks = {f"{name}_mask": bits for name, bits in masks.items()}
    return op.strided_slice(x, ints(0, 0, 0, 1), ints(1, 0, 0, 0), ints(1, 1, 1, 2), [0] * 4, **masks)


def top(k, mode):
    return lambda x, i: joined(*op.topk(x, number(k, np.int64), -1, mode, "value").outputs())


def scatter_elements(reduction, **options):
    def build(x, i):
        corner = [op.slice(each, ints(0, 0), ints(1, 4), ints(1, 1), ints(1, 2)) for each in (i, op.exp(x))]
        return op.scatter_elements_update(x, *corner, ints(2), reduction, **options)

    return build


# Each case takes x (f32) and i (i64, from -5 to 5), both [batch, length, 6].
ELEMENTWISE = {
    "arithmetic": binary("add", "subtract", "multiply", "divide", "minimum", "squared_difference"),
    "logic": logic,
    "conversions": lambda x, i: joined(op.convert(x * number(9), "i32"), op.convert(i, "boolean")),
    "range": causal_mask,
}
MOVEMENT = {
    "transpose then reshape": lambda x, i: op.reshape(op.transpose(x, ints(1, 2, 0)), ints(0, 2, -1), True),
    "reshape an expression": lambda x, i: op.transpose(
        op.reshape(op.negative(x), ints(-1, 3, 2), False), ints(2, 0, 1)
    ),
    "squeeze": lambda x, i: op.squeeze(op.unsqueeze(x, ints(0, -1)), ints(0)),
    "slice": lambda x, i: op.slice(x, ints(-3, -1), ints(2**63 - 1, -100), ints(1, -2), ints(1, 2)),
    "strided slice": strided_slice,
    "split": lambda x, i: joined(*op.variadic_split(op.exp(x), ints(2), ints(1, -1, 2)).outputs()[::-1]),
    "concat of lengths": lambda x, i: op.concat(
        [op.slice(x, ints(1), ints(99), ints(1), ints(1)), op.negative(x)], 1
    ),
    "concat of many": lambda x, i: op.concat([x * number(k) for k in range(40)], 0),
    "broadcast": lambda x, i: op.broadcast(
        op.unsqueeze(x, ints(1)),
        op.concat([ints(1, 3), size(x, 1), ints(1)], 0),
        broadcast_spec="BIDIRECTIONAL",
    ),
    "tile": lambda x, i: op.tile(x, ints(2, 1, 2, 3)),
    "pad": lambda x, i: op.pad(x, ints(0, 2, -1), ints(1, 0, 2), "constant", number(7)),
}
INDEXING = {
    "gather": lambda x, i: op.gather(x, i, ints(2), batch_dims=2),
    "gather outside": lambda x, i: op.gather(x, op.reshape(i + i, ints(-1), False), ints(2)),
    "gather elements": lambda x, i: op.gather_elements(x, op.abs(i), 2),
    "gather nd": lambda x, i: op.gather_nd(x, op.unsqueeze(op.abs(i), ints(-1)), 2),
    "one hot": lambda x, i: op.one_hot(op.abs(i), number(4, np.int64), number(2), number(-1), 1),
    "scatter": lambda x, i: op.scatter_update(x, ints(4, 0, 3, 1, 5, 2), op.negative(x), ints(2)),
    "scatter nd": lambda x, i: op.scatter_nd_update(
        x, number([[0, 0, 4], [0, 0, 1]], np.int64), number([8, 9])
    ),
    "scatter elements": scatter_elements("none"),
    "scatter sum": scatter_elements("sum"),
    "scatter max": scatter_elements("max", use_init_val=False),
    "u4 table": compressed_table(ov.Type.u4),
    "i4 table": compressed_table(ov.Type.i4),
    "nf4 table": compressed_table(ov.Type.nf4),
    "f8 table": compressed_table(ov.Type.f8e4m3),
    "i8 table": compressed_table(ov.Type.i8),
}
BY_ROWS = {
    "reduce rows": reductions([-1], True),
    "reduce two axes": lambda x, i: op.reduce_sum(x, ints(1, 2), False),
    "reduce to a scalar": lambda x, i: op.exp(op.reduce_mean(x, ints(0, 1, 2), False)),
    "any and all": lambda x, i: joined(
        *(each(op.greater(x, number(-1)), ints(2)) for each in (op.reduce_logical_and, op.reduce_logical_or))
    ),
    "softmax": lambda x, i: op.softmax(op.transpose(x, ints(0, 2, 1)), -1),
    "layer norm": lambda x, i: op.mvn(x, ints(-1), True, 1e-5, "inside_sqrt") * number(np.arange(6)) + x,
    "statistic of another row": lambda x, i: op.transpose(op.softmax(x, 2), ints(0, 2, 1)),
    "l2": lambda x, i: op.normalize_l2(x, ints(2), 1e-6, "max"),
    "argmin": top(1, "min"),
}
SERIAL = {
    "reduce columns": reductions([1], False),
    "log softmax": lambda x, i: op.log_softmax(x, 1),
    "cumsum": lambda x, i: joined(
        op.cum_sum(i, number(1, np.int64)), op.cum_sum(x, number(1, np.int64), True, True)
    ),
    "non-zero": lambda x, i: op.non_zero(op.relu(x - number(1))),
    "top 3": top(3, "max"),
    "einsum": lambda x, i: op.einsum([x, op.exp(x)], "blk,bmk->mbl"),
    "matmul": lambda x, i: op.matmul(x, op.exp(x), False, True),
    "matmul of a vector": lambda x, i: op.matmul(x, op.reduce_sum(x, ints(0, 1)), False, False),
    "stack of weights": lambda x, i: op.matmul(
        op.unsqueeze(x, ints(1)), number(np.linspace(-1, 1, 90).reshape(3, 6, 5)), False, False
    ),
}
CASES = ELEMENTWISE | MOVEMENT | INDEXING | BY_ROWS | SERIAL


def model_of(build):
    x, i = op.parameter([-1, -1, 6], np.float32), op.parameter([-1, -1, 6], np.int64)
    return ov.Model([build(x, i)], [x, i])


def inputs_of(batch, length):
    random = np.random.default_rng(length)
    return [
        random.normal(size=(batch, length, 6)).astype(np.float32),
        random.integers(-5, 6, (batch, length, 6)),
    ]


def check(compiled, model, device):
    reference, programs = on_cpu(model), set()
    for batch, length in [(2, 5), (1, 1), (3, 300), (2, 5)]:
        inputs = inputs_of(batch, length)
        np.testing.assert_allclose(compiled(inputs)[0], reference(inputs)[0], rtol=2e-4, atol=2e-5)
        programs.add(len(device.programs))
    assert len(programs) == 1, "a kernel was compiled because a length changed"


@pytest.mark.parametrize("name", CASES)
def test_op_matches_the_cpu_plugin(name, device):
    model = model_of(CASES[name])
    check(on_device(model), model, device)


@pytest.mark.parametrize("name", BY_ROWS)
def test_a_work_group_can_share_a_row_as_on_a_gpu(name, device):
    like_a_gpu = copy.copy(device)
    like_a_gpu.caps = replace(device.caps, is_gpu=True)
    model = model_of(BY_ROWS[name])
    check(CompiledModel(model, like_a_gpu, Config(precision="f32", cpu_fallback=False)), model, device)


def test_a_length_of_one_broadcasts_without_a_new_kernel(device):
    a, b = op.parameter([-1, 4], np.float32), op.parameter([-1, 4], np.float32)
    compiled, programs = on_device(ov.Model([op.exp(a) - b], [a, b])), set()
    for rows in [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1)]:
        x, y = (np.arange(4 * count, dtype=np.float32).reshape(count, 4) / 8 for count in rows)
        np.testing.assert_allclose(compiled([x, y])[0], np.exp(x) - y, rtol=1e-5)
        programs.add(len(device.programs))
    assert len(programs) == 1


@pytest.mark.parametrize("name", ["layer norm", "softmax", "transpose then reshape", "u4 table"])
def test_a_chain_of_small_ops_is_one_launch(name):
    request = on_device(model_of(CASES[name]), PERF_COUNT=True).create_infer_request()
    request.infer(inputs_of(2, 5))
    assert [each.exec_type for each in request.profiling_info if each.exec_type != "undef"] == ["fused"]


@pytest.mark.parametrize("name", ["u4 table", "nf4 table"])
def test_a_compressed_table_stays_compressed(name):
    assert on_device(model_of(CASES[name])).executable.weight_bytes == 6 * 64 // 2


@pytest.mark.parametrize("element", [ov.Type.i4, ov.Type.f16])
def test_a_table_larger_than_a_buffer_is_cut_into_slabs(element, device, monkeypatch):
    table = ov.Tensor(element, [1000, 64])
    table.data.view(np.uint8)[...] = np.random.default_rng(0).integers(0, 64, table.data.view(np.uint8).shape)
    ids = op.parameter([-1], np.int64)
    model = ov.Model([op.gather(op.convert(ov.op.Constant(table), "f32"), ids, ints(0))], [ids])
    wanted = np.array([0, 383, 384, 767, 768, 999])
    expected = on_cpu(model)(wanted)[0]
    monkeypatch.setattr(device, "caps", replace(device.caps, max_buffer=12 * 1024))
    np.testing.assert_array_equal(on_device(model)(wanted)[0], expected)


def test_a_shape_may_depend_on_the_values_of_an_input():
    x, shape = op.parameter([-1], np.float32), op.parameter([2], np.int64)
    compiled = on_device(ov.Model([op.softmax(op.reshape(op.exp(x), shape + shape, False), 1)], [x, shape]))
    values = np.linspace(0, 1, 24, dtype=np.float32)
    for half in [(1, 6), (3, 2)]:
        weights = np.exp(np.exp(values)).reshape(2 * half[0], -1)
        np.testing.assert_allclose(
            compiled([values, half])[0], weights / weights.sum(1, keepdims=True), rtol=1e-5
        )
