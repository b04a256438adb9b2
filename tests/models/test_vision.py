"""Tiny vision models as optimum-intel exports them (see make_vision.py), with no fallback."""

import json
import os
import shutil
import sys
from functools import cache

import numpy as np
import pytest
from fastapi.testclient import TestClient

import pagedcl
from pagedcl.cli import main
from pagedcl.server.app import create_app
from tests.exports import unpack
from tests.models.folders import write_tokenizer
from tests.models.test_llm import F32
from tests.oracle import count_nodes, on_cpu, on_device, relative_error

LANGUAGE_MODEL = "openvino_language_model.xml"
ADVICE = "OVModelForVisualCausalLM"
NO_IMAGE, IMAGE = slice(0), slice(1, 5)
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


def infer(request, name, mask, new, beam=(0, 1), image=NO_IMAGE):
    """The logits of random embeddings. Positions on several axes differ, as an image's do."""
    config = json.loads((folder_of(name) / "config.json").read_text())["text_config"]
    random, tokens = np.random.default_rng(mask.shape), (len(mask), new)
    per_layer = config["num_hidden_layers"], config.get("hidden_size_per_layer_input", 0)
    inputs = {
        "inputs_embeds": random.standard_normal((*tokens, config["hidden_size"]), np.float32),
        "per_layer_inputs": random.standard_normal((*tokens, *per_layer), np.float32),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -new:],
        "token_type_ids": np.zeros(tokens, np.int64),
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
    expected = conversation(on_cpu(folder_of(name) / LANGUAGE_MODEL), name)
    assert relative_error(conversation(ours(name), name), expected) < 5e-3


@pytest.mark.parametrize("name", ["gemma3", "gemma4_plain"])
def test_the_tokens_of_an_image_see_each_other(name):
    oracle = on_cpu(folder_of(name) / LANGUAGE_MODEL)
    expected = conversation(oracle, name, IMAGE)
    assert relative_error(conversation(oracle, name), expected) > 0.1
    assert relative_error(conversation(ours(name), name, IMAGE), expected) < 5e-3


def test_padding_that_was_dropped_stays_hidden_around_an_image():
    request = ours("gemma3").create_infer_request()
    infer(request, "gemma3", padded_mask(19), 19)
    for length in 25, 31:
        for image in NO_IMAGE, IMAGE:
            with pytest.raises(pagedcl.InputError, match="shows a token that an earlier step hid"):
                infer(request, "gemma3", np.ones((2, length), np.int64), 6, image=image)
        infer(request, "gemma3", padded_mask(length), 6, image=IMAGE)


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

    text, picture = logits(NO_IMAGE), logits(IMAGE)
    for changed, culprit in [(content[::-1], "a weight"), (b"", weights.name)]:
        overwrite(changed)
        with pytest.raises(pagedcl.InputError, match=f"{culprit} has changed since the model was compiled"):
            logits(IMAGE)
        np.testing.assert_array_equal(logits(NO_IMAGE), text)
    overwrite(content)
    weights.unlink()  # a file that is deleted or replaced stays mapped as it was
    weights.write_bytes(b"")
    np.testing.assert_array_equal(logits(IMAGE), picture)
