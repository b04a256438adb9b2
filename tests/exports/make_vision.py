"""Makes the archives of tiny vision models, in archives/vision. It needs what make_tiny.py needs, with
optimum-intel 2.4 and transformers 5.15:

    python tests/exports/make_vision.py gemma3 gemma4 gemma4_plain qwen3_5 qwen3_5_moe

The models that read images are left as empty files. Each archive also has transformers.json: some prompts,
and the tokens that transformers generates from them.
"""

import argparse
import json
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from make_tiny import GROUPED, MIXED_WINDOWS, QWEN_EXPERTS, SIZES, TOKENS, anonymous

TASK = "image-text-to-text"
TOWER = {"hidden_size": 16, "intermediate_size": 16}
LAYERS = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_TEXT = GROUPED | MIXED_WINDOWS | {"sliding_window": 16, "global_head_dim": 32, "intermediate_size": 32}
GEMMA4 = {
    "vision_config": LAYERS
    | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 64},
    "image_token_id": 127,
    "video_token_id": 126,
    "audio_token_id": 125,
}
ARCHITECTURES = {
    "gemma3": {
        "text_config": GROUPED | MIXED_WINDOWS,
        "vision_config": LAYERS | {"image_size": 16, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": 127,
    },
    # Like the small ones: inputs for each layer, and late layers that read the keys of earlier ones.
    "gemma4": GEMMA4
    | {
        "text_config": GEMMA4_TEXT
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * MIXED_WINDOWS["layer_types"],
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": 128,
            "hidden_size_per_layer_input": 16,
            "final_logit_softcapping": 30.0,
        }
    },
    # Like the large ones: neither of those, and an image's tokens see each other.
    "gemma4_plain": GEMMA4
    | {
        "text_config": GEMMA4_TEXT
        | {
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
    },
    "qwen3_5": {
        "text_config": GROUPED
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 8,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
                "mrope_interleaved": True,
            },
        },
        "vision_config": TOWER
        | {
            "depth": 1,
            "num_heads": 2,
            "patch_size": 16,
            "out_hidden_size": 64,
            "num_position_embeddings": 16,
        },
        "image_token_id": 127,
        "video_token_id": 126,
        "vision_start_token_id": 125,
        "vision_end_token_id": 124,
    },
}
ARCHITECTURES["qwen3_5_moe"] = ARCHITECTURES["qwen3_5"] | {
    "text_config": ARCHITECTURES["qwen3_5"]["text_config"]
    | QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 32}
}
PROMPTS = [[1, 17, 42], [1, *range(30, 100, 3)]]  # the second is longer than any window
NEW_TOKENS = 12


def random_model(name):
    settings = dict(ARCHITECTURES[name])
    settings["text_config"] = SIZES | TOKENS | settings["text_config"]
    # With tied weights, a random model only repeats its last token.
    settings["tie_word_embeddings"] = settings["text_config"]["tie_word_embeddings"] = False
    config = transformers.AutoConfig.for_model(name.removesuffix("_plain"), **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # as in make_tiny.py
            centre = float(bool((parameter == 1).all()))
            parameter.copy_(centre + torch.round(torch.randn_like(parameter) * 0.15 * 16) / 16)
    return model


def greedy_tokens(model, prompt):
    tokens = torch.tensor([prompt])
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            logits = model(input_ids=tokens, use_cache=False).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        if tokens[0, -1] == model.config.image_token_id:  # what follows would no longer be text alone
            break
    return tokens[0, len(prompt) :].tolist()


def make(name, archives):
    from optimum.exporters.openvino import export_from_model
    from optimum.intel import OVConfig

    model = random_model(name)
    reference = {"prompts": PROMPTS, "answers": [greedy_tokens(model, prompt) for prompt in PROMPTS]}
    with tempfile.TemporaryDirectory() as folder:
        export_from_model(model, folder, task=TASK, ov_config=OVConfig(dtype="fp16"))
        Path(folder, "transformers.json").write_text(json.dumps(reference))
        for path in Path(folder).glob("openvino_vision_*"):
            path.write_bytes(b"")
        with tarfile.open(archives / f"{name}.tar.xz", "w:xz") as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--into", type=Path, default=Path(__file__).parent / "archives" / "vision")
    arguments = parser.parse_args()
    arguments.into.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        make(name, arguments.into)
