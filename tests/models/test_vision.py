"""Tiny vision models as optimum-intel exports them (see make_vision.py), with no fallback."""

import json
import os
import shutil
import sys
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from fastapi.testclient import TestClient

import pagedcl
from pagedcl.api.dense_detour import DenseDetour
from pagedcl.cli import main
from pagedcl.server.app import create_app
from pagedcl.transformations import page_attention
from pagedcl.transformations.graph import consumers
from pagedcl.transformations.images import Images
from tests.exports import unpack
from tests.models.folders import write_tokenizer
from tests.models.test_llm import F32
from tests.oracle import count_nodes, on_cpu, on_device, relative_error

LANGUAGE_MODEL = "openvino_language_model.xml"
ADVICE = "OVModelForVisualCausalLM"
NO_IMAGE, IMAGE, HUGE_IMAGE = slice(0), slice(1, 5), slice(1, 19)  # the last is longer than any window
# New tokens, and beam_idx. The prompt is longer than any window.
STEPS = [(19, [0, 1]), (1, [1, 0]), (6, [0, 0]), (1, [0, 1])]


@cache
def folder_of(name):
    return write_tokenizer(unpack(f"vision/{name}"))


@cache
def llm_of(name):
    return pagedcl.LLM(folder_of(name), config=F32, num_blocks=8, max_batched_tokens=16)


@cache
def ours(name):
    return on_device(folder_of(name) / LANGUAGE_MODEL)


@cache
def oracle(name):
    return on_cpu(folder_of(name) / LANGUAGE_MODEL)


@pytest.fixture
def detours(monkeypatch):
    """Why each step that was not paged ran as it is written."""
    reasons, run = [], DenseDetour.run

    def noting(*arguments):
        reasons.append(str(arguments[-1]))
        return run(*arguments)

    monkeypatch.setattr(DenseDetour, "run", noting)
    return reasons


def infer(request, name, mask, new, beam=(0, 1), image=NO_IMAGE, kinds=0):
    """The logits of random embeddings. Positions on several axes differ, as an image's do."""
    config = json.loads((folder_of(name) / "config.json").read_text())["text_config"]
    random, tokens = np.random.default_rng(mask.shape), (len(mask), new)
    per_layer = config["num_hidden_layers"], config.get("hidden_size_per_layer_input", 0)
    inputs = {
        "inputs_embeds": random.standard_normal((*tokens, config["hidden_size"]), np.float32),
        "per_layer_inputs": random.standard_normal((*tokens, *per_layer), np.float32),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -new:],
        "token_type_ids": np.full(tokens, kinds, np.int64),
        "beam_idx": np.array(beam, np.int32),
    }
    inputs["token_type_ids"][0, image] = 1
    if "mrope_section" in config["rope_parameters"]:
        inputs["position_ids"] = np.stack([inputs["position_ids"], *random.integers(0, 30, (3, *tokens))])
    logits = request.infer({port.any_name: inputs[port.any_name] for port in request.model_inputs})[0]
    return logits[mask[:, -new:] == 1].copy()


def padded_mask(length):
    return (np.arange(length) >= np.array([[0], [3]])).astype(np.int64)


def conversation(compiled, name, image=NO_IMAGE):
    """The image is in the first row of each step that has room for it."""
    request, mask, logits = compiled.create_infer_request(), None, []
    for new, beam in STEPS:
        mask = padded_mask(new) if mask is None else np.pad(mask[beam], [(0, 0), (0, new)], constant_values=1)
        logits.append(infer(request, name, mask, new, beam, image))
    return np.concatenate(logits)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_plain", "qwen3_5", "qwen3_5_moe"])
def test_text_gets_the_tokens_of_transformers(name):
    prompts, answers = json.loads((folder_of(name) / "transformers.json").read_text()).values()
    generated = llm_of(name).generate(prompts, 12, temperature=0, ignore_eos=True)
    assert [done.token_ids[: len(answer)] for done, answer in zip(generated, answers, strict=True)] == answers


