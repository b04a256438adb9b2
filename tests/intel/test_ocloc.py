"""What `pagedcl kernels` writes, through Intel's GPU compilers. Nothing is run."""

from functools import cache

import pytest

from benchmarks.intel.compiler import build
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cli.programs import MOST_TOKENS, AttentionSizes, typical_programs
from pagedcl.config import Config
from tests.models.examples import ROOT, example, shell

pytestmark = pytest.mark.ocloc

OLD_CHIPS = {"tgllp": "xe-lp", "acm-g10": "xe-hpg", "pvc": "xe-hpc"}


@cache
def programs_of(target):
    return typical_programs(TARGETS[target], AttentionSizes(), Config(), MOST_TOKENS)


def uses(kernels, matches):
    return any(matches(instruction) for kernel in kernels for instruction in kernel.code)


@pytest.mark.parametrize("chip", OLD_CHIPS)
def test_the_systems_old_compiler_builds_each_kind_of_program(chip):
    """NAME-2 and so on differ from NAME in what is fused around a layer, or in a generated kernel's ops."""
    for name, source in programs_of(OLD_CHIPS[chip]).items():
        if "-" in name:
            continue
        kernels = build(source, chip, "ocloc")
        if name.endswith("prefill"):
            assert uses(kernels, lambda each: each.is_matrix_product) == (chip != "tgllp"), name
        assert chip == "pvc" or not uses(kernels, lambda each: ":df" in "".join(each.operands)), name


def test_the_benchmark_counts_the_rows_that_it_is_asked_for():
    _, _, batch, prefill = shell(example("intel.md", "benchmarks.intel"), ROOT).splitlines()
    assert batch.startswith("| acm-g10 | int4 gemm 16 |")
    *_, dpas, other_cycles, overhead, _, _, _ = map(str.strip, prefill.strip("|").split("|"))
    assert float(overhead) == pytest.approx(int(other_cycles) / (16 * int(dpas)), abs=0.005)
