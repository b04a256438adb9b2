"""Linear layers whose weights lie in strips, against float64, on each path that an Intel GPU can take."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.checks import cases
from pagedcl.cl_kernels.checks.reference import TOLERANCE, random_matrix
from pagedcl.cl_kernels.device import Device, Target
from pagedcl.cl_kernels.device.backends import choose_backend
from pagedcl.cl_kernels.device.program_cache import default_cache_dir
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.launch import Rows, replay
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.linear.intel.tiling import STRIP, choose_strips, is_allowed
from pagedcl.cl_kernels.linear.tiling import LinearProblem
from pagedcl.cl_kernels.pieces import PieceFormat, ceil_div
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.weight import Weight
from tests.intel import needs_emulation
from tests.single_layer.attention_reference import assert_rows_close
from tests.single_layer.test_linear import check_linear, check_rows_of_any_magnitude

pytestmark = needs_emulation
each_path = pytest.mark.parametrize("backend", ["xmx16-emulated", "xmx8-emulated", "subgroups-intel8"])


@cache
def without_2d_reads():
    device = pagedcl.get_device(backend="xmx16-emulated")
    return Device(device.id, replace(device.backend, block_2d=False), default_cache_dir())


def multiply(device, weight, x, offset=0, stride=None):
    """x . weight^T, and the kernels that it took. Around the rows of x lies NaN."""
    (rows, inputs), dtype = x.shape, "f32" if x.dtype == np.float32 else "f16"
    stride = stride or inputs
    memory = np.full(offset + (rows + 1) * stride, np.nan, FLOAT_TYPES[dtype])
    memory[offset:].reshape(-1, stride)[:rows, :inputs] = x
    linear = Linear(device, [weight], "f16")
    out = Rows(device.allocate(4 * rows * weight.outputs), "f32", weight.outputs)
    scratch = device.upload(np.full(linear.scratch_bytes(rows), 0xFF, np.uint8))
    launches = linear.bind(rows, Rows(device.upload(memory), dtype, stride, offset), out, scratch)
    replay(device.queue, launches)
    return device.download(out.buffer, (rows, weight.outputs), np.float32), [each.name for each in launches]


@each_path
@pytest.mark.parametrize("name", [name for name in cases.SELFTEST if name.startswith(("GEM", "bounds"))])
def test_the_cases_of_selftest(backend, name):
    assert cases.SELFTEST[name](pagedcl.get_device(backend=backend)).passed


@each_path
@pytest.mark.parametrize(("kind", "inputs", "groups"), [("u4", 640, 5), ("i4", 240, 5), ("u4", 70, 1)])
def test_groups_of_any_size(backend, kind, inputs, groups):
    check_linear([1, 13], inputs, [24, 13], kind, groups=groups, backend=backend)


@each_path
def test_sizes_that_divide_by_nothing(backend):
    check_linear([3, 67], 37, [13, 13], fused=True, gate="relu", backend=backend)


@each_path
def test_a_last_launch_may_have_fewer_rows_than_a_tile(backend, monkeypatch):
    monkeypatch.setattr("pagedcl.cl_kernels.linear.linear.rows_per_launch", lambda *arguments: 8)
    weights = random_matrix(np.random.default_rng(0), 16, 1024, "u4", 32)
    for rows in (4, 18):
        check_rows_of_any_magnitude(pagedcl.get_device(backend=backend), *weights, rows=rows)


@each_path
@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize("activations", ["biased", "outlier", "rising", "falling"])
def test_the_zero_point_costs_no_precision(backend, rows, activations):
    """Each output's weights add up to zero, and are zero where the outlier is."""
    rng = np.random.default_rng(0)
    steps = rng.integers(-7, 8, (16, 512))
    steps[:, 150] = 0
    codes = (np.stack([steps, -steps], axis=-1).reshape(16, -1) + 8).astype(np.uint8)
    weight = Weight(codes[:, 0::2] | codes[:, 1::2] << 4, "u4", np.ones((16, 32), np.float32), 8)
    x = rng.standard_normal((rows, 1024))
    if activations == "biased":
        x = (x + 1000).astype(np.float16)  # so that rounding x costs nothing more
    elif activations == "outlier":
        x[:, 300] = 1e7
    else:
        x *= np.geomspace(1e-6, 1e6, 1024)[:: 1 if activations == "rising" else -1]
    x = x.astype(np.float32)
    result, _ = multiply(pagedcl.get_device(backend=backend), weight, x)
    assert_rows_close(result, x.astype(np.float64) @ weight.floats().T, TOLERANCE["f16"])


@pytest.mark.parametrize(
    ("inputs", "offset", "stride", "is_read_in_place"),
    [(34, 32, 48, True), (34, 16, 48, False), (34, 0, 44, False), (35, 0, 48, False), (30, 0, 48, False)],
)
def test_x_is_read_in_place_where_a_2d_read_is_allowed(inputs, offset, stride, is_read_in_place):
    rng = np.random.default_rng(0)
    weight, exact = random_matrix(rng, 20, inputs, "f16", 1)
    x = rng.standard_normal((11, inputs)).astype(np.float16)
    with_2d_reads = pagedcl.get_device(backend="xmx16-emulated")
    for device, in_place in [(with_2d_reads, is_read_in_place), (without_2d_reads(), False)]:
        result, kernels = multiply(device, weight, x, offset, stride)
        assert kernels == ["prepare_rows", "gemm"][in_place:]
        assert_rows_close(result, x @ exact.T, TOLERANCE["f16"])


@pytest.mark.parametrize("caps", TARGETS.values(), ids=TARGETS)
def test_an_8b_models_layers_have_a_subgroup_for_most_threads(caps):
    target = Target(caps, choose_backend(caps))
    for inputs, stacked in [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096), (4096, 128256)]:
        for rows in (1, 3, 5, 16, 17, 64, 100, 512, 4096):
            problem = LinearProblem(PieceFormat("u4", "f16"), 128, inputs, stacked, False, rows)
            tiling = choose_strips(target, problem)
            assert is_allowed(target, problem, tiling)
            subgroups = ceil_div(rows, tiling.subgroup_rows) * stacked // STRIP * tiling.depth_subgroups
            assert subgroups >= 4 * caps.compute_units