def test_a_command_and_the_server_answer_text_and_explain_images(capsys):
    llm, question = llm_of("gemma3"), [{"role": "user", "content": "hello"}]
    expected = llm.generate([question], 4, temperature=0)[0].text
    flags = ["--precision=f32", "--max-batched-tokens=16", "--max-new-tokens=4", "--temperature=0"]
    assert main(["generate", str(folder_of("gemma3")), "hello", *flags]) == 0
    assert capsys.readouterr().out == f"{expected}\n" != "\n"

    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for prompt in picture, [question[0] | {"images": ["cat.png"]}]:
        with pytest.raises(pagedcl.InputError, match=ADVICE):
            llm.generate([prompt])
    with TestClient(create_app(llm, "tiny")) as client:
        body = {"model": "tiny", "max_tokens": 4, "temperature": 0}
        answer, refusal = (
            client.post("/v1/chat/completions", json=body | {"messages": messages})
            for messages in (question, picture)
        )
    assert answer.json()["choices"][0]["message"]["content"] == expected
    assert refusal.status_code == 400
    assert ADVICE in refusal.json()["error"]["message"]


@pytest.mark.parametrize(("name", "paged_layers"), [("gemma3", 2), ("gemma4", 4), ("qwen3_5", 1)])
def test_core_pages_the_language_model(name, paged_layers):
    assert count_nodes(ours(name).get_runtime_model(), "PagedAttention") == paged_layers
    expected = conversation(oracle(name), name)
    assert relative_error(conversation(ours(name), name), expected) < 5e-3


@pytest.mark.parametrize("name", ["gemma3", "gemma4_plain"])
def test_the_tokens_of_an_image_see_each_other(name, detours):
    expected = conversation(oracle(name), name, IMAGE)
    assert relative_error(conversation(oracle(name), name), expected) > 0.1
    assert relative_error(conversation(ours(name), name, IMAGE), expected) < 5e-3
    assert not detours


@pytest.mark.parametrize("name", ["gemma3", "gemma4_plain"])
@pytest.mark.parametrize(("past", "most_tokens"), [(0, 2048), (0, 7), (4, 7), (25, 2048)])
def test_several_images_are_paged_and_never_cut(name, past, most_tokens, detours, monkeypatch):
    """One is as long as Gemma 3's window, and longer than a step. After 4 tokens, the exports shift them."""
    kinds = [list(map(int, row)) for row in ("1101111111102203311", "0001122011101011110")]
    monkeypatch.setattr(ours(name).runtime.cache, "most_tokens", most_tokens)

    def logits(compiled):
        request = compiled.create_infer_request()
        if past:
            infer(request, name, padded_mask(past), past)
        prompt = infer(request, name, padded_mask(past + 19), 19, kinds=kinds)
        return np.concatenate([prompt, infer(request, name, padded_mask(past + 20), 1)])

    assert relative_error(logits(ours(name)), logits(oracle(name))) < 5e-3
    assert not detours


@pytest.mark.parametrize(
    ("kinds", "reason"),
    [
        ("0000111111111000000", "an image of 9 tokens"),
        ("0011110000000000000", "padding in an image"),
        ("0000440000000000000", "values other than 0 to 3"),
    ],
)
def test_kinds_that_are_not_proved_run_as_written(kinds, reason, detours):
    def logits(compiled):
        request = compiled.create_infer_request()
        prompt = infer(request, "gemma3", padded_mask(19), 19, kinds=list(map(int, kinds)))
        return np.concatenate([prompt, infer(request, "gemma3", padded_mask(20), 1)])

    assert relative_error(logits(ours("gemma3")), logits(oracle("gemma3"))) < 5e-3
    [refusal] = detours
    assert reason in refusal


