"""The emulated matrix built-in and the checked block reads, alone, against the Khronos specifications.

The operands are dealt to the lanes here, in numpy, so a mistake cannot be shared with the tile layer.
"""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels import Launch
from pagedcl.cl_kernels.device.backends import usable_backends
from pagedcl.cl_kernels.device.source import assemble
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.launch import replay
from pagedcl.cl_kernels.pieces import PieceFormat
from tests.intel import needs_emulation

pytestmark = [needs_emulation, pytest.mark.parametrize("lanes", [8, 16])]

PROBES = """
kernel SUBGROUP_ATTRIBUTE void multiply(global const XmxLeft *a, global const int8 *b, global float8 *sums,
                                        int active) {
    int lane = get_local_id(0);
    if (lane < active) sums[lane] = xmx_multiply_add(a[lane], b[lane], sums[lane]);
}

kernel SUBGROUP_ATTRIBUTE void read(global uint4 *out, int first, int per_lane, int active) {
    local uint memory[256] __attribute__((aligned(16)));
    int lane = get_local_id(0);
    for (int at = lane; at < 256; at += LANES) memory[at] = at;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < active) out[lane] = read_ints4(memory + first + lane * per_lane);
}

kernel SUBGROUP_ATTRIBUTE void write(global uint *out, int first, int shorts) {
    local uint memory[256] __attribute__((aligned(16)));
    int lane = get_local_id(0);
    uint8 values = (uint8)(0, 1, 2, 3, 4, 5, 6, 7) * 100 + lane;
    if (shorts) write_shorts8(memory + first, convert_ushort8(values));
    else write_ints8(memory + first, values);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = lane; at < (shorts ? 4 : 8) * LANES; at += LANES) out[at] = memory[first + at];
}
"""


def run(lanes, name, arrays, *numbers, operand="f16"):
    """The last array, after the probe. It is built optimised, which gives lanes real masks."""
    device = pagedcl.get_device()
    defines = {**PieceFormat(operand, operand).defines(), "LANES": lanes, "CHECK_LANES": True}
    program = device.programs.get(assemble("tile/xmx_emulated.cl", PROBES, defines=defines))
    buffers = [device.upload(array) for array in arrays]
    replay(device.queue, [Launch(program, name, [*buffers, *map(np.int32, numbers)], (lanes,), (lanes,))])
    return device.download(buffers[-1], arrays[-1].shape, arrays[-1].dtype)


def multiply(lanes, operand="f16", active=None):
    rng = np.random.default_rng(0)
    a, b, sums = (rng.integers(-9, 10, shape) for shape in [(8, 16), (16, lanes), (8, lanes)])
    # Vector component m of a lane's `a` is row m, and holds its share of that row: the next 16 / lanes of K.
    # A lane's `b` and its sums are whole columns.
    a_by_lane = a.reshape(8, lanes, 16 // lanes).swapaxes(0, 1)
    operands = [a_by_lane.astype(FLOAT_TYPES[operand]), b.T.astype(FLOAT_TYPES[operand]), sums.T.astype("f4")]
    return run(lanes, "multiply", operands, active or lanes, operand=operand).T, a @ b + sums


@pytest.mark.parametrize("operand", ["f16", "bf16"])
def test_the_product_has_the_specified_layouts(lanes, operand):
    np.testing.assert_array_equal(*multiply(lanes, operand))


def test_a_product_that_some_lanes_skip_is_nan(lanes):
    assert np.isnan(multiply(lanes, active=lanes - 1)[0][:, :-1]).all()


def test_a_block_read_deals_elements_out_in_turn(lanes):
    loaded = run(lanes, "read", [np.zeros((lanes, 4), np.uint32)], 12, 0, lanes)
    np.testing.assert_array_equal(loaded, 12 + np.arange(4 * lanes).reshape(4, lanes).T)


@pytest.mark.parametrize(
    ("first", "per_lane", "idle"),
    [(2, 0, 0), (0, 4, 0), (0, 0, 1)],
    ids=["misaligned", "scattered", "divergent"],
)
def test_a_block_read_that_a_gpu_forbids_is_nan(lanes, first, per_lane, idle):
    loaded = run(lanes, "read", [np.zeros((lanes, 4), np.float32)], first, per_lane, lanes - idle)
    assert np.isnan(loaded[: lanes - idle]).all()


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_a_block_write_gathers_elements_in_turn_and_must_be_aligned(lanes, dtype):
    def written(first):
        return run(lanes, "write", [np.zeros((8, lanes), dtype)], first, dtype == np.uint16)

    np.testing.assert_array_equal(written(4), 100 * np.arange(8)[:, None] + np.arange(lanes))
    assert (written(2) == np.iinfo(dtype).max).all()


def test_the_tests_run_with_those_checks(lanes):
    name = f"xmx{lanes}-emulated"
    device = pagedcl.get_device(backend=name)
    assert name in usable_backends(device.caps)
    assert device.backend.defines(device.caps)["CHECK_LANES"]
