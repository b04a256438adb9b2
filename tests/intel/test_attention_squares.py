"""Attention by squares (attention/intel/) through each emulated path, and its tilings for each generation.

tests/single_layer has the head sizes and the score variants. Where it can, this reuses their programs.
"""

from dataclasses import asdict, replace

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.attention.config import KernelConfig
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.intel.tiling import SquareTiling, is_allowed
from pagedcl.cl_kernels.attention.kernel import attention_kernels
from pagedcl.cl_kernels.attention.tiling import AttentionProblem, Tiling
from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.device.backends import choose_backend
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cl_kernels.tuning import search
from tests.intel import needs_emulation
from tests.single_layer.attention_reference import PagedStep, assert_rows_close, attend, check_sdpa

XMX = ["xmx8-emulated", "xmx16-emulated"]
each_path = pytest.mark.parametrize("backend", [*XMX, "subgroups-intel8"])
each_generation = pytest.mark.parametrize("caps", TARGETS.values(), ids=TARGETS)
F16, U8 = PieceFormat("f16", "f16"), PieceFormat("u8", "f16")
FULL_TILE = (70, 100)  # of rows, so that its first steps take the loop without masks


@needs_emulation
@each_path
@pytest.mark.parametrize("kv_dtype", [None, "i8"])
def test_full_and_partial_tiles_beside_a_decode(backend, kv_dtype):
    lengths = [FULL_TILE, (300, 1), (20, 9)]
    step = PagedStep(lengths, 4, 2, 128, 128, kv_dtype=kv_dtype, backend=backend, workers=3)
    # An infinity makes the scale of a quantised slot infinite.
    unused = np.setdiff1d(range(step.cache.num_slots), np.concatenate(step.slots))
    step.cache.write(*np.full((2, len(unused), 256), np.inf, np.float16), unused)
    step.check(from_cache=True)
    step.check(tolerance=4e-2 if kv_dtype else None)


@needs_emulation
@pytest.mark.parametrize("backend", XMX)
def test_steps_between_a_windows_edge_and_the_diagonal(backend):
    PagedStep(
        [(330, 70)], 3, 1, 40, 24, backend=backend, workers=1, sliding_window=250,
        alibi_slopes=[0.5, 0.02, 0.001], softcap=3.0, sinks=[0.0, 4.0, -np.inf],
    ).check()  # fmt: skip


@needs_emulation
@each_path
def test_a_maximum_that_lags_behind_rising_scores(backend):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((1, 1, n, 128)).astype(np.float16) for n in (1, 900, 900))
    query, key[..., 0] = query.repeat(2, axis=1), np.linspace(0, 85, 900)
    query[:, 0, :, 0], query[:, 1, :, 0] = 11, 1  # one row leaps at each step, and one creeps
    out, lse = pagedcl.sdpa(
        query, key, value, return_lse=True, workers=1, device=pagedcl.get_device(backend=backend)
    )
    exact, exact_lse = attend(query[0], key[0], value[0], causal=False)
    assert_rows_close(out[0], exact, 3e-3)
    np.testing.assert_allclose(lse[0], exact_lse, rtol=1e-4)


@needs_emulation
@pytest.mark.parametrize(("backend", "dtype"), [("xmx8-emulated", "bf16"), ("subgroups-intel8", "f16")])
def test_dense_heads_that_are_no_whole_pieces(backend, dtype):
    mask = np.random.default_rng(0).random((100, 70)) < 0.7
    check_sdpa(1, 2, 1, 100, 70, 21, 35, dtype, backend=backend, mask=mask)


@needs_emulation
@pytest.mark.parametrize("backend", ["xmx16-emulated", "subgroups-intel8"])
@pytest.mark.parametrize("kv_dtype", [None, "i8"])
def test_a_cache_of_squares_holds_what_one_of_panels_does(backend, kv_dtype):
    steps = [
        PagedStep([(40, 1)], 4, 2, 128, 128, kv_dtype=kv_dtype, backend=each)
        for each in (backend, "portable")
    ]
    for cache in (step.cache for step in steps):
        cache.copy_blocks([0, 1], [1, 2])
        cache.swap_in(cache.swap_out([3]), [0])
    squares, panels = steps
    np.testing.assert_array_equal(squares.cache.read(range(64)), panels.cache.read(range(64)))

    with pytest.raises(pagedcl.InputError, match="back end"):
        squares.cache.swap_in(panels.cache.swap_out([0]), [0])
    with pytest.raises(pagedcl.InputError, match="back end"):
        squares.attention.check(squares.attention.plan(*squares.description), panels.cache)