def put_zeros_first(kinds):
    """The exports pad the kinds to the length of the sequence at their end."""
    [pad] = [node for node in consumers(kinds) if node.get_type_name() == "Pad"]
    _, before, after, *_ = pad.input_values()
    pad.set_argument(1, after)
    pad.set_argument(2, before)


def changed_by(function):
    def change(kinds):
        readers, changed = kinds.get_target_inputs(), function(kinds).output(0)
        for reader in readers:
            reader.replace_source_output(changed)

    return change


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("gemma4_plain", lambda _: None, Images((1, 2), from_start=True, longest=16, layers=(0,))),
        ("gemma3", put_zeros_first, Images((1, 2), False, 8, (0, 1))),
        ("gemma3", changed_by(lambda kinds: ops.multiply(kinds, kinds)), Images((1,), True, 8, (0, 1))),
        ("gemma3", changed_by(lambda kinds: ops.cumsum(kinds, np.int64(1))), None),
    ],
)
def test_the_proof_finds_what_kinds_mean(name, change, expected):
    model = ov.Core().read_model(folder_of(name) / LANGUAGE_MODEL)
    change(model.input("token_type_ids"))
    rewrite = page_attention(model)
    assert rewrite.paged
    assert rewrite.images == expected


def test_a_saved_paged_model_refuses_kinds(tmp_path, capsys):
    path = tmp_path / "paged.xml"
    assert main(["transform", str(folder_of("gemma3") / LANGUAGE_MODEL), "-o", str(path)]) == 0
    assert "for text only" in capsys.readouterr().out
    with pytest.raises(pagedcl.InputError, match="token_type_ids"):
        on_device(path).create_infer_request().infer({"token_type_ids": np.ones(4, np.int64)})


def test_padding_that_was_dropped_stays_hidden_around_an_image():
    request = ours("gemma3").create_infer_request()
    infer(request, "gemma3", padded_mask(19), 19)
    for length in 38, 57:
        for image in NO_IMAGE, IMAGE, HUGE_IMAGE:
            with pytest.raises(pagedcl.InputError, match="shows a token that an earlier step hid"):
                infer(request, "gemma3", np.ones((2, length), np.int64), 19, image=image)
        infer(request, "gemma3", padded_mask(length), 19, image=HUGE_IMAGE)


def test_an_image_that_the_export_lays_over_dropped_padding_is_refused():
    request = ours("gemma3").create_infer_request()
    infer(request, "gemma3", padded_mask(4), 4)
    with pytest.raises(pagedcl.InputError, match="token_type_ids shows a token that an earlier step hid"):
        infer(request, "gemma3", padded_mask(10), 6, kinds=[0, 0, 1, 1, 1, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not say which file is mapped")
def test_an_image_never_runs_on_weights_that_have_changed(tmp_path):
    shutil.copytree(folder_of("gemma3"), tmp_path, dirs_exist_ok=True)
    weights = (tmp_path / LANGUAGE_MODEL).with_suffix(".bin")
    content, status = weights.read_bytes(), weights.stat()
    compiled = on_device(tmp_path / LANGUAGE_MODEL)

    def logits(image):
        compiled.release_memory()
        return infer(compiled.create_infer_request(), "gemma3", padded_mask(19), 19, image=image)

    def overwrite(content):
        weights.write_bytes(content)
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))

    text, picture = logits(NO_IMAGE), logits(HUGE_IMAGE)
    for changed, culprit in [(content[::-1], "a weight"), (b"", weights.name)]:
        overwrite(changed)
        with pytest.raises(pagedcl.InputError, match=f"{culprit} has changed since the model was compiled"):
            logits(HUGE_IMAGE)
        np.testing.assert_array_equal(logits(NO_IMAGE), text)
    overwrite(content)
    weights.unlink()  # a file that is deleted or replaced stays mapped as it was
    weights.write_bytes(b"")
    np.testing.assert_array_equal(logits(HUGE_IMAGE), picture)
