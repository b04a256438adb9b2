"""Makes the archives of tiny exports that the tests read. It needs torch; the tests do not.

Install requirements.txt as it says, then:

    python tests/exports/make_tiny.py llama llama_int4 qwen2 ...

The exporters accept a few models only with other packages. Install those in a folder with
`pip install --no-deps --target FOLDER`, and put that folder on PYTHONPATH:

    gemma, gemma2, gemma3_text   transformers==4.57.6 huggingface_hub==0.36.2
    names that end in _onnx      those, optimum==2.1.0 optimum-onnx==0.1.0 onnx onnxruntime protobuf ml_dtypes
    deepseek_v3, deepseek_v3_moe transformers==4.53.3 huggingface_hub==0.36.2 tokenizers==0.21.4

Each exporter spells mixtures of experts in its own way, so they go `--into` folders of archives/experts:

    current/   optimum-intel==2.4.0 transformers==5.15.1 huggingface_hub==1.33.0; deepseek_v3 as above
    old/       requirements.txt as it is
    v4/        transformers==4.57.6 huggingface_hub==0.36.2

Two endings choose code that the exporter has for other models: _grouped its GroupedMatMul, and _sorted what
it puts in place of the hub's code for DeepSeek.
"""

import argparse
import tarfile
import tempfile
import types
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import transformers

TASK = "text-generation-with-past"
# The same sizes everywhere, so that the models share compiled kernels.
SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = {"intermediate_size": 128, "max_position_embeddings": 512}
GROUPED = DENSE | {"num_key_value_heads": 2, "head_dim": 16}
WINDOW = {"sliding_window": 8}
MIXED_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 2,
}

ARCHITECTURES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | WINDOW,
    "gemma2": GROUPED | MIXED_WINDOWS | {"query_pre_attn_scalar": 24},
    "phi3": GROUPED,
    "gpt2": {"n_positions": 512, "n_inner": 128},
    "gpt_neox": DENSE,
    "falcon": {"ffn_hidden_size": 128},
    "bloom": {},
    "mpt": {"max_seq_len": 512},
    "gpt_oss": GROUPED | MIXED_WINDOWS | EXPERTS,
    "deepseek_v3": DENSE | LATENT,
    "deepseek_v3_moe": DENSE | LATENT | ROUTED,
    "gemma": GROUPED,
    "gemma3_text": GROUPED | MIXED_WINDOWS,
    "phi": DENSE,
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "max_position_embeddings": 512},
    "gptj": {"n_positions": 512, "n_inner": 128, "rotary_dim": 8},
    "stablelm": GROUPED,
    "olmo2": GROUPED,
    "granite": GROUPED | {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "mixtral": GROUPED | EXPERTS,
    "xglm": {"ffn_dim": 128, "max_position_embeddings": 512},
    "starcoder2": GROUPED | WINDOW,
    "qwen3_moe": GROUPED | QWEN_EXPERTS,
    "qwen2_moe": GROUPED | QWEN_EXPERTS | {"norm_topk_prob": False, "shared_expert_intermediate_size": 32},
    "granitemoe": GROUPED | EXPERTS | {"attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "phimoe": GROUPED | EXPERTS,
}
WEIGHT_FORMATS = {
    "int8": {"bits": 8},
    "int4": {"bits": 4, "group_size": 32, "ratio": 1.0},
    "nf4": {"bits": 4, "dtype": "nf4", "group_size": 32, "ratio": 1.0},
    "mxfp4": {"bits": 4, "dtype": "mxfp4", "group_size": 32, "ratio": 1.0},
}


def random_model(architecture):
    settings = SIZES | TOKENS | ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture.replace("v3_moe", "v3"), **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Large enough for attention to matter, and coarse enough to compress. Norms stay near 1.
            centre = float(bool((parameter == 1).all()))
            parameter.copy_(centre + torch.round(torch.randn_like(parameter) * 0.15 * 16) / 16)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.copy_(torch.round(torch.randn_like(buffer) * 0.15 * 16) / 16)
    return model


def spelling_experts(model, spelling):
    from optimum.exporters.openvino import model_patcher

    if spelling == "grouped":
        return mock.patch.object(
            model_patcher, "register_ov_batched_mm", model_patcher.register_ov_grouped_mm
        )
    if spelling == "sorted":
        for block in (module for module in model.modules() if hasattr(module, "moe")):
            block.moe = types.MethodType(model_patcher.deepseek_moe_infer, block)
            block.ep_rank, block.experts_per_rank = 0, len(block.experts)
    return nullcontext()


def export_ir(model, folder, weight_format):
    from optimum.exporters.openvino import export_from_model, model_configs, model_patcher
    from optimum.intel import OVConfig, OVModelForCausalLM, OVWeightQuantizationConfig

    # The stock patcher for this architecture is written for the code on the hub, not for transformers'.
    model_configs.DeepseekOpenVINOConfig._MODEL_PATCHER = model_patcher.OVDecoderModelPatcher
    if not weight_format:
        export_from_model(model, folder, task=TASK, ov_config=OVConfig(dtype="fp16"))
        return
    with tempfile.TemporaryDirectory() as plain:
        export_ir(model, plain, "")
        compression = OVWeightQuantizationConfig(**WEIGHT_FORMATS[weight_format])
        compressed = OVModelForCausalLM.from_pretrained(plain, quantization_config=compression, compile=False)
        compressed.save_pretrained(folder)


def export_onnx(model, folder):
    from optimum.exporters.onnx import onnx_export_from_model

    onnx_export_from_model(model, folder, task=TASK, do_validation=False)


def anonymous(entry):
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    return entry


def make(name, archives):
    variant = next((suffix for suffix in ("onnx", *WEIGHT_FORMATS) if name.endswith(f"_{suffix}")), "")
    plain = name.removesuffix(f"_{variant}")
    spelling = next((suffix for suffix in ("grouped", "sorted") if plain.endswith(f"_{suffix}")), "")
    model = random_model(plain.removesuffix(f"_{spelling}"))
    with tempfile.TemporaryDirectory() as folder, spelling_experts(model, spelling):
        if variant == "onnx":
            export_onnx(model, folder)
        else:
            export_ir(model, folder, variant)
        with tarfile.open(archives / f"{name}.tar.xz", "w:xz") as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", help="an architecture, perhaps with _onnx or a format: _int4")
    parser.add_argument("--into", type=Path, default=Path(__file__).parent / "archives")
    arguments = parser.parse_args()
    arguments.into.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        make(name, arguments.into)
