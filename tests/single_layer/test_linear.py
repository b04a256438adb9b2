"""GEMV and GEMM against float64."""

import math

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels import Rows
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.launch import replay
from pagedcl.cl_kernels.linear import Linear, Matrix
from tests.single_layer.attention_reference import TOLERANCE, assert_rows_close, each_backend, random_tensor

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def random_matrix(rng, outputs, inputs, kind, groups):
    """A Matrix, and its weights in float64."""
    if kind in FLOAT_TYPES:
        values = (rng.standard_normal((inputs, outputs)) / inputs**0.5).astype(FLOAT_TYPES[kind]).T
        return Matrix(values), values.astype(np.float64)
    signed, bits = kind[0] == "i", int(kind[1])
    codes = rng.integers(0, 2**bits, (outputs, inputs)) - signed * 2 ** (bits - 1)
    scales = (rng.uniform(1, 4, (outputs, groups)) / 2**bits / inputs**0.5).astype(np.float16)
    zero_points = None if signed else rng.integers(0, 2**bits, (outputs, groups)).astype(np.float32)
    grouped = codes.reshape(outputs, groups, -1) - (0 if signed else zero_points[:, :, None])
    stored = (codes % 2**bits).astype(np.uint8)
    if bits == 4:
        stored = stored[:, 0::2] | stored[:, 1::2] << 4
    weights = (grouped * scales[:, :, None].astype(np.float64)).reshape(outputs, inputs)
    return Matrix(stored, bits, signed, scales, zero_points), weights


def check_linear(
    row_counts, inputs, stacked, kind="f16", dtype="f16", groups=1, fused=False, gate=None, backend=None
):
    rng, device = np.random.default_rng(0), pagedcl.get_device(backend=backend)
    matrices, weights = zip(
        *(random_matrix(rng, outputs, inputs, kind, groups) for outputs in stacked), strict=True
    )
    bias = rng.standard_normal(sum(stacked), np.float32) if fused else None
    norm = (rng.uniform(0.5, 2, inputs).astype(np.float32), 1e-2) if fused else None
    linear = Linear(device, matrices, dtype=dtype, bias=bias, norm=norm, gate=gate)
    outer_type = "f32" if fused else dtype
    for rows in row_counts:
        x = random_tensor(rng, (rows, inputs), outer_type)
        residual = random_tensor(rng, (rows, linear.outputs), outer_type)
        exact = x.astype(np.float64)
        if fused:
            exact = exact / np.sqrt((exact**2).mean(axis=1, keepdims=True) + norm[1]) * norm[0]
        exact = exact @ np.concatenate(weights).T + (bias if fused else 0)
        if gate:
            exact = ACTIVATIONS[gate](exact[:, : linear.outputs]) * exact[:, linear.outputs :]

        poison = np.full((rows + 1, linear.outputs), np.nan, residual.dtype)
        x_rows, out, added = (Rows(device.upload(t), outer_type, t.shape[1]) for t in (x, poison, residual))
        scratch = device.allocate(linear.scratch_bytes(rows))
        replay(device.queue, linear.bind(rows, x_rows, out, scratch, added if fused else None))
        result = device.download(out.buffer, poison.shape, poison.dtype).astype(np.float64)
        assert_rows_close(result[:rows], exact + (residual if fused else 0), TOLERANCE[dtype])
        assert np.isnan(result[rows]).all()
    return linear


@each_backend
def test_gemm_on_each_back_end(backend):
    check_linear([9, 150], 336, [200], backend=backend)


@each_backend
def test_gemm_dequantises_on_each_back_end(backend):
    check_linear([7], 288, [40, 40], "u4", groups=3, fused=True, gate="silu", backend=backend)


@pytest.mark.parametrize(
    ("kind", "dtype", "groups"),
    [("f32", "f32", 1), ("bf16", "f32", 1), ("bf16", "f16", 1), ("bf16", "bf16", 1), ("u8", "f32", 1),
     ("i8", "f16", 4), ("i4", "f16", 12), ("u4", "f32", 3)],
)  # fmt: skip
def test_weights_stay_compressed(kind, dtype, groups):
    linear = check_linear([1, 6], 192, [64, 32], kind, dtype, groups)
    assert linear.nbytes <= 96 * (192 * int(kind.lstrip("bfiu")) // 8 + 8 * groups)


def test_groups_that_are_not_whole_tiles():
    check_linear([1, 6], 192, [96], "u4", "f32", groups=8)


@pytest.mark.parametrize("gate", ACTIVATIONS)
def test_norm_bias_gate_and_residual(gate):
    check_linear([3], 128, [48], dtype="f32", fused=True, gate=gate)


def test_sizes_that_divide_by_nothing():
    check_linear([2, 5], 37, [13, 13], "f32", "f32", fused=True, gate="relu")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["f16", "u8", "u4"])
def test_sizes_of_a_real_model(kind):
    check_linear([1, 4, 16, 64, 1000], 2048, [4096, 4096], kind, groups=16, fused=True, gate="silu")


def test_matrices_must_agree(device):
    with pytest.raises(pagedcl.Error, match="cannot be stacked"):
        Linear(
            device, [Matrix(np.ones((4, 8), np.float32)), Matrix(np.ones((4, 9), np.float32))], dtype="f32"
        )
