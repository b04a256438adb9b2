"""Our reading of tokenizers, templates, configs and checkpoints, against transformers' on the same folders.

transformers cannot be installed beside version 1 of tokenizers, so it is asked once, in a process of its own.
"""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

import pagedcl
from pagedcl.engine.defaults import default_options
from pagedcl.engine.prompts import token_ids
from pagedcl.loading import LlamaConfig, Tokenizer, load_model
from tests.models.folders import (
    BYTE_VOCABULARY,
    CHATML,
    added_token,
    edit_json,
    with_vision_tower,
    write_byte_tokenizer,
    write_checkpoint,
    write_json,
    write_tokenizer,
)
from tests.subgraph.graphs import EXACT

WORDS = [*"ab.!<>|[]\"'\n", " ", " ", "  ", "fox", " the", "12", "<|im_", "<think>", "</think>", "{{ 1 }}"]
TOKENS = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<new>", "<other>", "<pad>"]
NAMES = (
    "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}|{{ extra_special_tokens }}" + CHATML
)
THINKING = (
    "{% for message in messages %}<|im_start|>{{ message.content.split('</think>')[-1] | trim }}"
    "{% if '<think>' in message.content %}<|endoftext|>{% endif %}<|im_end|>{% endfor %}"
)
NEW = BYTE_VOCABULARY
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
PREPEND = {"type": "Prepend", "prepend": "▁"}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
OLD_LLAMA = {"normalizer": {"type": "Sequence", "normalizers": [PREPEND, REPLACE]}, "pre_tokenizer": None}


def settings(write=write_byte_tokenizer, files=None, **given):
    return write, {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **given},
        **(files or {}),
    }


def pieces(files=None, **given):
    return settings(write_tokenizer, files, eos_token="</s>", **given)


TOKENIZERS = {
    "bytes": settings(),
    "pieces": pieces(),
    "only in added_tokens_decoder": settings(
        added_tokens_decoder={NEW: added_token("<new>"), NEW + 1: added_token("<other>", special=False)}
    ),
    "other flags in added_tokens_decoder": settings(
        added_tokens_decoder={NEW - 3: added_token("<|im_end|>", lstrip=True, rstrip=True)}
    ),
    "added_tokens.json": settings(
        files={"added_tokens.json": {"<other>": NEW + 1, "<new>": NEW}}, eos_token="<new>"
    ),
    "added_tokens.json is outdated": settings(
        files={"added_tokens.json": {"<new>": NEW}}, added_tokens_decoder={}
    ),
    "special_tokens_map.json wins": settings(
        files={"special_tokens_map.json": {"eos_token": added_token("<|im_end|>"), "pad_token": "<pad>"}},
        eos_token="<|endoftext|>",
        chat_template=NAMES,
    ),
    "special_tokens_map.json is outdated": settings(
        files={"special_tokens_map.json": {"bos_token": "<new>"}},
        added_tokens_decoder={},
        chat_template=NAMES,
    ),
    "named tokens": settings(
        image_token="<new>", pad_token="<pad>", bos_token="<s>", eos_token="</think>", chat_template=NAMES
    ),
    "extra tokens": settings(extra_special_tokens=["<new>"], chat_template=NAMES),
    "extra tokens by name": settings(extra_special_tokens={"image_token": "<new>"}, chat_template=NAMES),
    "additional tokens": settings(additional_special_tokens=["<other>", "<new>"]),
    "split_special_tokens": settings(split_special_tokens=True),
    "the class's tokens": settings(tokenizer_class="GPT2Tokenizer", chat_template=NAMES),
    "the model type's tokens": settings(
        files={"config.json": {"model_type": "gpt2"}}, tokenizer_class=None, chat_template=NAMES
    ),
    "add_prefix_space": settings(tokenizer_class="GPT2TokenizerFast", add_prefix_space=True),
    "add_prefix_space without a class": settings(add_prefix_space=True),
    "add_bos_token": settings(bos_token="<|endoftext|>", add_bos_token=True),
    "llama": pieces({"tokenizer.json": OLD_LLAMA}, **LLAMA),
    "llama, legacy": pieces(**LLAMA, legacy=True),
    "llama, no prefix": pieces(**LLAMA, add_prefix_space=False),
    "llama, no start token": pieces(**LLAMA, add_bos_token=False, add_eos_token=True),
    "mistral": pieces({"tokenizer.json": OLD_LLAMA, "config.json": {"model_type": "mistral"}}, **LLAMA),
    "no tools": settings(
        chat_template="{% if tools is not none %}T{% endif %}{% if documents is none %}D{% endif %}" + CHATML
    ),
    "thinking": settings(chat_template=THINKING),
    "json": settings(chat_template="{{ messages | tojson(indent=1) }}{{ 'é' | tojson(true) }}{{ messages }}"),
    "generation's scope": settings(
        chat_template="{% set x = 1 %}{% generation %}{% set x = 2 %}{% endgeneration %}{{ x }}" + CHATML
    ),
    "named templates": settings(
        chat_template=[{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHATML}]
    ),
    "templates in a dict": settings(chat_template={"default": CHATML}),
    "a template's own file": settings(files={"chat_template.jinja": THINKING + "\r\n \n"}),
    "additional templates": settings(files={"additional_chat_templates/default.jinja": THINKING}),
}