@needs_emulation
def test_blocks_of_less_than_a_square_take_the_general_schedule():
    step = PagedStep([(70, 1), (9, 20)], 2, 1, 16, 16, block_size=4, backend="xmx16-emulated")
    assert step.cache.layout.products is None
    step.check()


@each_generation
@pytest.mark.parametrize("format", [F16, U8], ids=["f16", "u8"])
@pytest.mark.parametrize("block_size", [16, None])
def test_tilings_fit_each_generation(caps, format, block_size):
    target = Target(caps, choose_backend(caps))
    for group in (1, 7, 128):
        for sizes in [(32, 32), (64, 128), (192, 128), (256, 256), (576, 32), (32, 576), (576, 576)]:
            for wide in (False, True):
                geometry = Geometry(group, 1, *sizes, "f16", format if block_size else F16, block_size)
                tiling = KernelConfig(target, geometry, wide).tiling
                assert isinstance(tiling, SquareTiling)
                assert is_allowed(target, geometry, tiling), (geometry, tiling)


@each_generation
@pytest.mark.parametrize(("past", "new"), [(2048, 1), (0, 1024)])
def test_one_sequence_of_an_8b_model_has_a_subgroup_for_each_engine(caps, past, new):
    device = DryRun(caps)
    attention = pagedcl.PagedAttention(32, 8, 128, 128, device=device)
    items = attention.plan([past], [0, new], range(129), [0, 129]).items()
    tiling = attention_kernels(device, attention.geometry)[new > 1].tiling
    assert len(set(items["worker"])) * tiling.subgroups >= caps.compute_units


def test_a_tiling_that_was_tuned_for_the_general_schedule_is_passed_over():
    device, geometry = DryRun(TARGETS["xe2"]), Geometry(32, 8, 128, 128, "f16", F16, 16)
    built_in = KernelConfig(device, geometry, wide=True)
    device.tuning.winners[str(AttentionProblem(geometry, True))] = asdict(Tiling(8, row_groups=8))
    assert KernelConfig(device, geometry, wide=True).tiling == built_in.tiling

    # What only hardware can settle is left to the search, and a winner is found again.
    staged = replace(built_in.tiling, stages=2)
    choices = set(search._neighbours(device, built_in.problem, built_in.tiling))
    assert {staged, *(replace(built_in.tiling, prefetch_steps=steps) for steps in (0, 2))} <= choices
    device.tuning.winners[str(built_in.problem)] = asdict(staged)
    assert KernelConfig(device, geometry, wide=True).tiling == staged


@needs_emulation
@pytest.mark.parametrize(
    ("backend", "wide", "changes"),
    [
        (
            "xmx16-emulated",
            True,
            {"stages": 2, "row_tiles": 2, "row_groups": 4, "key_tiles": 2, "held_depth": 1},
        ),
        ("xmx8-emulated", True, {"stages": 1, "row_groups": 3, "prefetch_steps": 2}),
        ("subgroups-intel8", False, {"key_tiles": 2, "key_groups": 2, "local_width": 2}),
    ],
)
def test_tilings_that_tuning_can_reach(backend, wide, changes, monkeypatch):
    device, geometry = pagedcl.get_device(backend=backend), Geometry(2, 1, 32, 64, "f16", F16, 16)
    monkeypatch.setattr(device.tuning, "winners", {str(AttentionProblem(geometry, wide, True)): changes})
    attention_kernels.cache_clear()
    assert asdict(attention_kernels(device, geometry)[wide].tiling).items() >= changes.items()
    step = PagedStep([FULL_TILE if wide else (300, 1)], 2, 1, 32, 64, backend=backend, workers=2)
    attention_kernels.cache_clear()
    step.check()
