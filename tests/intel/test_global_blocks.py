"""Block reads from global memory and the emulated 2D block read, alone, against the Khronos texts."""

from dataclasses import replace

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels import Launch
from pagedcl.cl_kernels.device.backends import BLOCK_2D_EXTENSION, preferred_backends
from pagedcl.cl_kernels.device.source import assemble
from pagedcl.cl_kernels.launch import replay
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.targets import TARGETS
from tests.intel import needs_emulation

PROBES = """
kernel SUBGROUP_ATTRIBUTE void read(global const ushort *from, global ushort *out, int active, int first,
                                    int per_lane) {
    int lane = get_local_id(0);
    if (lane < active) vstore4(read_global_shorts4(from + first + lane * per_lane), lane, out);
}

kernel SUBGROUP_ATTRIBUTE void read_2d(global const ushort *from, global ushort *out, int active, int first,
                                       int width, int height, int pitch, int column, int row, int per_lane) {
    int lane = get_local_id(0);
    const Surface surface = {from + first, width, height, pitch};
    ushort tiles[16];
    if (lane >= active) return;
    read_2d_8(surface, column, row + lane * per_lane, tiles);
    vstore16(vload16(0, tiles), lane, out);
}
"""
MEMORY = np.arange(1, 2049, dtype=np.uint16)
NAN = 0xFFFF


def run(name, lanes, per_lane, *numbers):
    """What each lane got. The probe is built optimised, which gives lanes real masks."""
    device = pagedcl.get_device()
    defines = {**PieceFormat("f16", "f16").defines(), "LANES": lanes, "CHECK_LANES": True, "BLOCK_2D": True}
    program = device.programs.get(assemble("tile/global_blocks.cl", PROBES, defines=defines))
    out = device.zeros(2 * lanes * per_lane)
    arguments = [device.upload(MEMORY), out, *map(np.int32, numbers)]
    replay(device.queue, [Launch(program, name, arguments, (lanes,), (lanes,))])
    return device.download(out, (lanes, per_lane), np.uint16)


def read_2d(lanes=16, idle=0, first=32, width=80, height=12, pitch=96, column=0, row=0, per_lane=0):
    loaded = run("read_2d", lanes, 16, lanes - idle, first, width, height, pitch, column, row, per_lane)
    return loaded[: lanes - idle]


@needs_emulation
@pytest.mark.parametrize("lanes", [8, 16])
def test_a_block_read_deals_elements_out_in_turn(lanes):
    np.testing.assert_array_equal(run("read", lanes, 4, lanes, 2, 0).T.ravel(), MEMORY[2 : 2 + 4 * lanes])


@needs_emulation
@pytest.mark.parametrize(
    ("active", "first", "per_lane"),
    [(8, 1, 0), (8, 0, 2), (7, 0, 0)],
    ids=["misaligned", "scattered", "divergent"],
)
def test_a_block_read_that_a_gpu_forbids_is_nan(active, first, per_lane):
    assert (run("read", 8, 4, active, first, per_lane)[:active] == NAN).all()


@needs_emulation
@pytest.mark.parametrize(("column", "row"), [(2, 1), (30, 9), (-4, -3)])
def test_a_2d_read_gives_a_lane_its_column_of_two_tiles_and_zeros_outside(column, row):
    matrix = np.pad(MEMORY[32 : 32 + 12 * 48].reshape(12, 48)[:, :40], 32)
    block = matrix[32 + row :, 32 + column :][:8, :32]
    by_lane = block.reshape(8, 2, 16).transpose(2, 1, 0).reshape(16, 16)
    np.testing.assert_array_equal(read_2d(column=column, row=row), by_lane)


@needs_emulation
@pytest.mark.parametrize(
    "broken",
    [{"lanes": 8}, {"idle": 1}, {"per_lane": 1}, {"first": 16}, {"column": 1}, {"width": 60}, {"width": 82},
     {"height": 0}, {"height": 2**24 + 1}, {"pitch": 64}, {"pitch": 88}],
    ids=str,
)  # fmt: skip
def test_a_2d_read_that_a_gpu_forbids_is_nan(broken):
    assert (read_2d(**broken) == NAN).all()


def test_2d_reads_need_their_extension_and_have_a_fallback():
    def choices(extensions):
        caps = replace(TARGETS["xe-hpc"], extensions=extensions)
        return [(each.name, each.reads_2d(caps)) for each in preferred_backends(caps) if each.family == "xmx"]

    extensions = TARGETS["xe-hpc"].extensions
    assert choices(extensions - {BLOCK_2D_EXTENSION}) == [("xmx16", False)]
    assert choices(extensions | {BLOCK_2D_EXTENSION}) == [("xmx16", True), ("xmx16-1d", False)]