SMALL = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TUNED_YARN = YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TIED = {"tie_word_embeddings": True}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "num_attention_heads": 8,
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 16},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 8},
}
OTHER_DELTA_NET = DELTA_NET | {
    **{"layer_types": None, "full_attention_interval": 2, "linear_conv_kernel_dim": 3},
    **{"attention_bias": True, "rms_norm_eps": 0.01, "partial_rotary_factor": 0.5},
    "rope_parameters": YARN | {"mrope_section": [2, 1, 1]},
}
# The family, the options in config.json, the tensor to leave out, and generation_config.json.
MODELS = {
    **{family: (family, {}, None, None) for family in ("llama", "mistral", "qwen2", "qwen3")},
    "stacked experts": ("qwen3_moe", EXPERTS | WINDOWS | {"norm_topk_prob": True}, None, None),
    "a tensor an expert": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}, None, None),
    "a layer without experts": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}, None, None),
    "qwen3_5": ("qwen3_5", DELTA_NET | TIED, "lm_head.weight", None),
    "qwen3_5_text": ("qwen3_5_text", OTHER_DELTA_NET, None, None),
    "null is not absent": ("qwen2", {"num_key_value_heads": None, "num_attention_heads": 4}, None, None),
    "windows": ("qwen3", WINDOWS | {"head_dim": 8}, None, None),
    "windows that are off": ("qwen2", {"sliding_window": 0, "max_window_layers": 0}, None, None),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 16}, None, None),
    "yarn": ("qwen3", {"rope_scaling": YARN, "head_dim": 32}, None, None),
    "yarn, tuned": ("llama", {"rope_parameters": TUNED_YARN, "head_dim": 32}, None, None),
    "yarn, with a gain": ("qwen2", {"rope_scaling": YARN | {"attention_factor": 0.8}}, None, None),
    "tied": ("llama", TIED, "lm_head.weight", None),
    "tied, with another head": ("llama", TIED, None, None),
    "tied, with only the head": ("llama", TIED, "model.embed_tokens.weight", None),
    "samples": ("llama", {}, None, {"do_sample": True, "temperature": 0.5, "min_p": 0.1}),
    "greedy": ("llama", {}, None, {"temperature": 0.5, "repetition_penalty": 1.5, "max_new_tokens": 7}),
    "settings in config.json": ("llama", {"do_sample": True, "top_p": 0.5, "num_beams": 1}, None, None),
    "outdated settings in config.json": ("llama", {"repetition_penalty": 2.0}, None, {"eos_token_id": 5}),
}
IDS = list(range(3, 27))


def random_texts(words, count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(words, k=draw.randint(1, 12))) for _ in range(count)]


TEXTS = random_texts(WORDS + TOKENS, 100, seed=0)
ORDINARY = random_texts(WORDS, 120, seed=1)
CHATS = [
    [
        {"role": role, "content": ORDINARY[3 * index + turn]}
        for turn, role in enumerate(("user", "assistant", "user"))
    ]
    for index in range(40)
]


