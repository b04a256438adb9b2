"""Drafts and warming up, on real graphs."""

from unittest import mock

import numpy as np
import pytest

import pagedcl
from benchmarks import sampling, speculation
from pagedcl.cl_kernels import launch
from pagedcl.runtime.buckets import Bucket
from pagedcl.runtime.executable import Executable
from tests.exports import VOCABULARY, unpack
from tests.models.folders import write_chat_model
from tests.unit.engine_machine import check_engine

SMALL = {"config": {"INFERENCE_PRECISION_HINT": "f32", "OCL_CPU_FALLBACK": False}, "max_batched_tokens": 16}


def prompts(*lengths):
    return [np.random.default_rng(length).integers(VOCABULARY, size=length).tolist() for length in lengths]


def test_every_request_gets_its_plain_result():
    model = unpack("gemma3_text")
    llm = pagedcl.LLM(model, num_blocks=4, prompt_lookup=True, draft_model=model, **SMALL)
    check_engine(llm, pagedcl.LLM(model, prefix_caching=False, **SMALL), examples=3)
    assert llm.stats()["accepted_tokens"] > 20


def test_recurrent_layers_are_refused_by_name_before_the_weights_are_loaded():
    hybrid, progress = unpack("hybrids/qwen3_5_text"), mock.Mock()
    with pytest.raises(pagedcl.ModelError, match=r"prompt_lookup.*recurrent layers.*GatedDeltaRule"):
        pagedcl.LLM(hybrid, prompt_lookup=True, progress=progress)
    assert not progress.called


@pytest.mark.parametrize(("name", "draft"), [("llama", "mistral"), ("hybrids/qwen3_5_text", None)])
def test_after_warming_up_no_step_builds_or_binds(device, name, draft):
    settings = {"num_blocks": 16, "max_sequences": 4, **SMALL}
    llm = pagedcl.LLM(unpack(name), device, draft_model=draft and unpack(draft), **settings)
    [running] = llm.submit(prompts(20)[0], max_new_tokens=9, ignore_eos=True)
    for _ in range(4):
        llm.step()
    llm.warm_up()
    programs = len(device.programs)
    with (
        mock.patch.object(Executable, "bind", side_effect=AssertionError("a step was bound")),
        mock.patch.object(
            launch.Launch, "_make_own_kernel", autospec=True, side_effect=launch.Launch._make_own_kernel
        ) as made,
    ):
        llm.generate(prompts(1, 2, 37, 5, 9), 7, ignore_eos=True)
        llm.generate(prompts(3), 12, temperature=1, top_p=0.9, logprobs=1, presence_penalty=1, n=3)
    assert len(device.programs) == programs and not made.called
    [plain] = pagedcl.LLM(unpack(name), device, **settings).generate(prompts(20), 9, ignore_eos=True)
    assert running.completion.token_ids == plain.token_ids


@pytest.mark.parametrize("limits", [(2048, 256, 256), (700, 600, 600), (37, 3, 24), (1, 1, 1)])
def test_the_buckets_within_limits_are_all_listed(limits):
    listed, random = set(Bucket.all_up_to(*limits)), np.random.default_rng(0)
    for _ in range(3000):
        tokens = int((limits[0] + 1) ** random.random())
        sequences = int(random.integers(1, min(tokens, limits[1]) + 1))
        rows = int((min(tokens, limits[2]) + 2) ** random.random()) - 1
        assert Bucket.holding(tokens, sequences, 99, rows, tokens == sequences) in listed


def test_the_benchmarks_report_and_check_their_tokens(tmp_path, capsys):
    folder = str(write_chat_model(tmp_path))
    sizes = ["--cached=9", "--steps=1", "--new-tokens=9", "--repeats=1", "--tasks", "explain"]
    with mock.patch.object(pagedcl.LLM, "warm_up"), mock.patch.object(speculation, "LONGEST_DRAFT", 2):
        speculation.main([folder, "--draft", folder, *sizes])
    report = capsys.readouterr().out
    assert report.count("| same |") == 3 + 3 and "DIFFER" not in report
    sampling.main(["--vocabulary=3000", "--rows=2", "--rounds=1"])
    assert capsys.readouterr().out.count("\n| 2 |") == len(sampling.CASES)
