"""What `pagedcl kernels` writes, through Intel's GPU compiler. This reads its assembly, and runs nothing."""

import os
import re
import subprocess

import pytest

from pagedcl.cli import main

CHIPS = {"xe-lp": "tgllp", "xe-hpg": "acm-g10", "xe-hpc": "pvc"}
each_target = pytest.mark.parametrize("target", CHIPS)


def write_kernels(folder, target, k_size=128, v_size=128):
    sizes = [f"--k-head-size={k_size}", f"--v-head-size={v_size}"]
    assert main(["kernels", "--target", target, *sizes, "-o", str(folder)]) == 0
    return sorted(folder.glob("*.cl"))


def check_build(path, target):
    dump = path.with_suffix("")
    built = subprocess.run(
        ["ocloc", "compile", "-file", path.name, "-device", CHIPS[target], "-options", "-cl-std=CL2.0 -w"],
        cwd=path.parent,
        env=os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(dump)},
        capture_output=True,
        text=True,
    )
    assert built.returncode == 0, built.stdout + built.stderr
    # After a spill the compiler tries again without unrolling, and may then keep quiet: every try counts.
    assembly = "".join(file.read_text() for file in dump.glob("*.asm"))
    assert "//.kernel " in assembly
    in_memory = re.findall(r"//\.(?:spill size|private memory size).*", assembly)
    assert not in_memory, path.name
    if not path.name.startswith("gemv"):
        assert ("dpas" in assembly) == (target != "xe-lp"), path.name
        assert re.search(r"load\.slm\.d32x\d+t|oword (aligned )?block read", assembly), path.name
    assert ("numGRF=256" in assembly) == ("#define LARGE_REGISTERS 1" in path.read_text()), path.name
    assert target == "xe-hpc" or ":df" not in assembly, "only Xe-HPC has doubles"


@pytest.mark.ocloc
@each_target
@pytest.mark.parametrize(("k_size", "v_size"), [(64, 64), (128, 128), (192, 128), (64, 128)])
def test_attention_builds_without_spills(tmp_path, target, k_size, v_size):
    paths = [
        path for path in write_kernels(tmp_path, target, k_size, v_size) if not path.name.startswith("gem")
    ]
    assert len(paths) == 4
    for path in paths:
        check_build(path, target)


@pytest.mark.ocloc
@each_target
def test_linear_layers_build_without_spills(tmp_path, target):
    paths = [path for path in write_kernels(tmp_path, target) if path.name.startswith("gem")]
    assert len(paths) == 9
    for path in paths:
        check_build(path, target)


@each_target
def test_the_files_are_self_contained(tmp_path, target):
    texts = {path.stem: path.read_text() for path in write_kernels(tmp_path / "néw dir", target, 192, 64)}
    assert not any("#include" in text for text in texts.values())
    assert "#define K_HEAD_SIZE 192" in texts["paged_attention_prefill"]
    assert "#define V_HEAD_SIZE 64" in texts["sdpa_opt_decode"]
    assert ("matrix_mad_k16" in texts["gemm_u4_prefill"]) == (target != "xe-lp")


def test_a_bad_head_size_is_refused(tmp_path, capsys):
    assert main(["kernels", "--target=xe-lp", "--k-head-size=0", "-o", str(tmp_path / "out")]) == 1
    assert "k_head_size" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
