"""Single inputs at the edge of an op's specification: each has the right answer, or is refused by name."""

import numpy as np
import openvino as ov
import openvino.opset16 as ops
import pytest

import pagedcl
from tests.oracle import on_cpu, on_device
from tests.single_layer.ops.harness import Op, constant, on_host, parameters_for

NAN = np.nan


def model_of(build, *inputs):
    parameters = [ops.parameter([-1] * x.ndim, x.dtype) for x in inputs]
    return ov.Model(build(*parameters).outputs(), parameters)


def run(build, *inputs, **config):
    return [
        each.tolist()
        for each in on_device(model_of(build, *inputs), **config)(dict(enumerate(inputs))).to_tuple()
    ]


def run_folded(build, *inputs):
    return run(lambda: build(*map(constant, inputs)))


@pytest.mark.parametrize("run", [run, run_folded])
def test_the_mean_of_bytes_does_not_overflow(run):
    assert run(lambda x: ops.reduce_mean(x, 0), np.uint8([200, 200])) == [200]


@pytest.mark.parametrize("run", [run, run_folded])
@pytest.mark.parametrize(("k", "values", "positions"), [(1, [3], [0]), (2, [3, 2], [0, 3])])
def test_top_k_keeps_the_maximum_beside_a_nan(k, values, positions, run):
    assert run(lambda x: ops.topk(x, k, 0, "max", "value"), np.float32([3, NAN, 1, 2])) == [values, positions]


@pytest.mark.parametrize(("as_inputs", "length"), [(True, 3), (False, 4)])
def test_a_range_of_tenths_is_as_long_as_the_cpu_plugins(as_inputs, length):
    bounds = [np.array(each, np.float32) for each in (0, 0.3, 0.1)]
    inputs = bounds if as_inputs else []
    model = model_of(lambda *given: ops.range(*(given or bounds), "f32"), *inputs)
    expected = on_cpu(model)(inputs)[0]
    assert len(expected) == length
    np.testing.assert_allclose(on_device(model)(inputs or None)[0], expected, rtol=1e-6)


def test_a_quotient_that_is_whole_is_exact():
    y, whole = (each.ravel() for each in np.meshgrid(*[np.arange(1, 200, dtype=np.float32)] * 2))
    assert run(ops.divide, whole * y, y) == [whole.tolist()]


@pytest.mark.parametrize("through", ["i32", "boolean"])
def test_f16_precision_does_not_round_a_value_before_it_is_made_an_integer(through):
    def build(x):
        shared = ops.abs(x)
        products = [
            ops.matmul(each, np.eye(16, dtype=np.float32), False, False) for each in (shared, whole(shared))
        ]
        return ops.concat(products, 0)

    def whole(x):
        return ops.convert(ops.convert(x, through), "f32")

    x = np.float32([[2.9999, 1e-10] * 8])
    [[_, integers]] = run(build, x, precision="f16")
    assert integers[:2] == {"i32": [2, 0], "boolean": [1, 1]}[through]


VECTOR, ONE = np.float32([1, 2, 3]), np.float32([9])
LOOKUPS = {
    "GatherElements": lambda x, at: ops.gather_elements(x, at, 0),
    "GatherND": lambda x, at: ops.gather_nd(x, ops.unsqueeze(at, 1)),
    "ScatterUpdate": lambda x, at: ops.scatter_update(x, at, ONE, 0),
    "ScatterNDUpdate": lambda x, at: ops.scatter_nd_update(x, ops.unsqueeze(at, 1), ONE),
    "ScatterElementsUpdate": lambda x, at: ops.scatter_elements_update(x, at, ONE, 0),
}