def write_tokenizer_case(folder, write, files):
    write(folder)
    edit_json(folder / "tokenizer.json", truncation=None)
    write_json(folder / "config.json", {"model_type": "llama"})
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode())
        else:
            edit_json(path, **content) if path.exists() else write_json(path, content)


def write_model_case(folder, family, options, left_out, generation):
    config = {"model_type": "qwen3_5_text" if family == "qwen3_5" else family, **SMALL, **options}
    # transformers refuses a tensor whose shape is not the one that it reads from the config.
    sizes = {*SMALL, *EXPERTS, "decoder_sparse_step", "mlp_only_layers"}
    plain = {name: value for name, value in config.items() if name in sizes or "head" in name}
    if family.startswith("qwen3_5"):
        plain = config | {"tie_word_embeddings": False}
    apart = ["model.layers.1.mlp.experts.0.up_proj.weight"] if "decoder_sparse_step" in options else []
    shapes = LlamaConfig.parse({"model_type": family, "num_attention_heads": 32, **plain}).tensor_shapes(
        apart
    )
    draw = np.random.default_rng(0)
    tensors = {name: draw.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    tensors.pop(left_out, None)
    if family == "qwen3_5":
        config, tensors = with_vision_tower(config, tensors)
    write_checkpoint(folder, config, tensors)
    if generation:
        write_json(folder / "generation_config.json", generation)


def check_tokenizer(folder, expected):
    tokenizer = Tokenizer(folder)
    assert [tokenizer.encode(text) for text in TEXTS] == expected["ids"]
    assert [tokenizer.decode(ids) for ids in expected["ids"]] == expected["decoded"]
    assert tokenizer.eos_token_id == expected["eos"]
    for chat, ids in zip(CHATS, expected["chats"], strict=True):
        if folder.name != "named tokens" or "</think>" not in str(chat):  # which is its end token
            assert token_ids(chat, tokenizer, vocabulary=1000) == ids


def check_model(folder, expected):
    source, ids = load_model(folder), np.array([IDS])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids - IDS[0]}
    logits = ov.Core().compile_model(source.graph, "CPU", EXACT)(inputs | {"beam_idx": np.zeros(1, np.int32)})
    np.testing.assert_allclose(logits[0][0], expected["logits"], atol=1e-4)
    assert source.trained_context == expected["context"]

    options, theirs = default_options(source.generation_config), expected["generation"]
    assert options.max_new_tokens == (theirs["max_new_tokens"] or 64)
    assert options.repetition_penalty == theirs["repetition_penalty"]
    assert options.temperature == (theirs["temperature"] if theirs["do_sample"] else 0)
    if theirs["do_sample"]:
        assert (options.top_k, options.top_p, options.min_p) == (
            theirs["top_k"],
            theirs["top_p"],
            theirs["min_p"] or 0,
        )


@pytest.mark.export
def test_every_folder_is_read_as_transformers_reads_it(tmp_path):
    """One test, so that transformers is imported once however the tests are spread over processes."""
    checks = {}
    for cases, write, check in (
        (TOKENIZERS, write_tokenizer_case, check_tokenizer),
        (MODELS, write_model_case, check_model),
    ):
        for name, description in cases.items():
            folder = tmp_path / check.__name__ / name
            folder.mkdir(parents=True)
            write(folder, *description)
            checks[str(folder)] = check
    models = [folder for folder, check in checks.items() if check is check_model]
    tokenizers = [folder for folder in checks if folder not in models]
    asked = {"texts": TEXTS, "chats": CHATS, "ids": IDS, "tokenizers": tokenizers, "models": models}
    write_json(tmp_path / "in.json", asked)
    script = Path(__file__).with_name("ask_transformers.py")
    command = [os.environ["PAGEDCL_EXPORT_PYTHON"], script, tmp_path / "in.json", tmp_path / "out.json"]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    answers, failures = json.loads((tmp_path / "out.json").read_text(encoding="utf-8")), {}
    for folder, check in checks.items():
        try:
            check(Path(folder), answers[folder])
        except (AssertionError, pagedcl.Error) as error:
            failures[folder] = error
    assert not failures, "\n".join(f"{folder}: {str(error)[:300]}" for folder, error in failures.items())
