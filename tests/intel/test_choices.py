"""What is chosen for GPUs that are not here, from simulated capabilities."""

import warnings
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels import selection
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.tiling import choose_tiling
from pagedcl.cl_kernels.checks import cases, first_use
from pagedcl.cl_kernels.checks.layer import RandomLayer
from pagedcl.cl_kernels.device import discovery, source, watchdog
from pagedcl.cl_kernels.device.backends import choose_backend, preferred_backends
from pagedcl.cl_kernels.linear import Linear, weights
from pagedcl.cl_kernels.linear.tiling import choose_gemm
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.weight import Weight
from tests.intel import needs_emulation
from tests.single_layer.attention_reference import assert_rows_close

XE_LP, XE_HPG, XE_HPC, XE2, XE3 = TARGETS.values()
SLOWER = ["subgroups-intel", "subgroups-khronos", "portable"]


@pytest.mark.parametrize(
    ("caps", "expected"),
    [
        (XE_LP, ["subgroups-intel8", *SLOWER]),
        (XE_HPG, ["xmx8", "subgroups-intel8", *SLOWER]),
        (XE_HPC, ["xmx16", *SLOWER]),
        (replace(XE_LP, name="Intel(R) Arc(TM) Graphics"), ["subgroups-intel8", *SLOWER]),  # Meteor Lake
        (
            replace(XE_HPC, name="Intel(R) Graphics", shares_host_memory=True),
            ["xmx16", *SLOWER],
        ),  # Lunar Lake
        (replace(XE_HPG, subgroup_sizes=()), SLOWER[1:]),
        (replace(XE_HPG, extensions=XE_HPG.extensions - {"cl_intel_subgroup_local_block_io"}), SLOWER[1:]),
    ],
)
def test_each_generation_gets_its_back_ends(caps, expected):
    assert [backend.name for backend in preferred_backends(caps)] == expected
    assert choose_backend(caps).for_operand("f32").name in SLOWER


def test_the_other_width_is_refused():
    with pytest.raises(pagedcl.DeviceError, match="no back end 'xmx16'"):
        choose_backend(XE_HPG, "xmx16")


@pytest.mark.parametrize("caps", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_tiles_fit_each_generation(caps, dtype):
    backend, format = choose_backend(caps).for_operand(dtype), PieceFormat(dtype, dtype)
    for group in (1, 7, 128):
        for sizes in [(1, 1), (64, 128), (192, 128), (256, 256), (576, 5), *[(576, 576)] * (dtype == "f16")]:
            for wide in (False, True):
                geometry = Geometry(group, 1, *sizes, dtype, format, 16)
                tiling = choose_tiling(caps, backend, geometry, wide)
                assert tiling.local_bytes(geometry) <= caps.local_memory
                assert tiling.subgroups * backend.lanes <= 256
    backend = backend.for_operand("f32")  # the others stage nothing for a linear layer
    for rows in (5, 100, 4096):
        assert choose_gemm(caps, backend, format, rows, 4096).local_bytes(format) <= caps.local_memory


def test_an_8b_models_head_is_cut_for_a_buffer_limit_of_1_gb(monkeypatch):
    monkeypatch.setattr(weights, "PackedWeights", lambda device, stack, format, rows: rows[0])
    head = Weight(np.broadcast_to(np.float16(1), (128_256, 4096)))
    slabs = weights.pack_slabs(SimpleNamespace(caps=replace(XE_LP, max_buffer=10**9)), [head], "f16", False)
    assert slabs == [slice(0, 64_128), slice(64_128, 128_256)]


def test_nothing_passes_a_buffer_limit_of_1_gb(device, monkeypatch):
    monkeypatch.setattr(device, "caps", replace(device.caps, max_buffer=10**9))
    with pytest.raises(pagedcl.CapacityError, match="1,000,000,000"):
        pagedcl.PagedAttention(8, 8, 128, 128).new_cache(40_000)
    row = np.broadcast_to(np.float16(1), (1, 40_000_000))  # sixteen such rows are the smallest slab
    with pytest.raises(pagedcl.CapacityError, match="1,000,000,000"):
        Linear(device, [Weight(row)], "f16")


def test_a_slow_gpu_gets_short_steps():
    def tokens(caps, precision="f16"):
        return watchdog.tokens_per_step(SimpleNamespace(caps=caps, backend=choose_backend(caps)), precision)

    assert (tokens(XE_LP), tokens(XE_HPG), tokens(XE_HPG, "f32")) == (64, 4096, 512)


def test_a_long_product_is_cut_into_launches(device, monkeypatch):
    monkeypatch.setattr("pagedcl.cl_kernels.linear.linear.rows_per_launch", lambda *_: 32)
    result, exact = RandomLayer(device, 288, [40, 40], "u4", groups=3, fused=True, gate="silu").run(66)
    assert_rows_close(result[:66], exact, 1e-2)


@pytest.fixture
def start(device, monkeypatch, tmp_path):
    """Opens the processor, posing as an Arc A, as a new process would. Gives its back end and warnings."""
    handle = discovery._discover()[device.id][0]
    caps = replace(device.caps, is_gpu=True, subgroup_sizes=(8, 16), extensions=XE_HPG.extensions)
    monkeypatch.setenv("PAGEDCL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("PAGEDCL_BACKEND", raising=False)
    monkeypatch.setattr(first_use, "FIRST_USE", {"GEMM": cases.FIRST_USE["GEMM, 4-bit weights"]})

    def start(backend=None, **changes):
        monkeypatch.setattr(discovery, "_discover", lambda: {device.id: (handle, replace(caps, **changes))})
        for name in ("_resolve", "_open", "_open_best"):
            monkeypatch.setattr(selection, name, cache(getattr(selection, name).__wrapped__))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return selection.get_device(device.id, backend).backend.name, [
                str(each.message) for each in caught
            ]

    return start


@needs_emulation
def test_a_failed_build_steps_down_and_is_remembered(start, monkeypatch, tmp_path):
    first = start()  # the processor has no matrix built-in to link to
    assert first[0] == "subgroups-intel8"
    (warning,) = first[1]
    assert "xmx8 does not work" in warning
    assert "failed to build" in warning

    checked = []
    monkeypatch.setattr(first_use, "check_backend", lambda device, _: checked.append(device.backend.name))
    assert start() == first
    assert start("xmx8") == ("xmx8", [])
    assert start(is_gpu=False) == ("portable", [])
    assert not checked

    start(driver=f"{pagedcl.get_device().caps.driver}.1")
    next((tmp_path / "checks").glob("*xmx8*")).write_text("{")
    start()
    assert checked == ["xmx8", "xmx8"]


@needs_emulation
def test_a_wrong_result_steps_down(start, monkeypatch):
    # A "device" whose matrix built-in takes its right operand upside down.
    read = source._read
    wrong = read("tile/xmx_emulated.cl").replace("right.at[k]", "right.at[15 - k]")
    monkeypatch.setattr(source, "_read", lambda path: wrong if path == "tile/xmx_builtin.cl" else read(path))
    backend, (warning,) = start()
    assert backend == "subgroups-intel8"
    assert "a row is off by" in warning
