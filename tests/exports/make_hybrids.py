"""Makes the tiny exports of models that have recurrent layers, in archives/hybrids/.

    python tests/exports/make_hybrids.py qwen3_5_text granitemoehybrid

It needs what make_tiny.py does, with optimum-intel==2.4.0 and these releases in a folder on PYTHONPATH:

    lfm2         transformers==5.2.0
    qwen3_next   transformers==4.57.6 huggingface_hub==0.36.2
    the others   transformers==5.15.1 huggingface_hub==1.33.0
"""

import argparse
from pathlib import Path

import make_tiny

# A recurrent layer on each side of the attention, so that each kind reads what the other wrote.
THREE_LAYERS = make_tiny.GROUPED | {"num_hidden_layers": 3, "intermediate_size": 32}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
ROPE_AXES = {
    "rope_type": "default",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
HYBRIDS = {
    "qwen3_5_text": DELTA_RULE | {"rope_parameters": ROPE_AXES},
    "qwen3_5_moe_text": DELTA_RULE
    | make_tiny.QWEN_EXPERTS
    | {"rope_parameters": ROPE_AXES, "shared_expert_intermediate_size": 32},
    "qwen3_next": DELTA_RULE | {"mlp_only_layers": [0, 1, 2]},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_expand": 1,
        "mamba_n_heads": 8,
        "mamba_d_head": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "num_local_experts": 0,
        "shared_intermediate_size": 32,
        "attention_multiplier": 0.2,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mamba"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 16,
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", help="an architecture, perhaps with _int8 or _int4")
    parser.add_argument("--into", type=Path, default=Path(__file__).parent / "archives" / "hybrids")
    arguments = parser.parse_args()
    arguments.into.mkdir(parents=True, exist_ok=True)
    make_tiny.ARCHITECTURES |= {name: THREE_LAYERS | settings for name, settings in HYBRIDS.items()}
    for name in arguments.names:
        make_tiny.make(name, arguments.into)