@pytest.mark.parametrize("profiling", [False, True])
@pytest.mark.parametrize("kind", LOOKUPS)
def test_a_position_outside_the_tensor_is_refused_at_every_run(kind, profiling):
    compiled = on_device(model_of(LOOKUPS[kind], VECTOR, np.int64([0])), PERF_COUNT=profiling)
    for outside in (3, -4, 2**32, -(2**63)):
        inside = compiled([VECTOR, np.int64([-3])])[0]
        assert inside.tolist() == ([1] if kind.startswith("Gather") else [9, 2, 3])
        with pytest.raises(pagedcl.InputError, match=f"{kind}.*outside the size 3"):
            compiled([VECTOR, np.int64([outside])])


@pytest.mark.parametrize("kind", LOOKUPS)
def test_a_constant_position_outside_the_tensor_is_refused(kind):
    with pytest.raises(pagedcl.InputError, match=f"{kind}.*outside the size 3"):
        run_folded(LOOKUPS[kind], VECTOR, np.int64([2**20]))


def integers(*values):
    return [np.array(each, np.int64) for each in values]


MATRIX = np.ones((2, 3), np.float32)
INVALID = [
    ("Add-1", {}, [MATRIX, VECTOR[:2]]),
    ("PRelu-1", {}, [ONE, VECTOR]),
    ("ReduceSum-1", {}, [MATRIX, *integers([2])]),
    ("ReduceMax-1", {}, [MATRIX, *integers([-3])]),
    ("CumSum-3", {}, [MATRIX, *integers(2)]),
    ("TopK-11", {"axis": 0, "mode": "max", "sort": "value"}, [MATRIX, *integers(-1)]),
    ("MatMul-1", {}, [MATRIX, MATRIX]),
    ("Reshape-1", {"special_zero": False}, [MATRIX, *integers([4, -1])]),
    ("Reshape-1", {"special_zero": False}, [MATRIX, *integers([-2, -3])]),
    ("Squeeze-1", {}, [MATRIX, *integers([2])]),
    ("Unsqueeze-1", {}, [MATRIX, *integers([3])]),
    ("Transpose-1", {}, [MATRIX, *integers([0, 0])]),
    ("Transpose-1", {}, [MATRIX, *integers([0, 2])]),
    ("Broadcast-3", {"mode": "numpy"}, [MATRIX, *integers([4, 3])]),
    ("Broadcast-3", {"mode": "numpy"}, [ONE, *integers([-1])]),
    ("Broadcast-3", {"mode": "explicit"}, [MATRIX, *integers([3, 2], [1, 0])]),
    ("Slice-8", {}, [MATRIX, *integers([0], [1], [0])]),
    ("Slice-8", {}, [MATRIX, *integers([0], [1, 1], [1])]),
    ("Slice-8", {}, [MATRIX, *integers([0], [1], [1], [2])]),
    ("StridedSlice-1", {}, [VECTOR, *integers([0, 0], [1, 1], [1, 1])]),
    (
        "StridedSlice-1",
        {"shrink_axis_mask": [1], "begin_mask": [0], "end_mask": [0]},
        [VECTOR, *integers([3], [4], [1])],
    ),
    ("Split-1", {"num_splits": 2}, [MATRIX, *integers(1)]),
    ("VariadicSplit-1", {}, [MATRIX, *integers(1, [2, 2])]),
    ("Concat-1", {"axis": 0}, [MATRIX, MATRIX.T.copy()]),
    ("Pad-12", {"pad_mode": "constant"}, [VECTOR, *integers([-2], [-2])]),
    ("Pad-12", {"pad_mode": "constant"}, [MATRIX, *integers([1], [1])]),
    ("Range-1", {}, integers(0, 5, 0)),
    ("Range-1", {}, [np.array(each, np.float32) for each in (0, NAN, 1)]),
    ("Range-1", {}, [np.array(each, np.float32) for each in (0, 3e38, 1e-9)]),
    ("Gather-8", {}, [MATRIX, *integers([0], 2)]),
    ("Gather-8", {"batch_dims": 1}, [MATRIX, *integers([[0], [0]], 0)]),
    ("GatherElements-6", {"axis": 0}, [MATRIX, *integers([[0, 0, 0, 0]])]),
    ("GatherND-8", {}, [MATRIX, *integers([[0, 0, 0]])]),
    ("OneHot-1", {"axis": 0}, integers([0], -1, 1, 0)),
    ("ScatterUpdate-3", {}, [VECTOR, *integers([0, 1]), ONE, *integers(0)]),
    ("ScatterUpdate-3", {}, [VECTOR, *integers([0]), ONE, *integers(1)]),
    ("ScatterNDUpdate-4", {}, [MATRIX, *integers([[0], [1]]), MATRIX.T.copy()]),
    ("ScatterNDUpdate-4", {}, [VECTOR, *integers([[0, 0]]), VECTOR[:2]]),
    ("ScatterElementsUpdate-3", {}, [VECTOR, *integers([0, 1]), ONE, *integers(0)]),
]


