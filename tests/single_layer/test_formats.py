"""Weights whose codes are small floats or places in a table, against float64."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import pagedcl
from benchmarks import formats as benchmark
from pagedcl.cl_kernels.checks.experts import RandomExperts
from pagedcl.cl_kernels.checks.reference import random_matrix
from pagedcl.cl_kernels.linear import Linear
from tests.single_layer.test_experts import GEMM_TOKENS, GEMV_TOKENS, SIZES, USABLE, check_experts
from tests.single_layer.test_linear import MMA, check_linear, check_rows_of_any_magnitude
from tests.tables import sampled

BITS = {"nf4": 4, "e2m1": 4, "table4": 4, "e4m3": 8, "e5m2": 8, "table8": 8}
DEFAULT = pagedcl.get_device().backend.name
# tests/intel/test_linear_strips.py has nf4, FP4 and FP8 on each of Intel's paths.
LINEARS = {*itertools.product(BITS.keys() - {"nf4"}, [DEFAULT, MMA]), ("table8", "xmx8-emulated")}
EXPERTS = {
    ("nf4", DEFAULT),
    ("e2m1", DEFAULT),
    ("e2m1", "xmx16-emulated"),
    ("table4", "subgroups-intel8"),
    ("e4m3", MMA),
}


@pytest.mark.parametrize(("kind", "backend"), sampled(BITS, USABLE, always=LINEARS))
def test_codes_stay_compressed(kind, backend):
    linear = check_linear([1, 21], 192, [352], kind, groups=3, backend=backend)
    assert linear.nbytes < 352 * 192 * (BITS[kind] + 3) / 8


@pytest.mark.gpu
@pytest.mark.parametrize("kind", BITS)
def test_sizes_of_a_real_model(kind):
    check_linear([1, 4, 16, 64, 1000], 2048, [2048, 2048], kind, groups=64, fused=True, gate="silu")


def test_zero_points_that_are_fractions_stay_compressed():
    device = pagedcl.get_device(backend=MMA)
    weight, exact = random_matrix(np.random.default_rng(0), 32, 192, "u4", 3)
    weight = replace(weight, zero_points=weight.zero_points + 0.375)
    assert not Linear(device, [weight], "f16").decompressed
    check_rows_of_any_magnitude(device, weight, exact - 0.375 * weight.scales.repeat(64, 1), rows=21)


def shuffled_matrix(rng, outputs, *others):
    """The rows of one matrix in a random order, so that all experts share its codebook."""
    (weight, exact), order = (
        random_matrix(np.random.default_rng(0), outputs, *others),
        rng.permutation(outputs),
    )
    return weight.select(order), exact[order]


@pytest.mark.parametrize(("kind", "backend"), sampled(["f16", "u8", *BITS], USABLE, always=EXPERTS))
def test_experts(kind, backend, monkeypatch):
    if kind.startswith("table"):
        monkeypatch.setattr("pagedcl.cl_kernels.checks.experts.random_matrix", shuffled_matrix)
    random = RandomExperts(pagedcl.get_device(backend=backend), 16, 2, SIZES, kind, group_size=32, fused=True)
    assert not random.layer.decompressed
    for tokens in (GEMV_TOKENS, GEMM_TOKENS):
        check_experts(random, *random.random_choices(tokens))


def test_the_benchmark_checks_what_it_times(capsys, monkeypatch):
    arguments = ["nf4", "--shrink", "16", "--rows", "1"]
    benchmark.main(arguments)
    assert capsys.readouterr().out.splitlines()[-1].startswith("| nf4 | 4.")
    monkeypatch.setitem(benchmark.ACTIVATIONS, "silu", np.abs)
    with pytest.raises(SystemExit, match="is off by"):
        benchmark.main(arguments)
