"""`pagedcl kernels`: what is checked with Intel's compiler must be what would run."""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.backends import choose_backend
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.device.program_cache import default_cache_dir
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cli import main
from pagedcl.cli.programs import model_programs
from pagedcl.config import Config
from pagedcl.loading import load_model
from pagedcl.weight import Weight
from tests.exports import model_path
from tests.intel import needs_emulation

USUAL_NAMES = {
    *(f"{kernel}_{phase}" for kernel in ("paged_attention", "sdpa_opt") for phase in ("decode", "prefill")),
    *(f"gemm_{format}_{phase}" for format in ("f16", "u8", "u4") for phase in ("batch", "prefill")),
    *(f"gemv_{format}" for format in ("f16", "u8", "u4")),
}


def written(folder, *arguments):
    assert main(["kernels", *map(str, arguments), "-o", str(folder)]) == 0
    return {path.stem: path.read_text() for path in folder.glob("*.cl")}


@needs_emulation
def test_a_dry_run_asks_for_just_what_a_real_one_builds(device):
    built, backend = set(), choose_backend(device.caps, "xmx16-emulated")

    class Watched(Device):
        def compile(self, source):
            built.add(source)
            return super().compile(source)

    folder, config = model_path("llama_int4").parent, {"INFERENCE_PRECISION_HINT": "f16"}
    llm = pagedcl.LLM(folder, Watched(device.id, backend, default_cache_dir()), config, 64, 16, False)
    for count in (1, 2, 3, 7, 16):
        llm.generate([[5]] * count, 2, ignore_eos=True)
        llm.generate([[5] * count], 2, ignore_eos=True)
    llm.generate([[5, 6]], 3, temperature=1, top_p=0.5, repetition_penalty=2, logprobs=1, n=2)

    programs = model_programs(DryRun(device.caps, backend), load_model(folder), Config.parse(config), 16)
    assert set(programs.values()) == built


def test_a_models_files_cover_its_steps_and_carry_their_options(tmp_path):
    texts = written(tmp_path, model_path("llama_int4").parent, "--target=xe-hpg")
    assert {"gemv_u4", "gemm_u4_batch", "gemm_u4_prefill", "paged_attention_decode"} <= set(texts)
    assert {"pack_weights_u4", "prepare_heads", "fused", "draw_parts", "find_cutoff"} <= set(texts)
    assert texts["paged_attention_prefill"].startswith("// Build options: -w -cl-intel-256-GRF-per-thread")
    assert texts["draw_parts"].startswith("// Build options: -w\n")


@pytest.mark.parametrize("target", ["xe-lp", "xe3"])
def test_without_a_model_the_files_are_self_contained(tmp_path, target):
    texts = written(tmp_path / "néw dir", "--target", target, "--k-head-size=192", "--v-head-size=64")
    assert set(texts) > USUAL_NAMES
    assert not any("#include" in text for text in texts.values())
    assert {"#define K_HEAD_SIZE 192" in text for text in texts.values() if "K_HEAD_SIZE" in text} == {True}
    assert "#define V_HEAD_SIZE 64" in texts["sdpa_opt_decode"]
    assert ("matrix_mad_k16" in texts["gemm_u4_prefill"]) == (target != "xe-lp")


def test_a_dry_run_holds_no_weights():
    device = DryRun(TARGETS["xe2"])
    Linear(device, [Weight(np.broadcast_to(np.float16(1), (1 << 18, 1 << 12)))], "f16")
    assert device.allocate(1 << 31).size < 1 << 20
    assert device.asked_for and not len(device.programs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--k-head-size=0"], "k_head_size"),
        (["--max-batched-tokens=0"], "max_batched_tokens"),
        (["folder", "--heads=4"], "--heads cannot apply"),
    ],
)
def test_bad_sizes_are_refused(tmp_path, capsys, arguments, message):
    assert main(["kernels", *arguments, "--target=xe-lp", "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