@pytest.mark.parametrize(("name", "attributes", "inputs"), INVALID, ids=[each[0] for each in INVALID])
def test_arguments_that_do_not_fit_are_refused(name, attributes, inputs):
    op = Op(name, None, attributes=attributes)
    parameters = parameters_for(op, inputs)
    with pytest.raises(pagedcl.InputError, match=name.split("-")[0]):
        on_device(ov.Model(op.node(parameters).outputs(), parameters))(inputs)
    assert on_host(op, inputs)(inputs) is None


def test_an_axis_that_cannot_be_squeezed_is_refused_if_the_model_counts_on_it():
    with pytest.raises(pagedcl.InputError, match="Squeeze"):
        run(lambda x: ov.opset1.squeeze(x, [0]), MATRIX)


def test_an_f64_constant_beyond_f32_is_refused_unless_it_is_the_limit():
    with pytest.raises(pagedcl.Error, match="f64"):
        run(lambda x: x / constant(np.array(1e300)), np.float64([1e30]))
    lowest = constant(np.array(np.finfo(np.float64).min))
    assert run(lambda x: ops.softmax(x + lowest, 0), np.float64([1, 1])) == [[0.5, 0.5]]


WITHOUT_A_LOWERING = {
    "Sqrt": (ops.sqrt, np.int32([4, 9])),
    "Elu": (lambda x: ops.elu(x, 2.0), np.int32([-3, 2])),
    "Softmax": (lambda x: ops.softmax(x, 0), np.int32([-30, 2])),
    "Add": (lambda x: ops.add(x, x, "pdpd"), MATRIX),
    "GatherND": (lambda x: ov.opset5.gather_nd(x, [[1], [0]], 1), MATRIX),
    "MVN": (lambda x: ov.opset2.mvn(x, True, True, 1e-3), np.float32([[[[1, 2, 4]]]])),
    "ScatterNDUpdate": (lambda x: ops.scatter_nd_update(x, [[0]], ONE, "sum"), VECTOR),
    "ScatterElementsUpdate": (lambda x: ops.scatter_elements_update(x, [0], ONE, 0, "mean"), VECTOR),
}


@pytest.mark.parametrize("kind", WITHOUT_A_LOWERING)
def test_a_variant_without_a_lowering_goes_to_the_cpu_plugin(kind):
    build, x = WITHOUT_A_LOWERING[kind]
    with pytest.warns(UserWarning, match=kind):
        assert run(build, x, OCL_CPU_FALLBACK=True) == [on_cpu(model_of(build, x))([x])[0].tolist()]


@pytest.mark.filterwarnings("ignore:OpenVINO's CPU plugin")
def test_the_cpu_plugin_is_not_given_integers_that_it_would_cut_short():
    wide = np.int64([[2**40, 1]])
    with pytest.raises(pagedcl.InputError, match=f"ReverseSequence.*{2**40}"):
        run(lambda x: ops.reverse_sequence(x, [2], 0, 1), wide, OCL_CPU_FALLBACK=True)
    with pytest.raises(pagedcl.ModelError, match=f"ReverseSequence.*{2**40}"):
        run(lambda lengths: ops.reverse_sequence(wide, lengths, 0, 1), np.array([2]), OCL_CPU_FALLBACK=True)
