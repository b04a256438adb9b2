"""What `pagedcl kernels` writes, through Intel's GPU compilers. Nothing is run."""

from functools import cache

import pytest

from benchmarks.intel.compiler import BuildError, build, build_together, current_ocloc
from pagedcl.cl_kernels.device import Source
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cli.programs import MOST_TOKENS, AttentionSizes, attention_programs, dry_run_on, typical_programs
from pagedcl.config import Config
from tests.models.examples import ROOT, example, shell

pytestmark = pytest.mark.ocloc

CHIPS = {"mtl": "xe-lp", "acm-g10": "xe-hpg", "bmg": "xe2", "ptl": "xe3"}
OLD_CHIPS = {"tgllp": "xe-lp", "acm-g10": "xe-hpg", "pvc": "xe-hpc"}


@cache
def programs_of(target):
    return typical_programs(TARGETS[target], AttentionSizes(), Config(), MOST_TOKENS)


def uses(kernels, matches):
    return any(matches(instruction) for kernel in kernels for instruction in kernel.code)


def spills(programs, chip):
    """The bytes, by the name of each program that has any. A try that the compiler gave up on counts too."""
    names = {source: name for name, source in programs.items()}
    if not any(kernel.spilled_bytes for kernel in build_together([*names], chip, current_ocloc())):
        return {}
    built = {name: build(source, chip, current_ocloc()) for source, name in names.items()}
    worst = {name: max(kernel.spilled_bytes for kernel in kernels) for name, kernels in built.items()}
    return {name: size for name, size in worst.items() if size}


def test_a_spill_or_a_failed_build_among_others_is_noticed():
    def program(name, body):
        return Source(f"kernel void {name}(global int *x) {{ {body}; }}", ())

    lean = {"first": program("first", "x[0] = 1"), "last": program("last", "x[0] = 2")}
    in_memory = "int all[9999]; for (int i = 0; i < x[0]; i++) all[x[i]] = i; x[0] = all[x[1]]"
    assert list(spills({"large": program("large", in_memory)} | lean, "bmg")) == ["large"]
    with pytest.raises(BuildError, match="undeclared"):
        spills({"broken": program("broken", "x[0] = y")} | lean, "bmg")


@pytest.mark.parametrize("chip", CHIPS)
def test_no_program_of_an_8b_model_spills(chip):
    """In f16, int8 and int4, with attention at 128/128."""
    assert spills(programs_of(CHIPS[chip]), chip) == {}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("k_size", "v_size"), [(64, 64), (192, 128), (64, 128), (256, 256)])
def test_attention_does_not_spill(chip, k_size, v_size):
    sizes = AttentionSizes(k_head_size=k_size, v_head_size=v_size)
    assert spills(attention_programs(dry_run_on(TARGETS[CHIPS[chip]]), sizes, "f16"), chip) == {}


@pytest.mark.parametrize("chip", OLD_CHIPS)
def test_the_systems_old_compiler_builds_each_kind_of_program(chip):
    """NAME-2 and so on differ from NAME in what is fused around a layer, or in a generated kernel's ops."""
    programs = {name: source for name, source in programs_of(OLD_CHIPS[chip]).items() if "-" not in name}
    prefills = {programs[name] for name in programs if name.endswith("prefill")}
    kernels = build_together([*{*programs.values()} - prefills], chip, "ocloc")
    for source in prefills:
        kernels += (built := build(source, chip, "ocloc"))
        assert uses(built, lambda each: each.is_matrix_product) == (chip != "tgllp"), built[0].name
    with_f64 = [
        kernel.name for kernel in kernels if uses([kernel], lambda each: ":df" in "".join(each.operands))
    ]
    assert chip == "pvc" or not with_f64


def test_the_benchmark_counts_the_rows_that_it_is_asked_for():
    _, _, batch, prefill = shell(example("intel.md", "benchmarks.intel"), ROOT).splitlines()
    assert batch.startswith("| acm-g10 | int4 gemm 16 |")
    *_, dpas, other_cycles, overhead, _, _, _ = map(str.strip, prefill.strip("|").split("|"))
    assert float(overhead) == pytest.approx(int(other_cycles) / (16 * int(dpas)), abs=0.005)
