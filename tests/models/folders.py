"""Model folders for tests, made from the tiny exports."""

import json
import re
import shutil
import string

import numpy as np
import openvino as ov
from safetensors.numpy import save_file

from tests.exports import VOCABULARY, model_path, unpack

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EURO = [99, 100, 101]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTE_VOCABULARY = 290


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def added_token(content, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"content": content, **usual, **flags}


def config_of(name):
    return json.loads((unpack(name) / "config.json").read_text(encoding="utf-8"))


def tensors_of(name):
    """An export's weights under their names in a checkpoint, found by the modules that use them."""
    tensors = {}
    for node in ov.Core().read_model(model_path(name)).get_ops():
        if match := re.fullmatch(r"__module\.([\w.]+)/aten::(\w+)/(\w+)", node.get_friendly_name()):
            module, function, op = match.groups()
            for value in node.input_values():
                source = value.get_node()
                source = source.input_value(0).get_node() if source.get_type_name() == "Convert" else source
                if source.get_type_name() == "Constant" and source.data.size >= 16:
                    kind = "bias" if (function, op) == ("linear", "Add") else "weight"
                    tensors[f"{module}.{kind}"] = np.squeeze(source.data).copy()
    return {name: tensor for name, tensor in tensors.items() if "rotary" not in name}


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    files = [f"model-{index}.safetensors" for index in range(shards)] if shards > 1 else ["model.safetensors"]
    homes = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder


def with_vision_tower(config, tensors):
    """A qwen3_5_text checkpoint laid out as Qwen publishes it, with a little of each part that text skips."""
    unused = {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    whole = {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": config | unused | {"mlp_only_layers": [], "eos_token_id": 5},
        "vision_config": {"depth": 1},
        "image_token_id": 6,
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }
    renamed = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
    others = ("model.visual.pos_embed.weight", "mtp.fc.weight")
    return whole, renamed | {name: np.ones((2, 2), np.float32) for name in others}


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """In SentencePiece's style: ASCII characters, a few words, and the three bytes of the euro sign."""
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, "▁", *string.printable[:94], "\n", "<0xE2>", "<0x82>", "<0xAC>"]
    merges = [["▁", letter] for letter in string.ascii_lowercase][: VOCABULARY - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    text = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 5, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "added_tokens": [{"id": id, **added_token(token)} for id, token in enumerate(special)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": text,
            "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: id for id, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    write_json(folder / "tokenizer.json", tokenizer)
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": chat_template}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def write_byte_tokenizer(folder, chat_template=CHATML, **settings):
    """In GPT-2's style: every byte, a few words, and the special tokens of ChatML."""
    tokens = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    merges = [["Ġ", letter] for letter in string.ascii_lowercase] + [["<", "|"], ["i", "m"], ["Ċ", "Ċ"]]
    tokens += ["".join(pair) for pair in merges]
    added = [added_token(text) for text in ("<|endoftext|>", "<|im_start|>", "<|im_end|>")]
    added += [added_token(text, special=False) for text in ("<think>", "</think>")]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, **token} for id, token in enumerate(added, len(tokens))],
        **dict.fromkeys(("pre_tokenizer", "post_processor", "decoder"), step),
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"chat_template": chat_template, **settings})
    return folder


def write_chat_model(folder):
    """The tiny Llama export with a tokenizer. It talks nonsense, but always the same nonsense."""
    return write_tokenizer(shutil.copytree(unpack("llama"), folder, dirs_exist_ok=True))
