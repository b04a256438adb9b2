"""GEMV and GEMM against float64."""

import itertools
from dataclasses import asdict, replace

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.checks.layer import RandomLayer
from pagedcl.cl_kernels.checks.reference import ACTIVATIONS, TOLERANCE, random_matrix
from pagedcl.cl_kernels.device.tuned import with_fields
from pagedcl.cl_kernels.launch import Rows, replay
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.linear.hopper.tiling import HopperTiling, tilings_for
from pagedcl.cl_kernels.linear.tiling import GemmTiling, GemvTiling, LinearProblem
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.weight import Weight
from tests.single_layer.attention_reference import BACKENDS, assert_rows_close, each_backend

MMA = "mma" if "mma" in BACKENDS else "mma-emulated" if "mma-emulated" in BACKENDS else None


def check_linear(row_counts, inputs, stacked, kind="f16", dtype="f16", backend=None, **options):
    layer = RandomLayer(pagedcl.get_device(backend=backend), inputs, stacked, kind, dtype, **options)
    for rows in row_counts:
        result, exact = layer.run(rows)
        assert_rows_close(result[:rows], exact, TOLERANCE[dtype])
        assert np.isnan(result[rows]).all()
    return layer.linear


@each_backend
def test_gemm_on_each_back_end(backend):
    check_linear([9, 150], 336, [200], backend=backend)


@pytest.mark.parametrize(("kind", "inputs", "groups"), [("u4", 1248, 13), ("i8", 70, 1)])
def test_gemv_multiplies_codes_on_matrix_units(kind, inputs, groups):
    check_linear([1, 3], inputs, [24, 13], kind, groups=groups, backend=MMA)


def check_rows_of_any_magnitude(device, weight, exact_weights, rows):
    x = (
        np.random.default_rng(0).standard_normal((rows, weight.inputs))
        * np.geomspace(1e-20, 1e20, rows)[:, None]
    )
    linear, x = Linear(device, [weight], "f16"), x.astype(np.float32)
    out = Rows(device.allocate(4 * rows * weight.outputs), "f32", weight.outputs)
    scratch = device.allocate(linear.scratch_bytes(rows))
    replay(device.queue, linear.bind(rows, Rows(device.upload(x), "f32", weight.inputs), out, scratch))
    result, exact = device.download(out.buffer, (rows, weight.outputs), np.float32), x @ exact_weights.T
    lengths = np.linalg.norm(exact, axis=1, keepdims=True)
    assert_rows_close(result / lengths, exact / lengths, TOLERANCE["f16"])


def test_the_matrix_units_gemv_scales_each_row_into_f16():
    weights = random_matrix(np.random.default_rng(0), 16, 64, "u4", 2)
    check_rows_of_any_magnitude(pagedcl.get_device(backend=MMA), *weights, rows=2)


def test_rows_keep_their_factors_when_a_product_is_cut_into_launches(device, monkeypatch):
    monkeypatch.setattr("pagedcl.cl_kernels.linear.linear.rows_per_launch", lambda *arguments: 8)
    check_rows_of_any_magnitude(device, *random_matrix(np.random.default_rng(0), 16, 64, "bf16", 1), rows=21)


@each_backend
def test_gemv_and_gemm_dequantise_on_each_back_end(backend):
    check_linear([2, 7], 288, [40, 40], "u4", groups=3, fused=True, gate="silu", backend=backend)


@pytest.mark.parametrize(
    ("kind", "dtype", "groups"),
    [("f32", "f32", 1), ("bf16", "f32", 1), ("bf16", "f16", 1), ("bf16", "bf16", 1), ("u8", "f32", 1),
     ("i8", "f16", 4), ("i4", "f16", 12), ("u4", "f32", 3)],
)  # fmt: skip
def test_weights_stay_compressed(kind, dtype, groups):
    linear = check_linear([1, 6], 192, [64, 32], kind, dtype, groups=groups)
    assert linear.nbytes <= 96 * (192 * int(kind.lstrip("bfiu")) // 8 + 8 * groups)


def test_groups_that_are_not_whole_tiles():
    check_linear([1, 6], 192, [96], "u4", "f32", groups=8)


@pytest.mark.parametrize("gate", ACTIVATIONS)
def test_norm_bias_gate_and_residual(gate):
    check_linear([3], 128, [48], dtype="f32", fused=True, gate=gate)


def test_sizes_that_divide_by_nothing():
    check_linear([2, 5], 37, [13, 13], "f32", "f32", fused=True, gate="relu")


@pytest.mark.parametrize(
    ("stacked", "options"),
    [([200], {}), ([40, 96, 104], {"kind": "u4", "groups": 3, "fused": True, "gate": "silu"})],
)
def test_a_weight_above_the_largest_buffer_is_cut_into_slabs(device, monkeypatch, stacked, options):
    monkeypatch.setattr(device, "caps", replace(device.caps, max_buffer=21_000))
    assert check_linear([1, 7], 288, stacked, **options).nbytes > 30_000


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["f16", "u8", "u4"])
def test_sizes_of_a_real_model(kind):
    check_linear([1, 4, 16, 64, 136, 1000], 2048, [4096, 4096], kind, groups=16, fused=True, gate="silu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "groups"), [("bf16", "bf16", 1), ("u4", "f16", 11), ("e2m1", "f16", 33)]
)
def test_sizes_that_fill_no_block(kind, dtype, groups):
    """On Hopper, few rows split the depth among work-groups, and many make them take several blocks."""
    rows = [3, 3, 45, 90, 150, 180, 1300]
    check_linear(rows, 1056, [1400, 1801], kind, dtype, groups=groups, fused=True)


@pytest.mark.parametrize("name", ["f16", "u4", "table4", "e4m3"])
def test_every_tiling_on_hopper_has_a_ring_and_room_for_its_parts(name):
    caps = replace(TARGETS["xe2"], compute_units=132, local_memory=227 << 10, extensions=frozenset())
    for rows, inputs, stacked in itertools.product([3, 64, 2000], [40, 1056, 14336], [8, 4096, 150_000]):
        problem = LinearProblem(PieceFormat(name, "f16"), 16, inputs, stacked, False, rows)
        for tiling in tilings_for(caps, problem):
            assert tiling.defines(caps, problem)["RING"] >= 2
            assert tiling.parts == 1 or tiling.parts * tiling.blocks(problem) <= caps.cores
            assert (tiling.parts - 1) * tiling.stage_depth < inputs


def test_a_tiling_that_was_tuned_for_an_earlier_kernel_is_passed_over_on_hopper():
    built_in = HopperTiling(16, 256, 4)
    for stored in (asdict(GemvTiling(4, 256, 2, 4)), asdict(GemmTiling(16, 8)) | {"asynchronous": True}):
        assert with_fields(built_in, stored) == built_in


def test_matrices_must_agree(device):
    with pytest.raises(pagedcl.Error, match="cannot be stacked"):
        Linear(
            device, [Weight(np.ones((4, 8), np.float32)), Weight(np.ones((4, 9), np.float32))], dtype="f32"
        )
