"""What Qwen3.5's config.json has that the other Llama families' do not."""

from collections.abc import Mapping
from typing import Any

from pagedcl.errors import ModelError
from pagedcl.loading.families.delta_net import DeltaNetConfig
from pagedcl.loading.families.options import ConfigOptions

TEXT, WITH_VISION = "qwen3_5_text", "qwen3_5"  # the two model types
ARCHITECTURES = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
ROOT_WITH_VISION = "model.language_model"
NOT_FOR_TEXT = ("model.visual.", "mtp.")  # the vision tower, and the head that drafts tokens


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A vision model's text_config, with the labels and the settings of generation from around it."""
    outer = ConfigOptions(config)
    text = outer.take("text_config", {})
    if not isinstance(text, dict):
        outer.refuse("text_config", text)
    outer.expect("model_type", WITH_VISION)
    ConfigOptions(text, "text_config.").expect("model_type", TEXT)
    outer.expect_architecture(*ARCHITECTURES)
    tied = outer.flag("tie_word_embeddings") or text.get("tie_word_embeddings")
    for about_images in ("vision_config", "language_model_only"):
        outer.take(about_images, None)
    # Some tools repeat the decoder's options out here.
    outer.unread = {name: value for name, value in outer.unread.items() if value != text.get(name)}
    outer.refuse_the_rest()
    around = {name: value for name, value in outer.unread.items() if value is not None and name not in text}
    return text | around | {"model_type": TEXT, "tie_word_embeddings": tied}


def delta_net(options: ConfigOptions, layers: int) -> DeltaNetConfig:
    full, linear = "full_attention", "linear_attention"
    interval = options.count("full_attention_interval", 4)
    kinds = options.take(
        "layer_types", [linear if (index + 1) % interval else full for index in range(layers)]
    )
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in (full, linear) for k in kinds):
        options.refuse("layer_types", kinds)
    if full not in kinds:
        raise ModelError("layer_types in config.json has no full_attention, and pagedcl needs one such layer")
    k_heads, v_heads = options.count("linear_num_key_heads", 16), options.count("linear_num_value_heads", 32)
    if v_heads % k_heads:
        raise ModelError(f"linear_num_key_heads ({k_heads}) must divide linear_num_value_heads ({v_heads})")
    options.expect("output_gate_type", "silu", "swish")
    # The state is always f32, and the head that drafts tokens is not used.
    for unused in ("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"):
        options.take(unused, None)
    return DeltaNetConfig(
        k_heads,
        v_heads,
        k_head_size=options.count("linear_key_head_dim", 128),
        v_head_size=options.count("linear_value_head_dim", 128),
        taps=options.count("linear_conv_kernel_dim", 4),
        layers=tuple(index for index, kind in enumerate(kinds) if kind == linear),
    )


def rotated_size(options: ConfigOptions, head_size: int) -> int:
    """How much of each of Qwen3.5's heads RoPE turns. What is left of its options is an ordinary RoPE's."""
    fraction = options.number("partial_rotary_factor", 0.25)
    name = "rope_scaling" if options.unread.get("rope_scaling") else "rope_parameters"
    if isinstance(parameters := options.unread.get(name), dict):
        rope = ConfigOptions(parameters, f"{name}.")
        fraction = rope.number("partial_rotary_factor", fraction)
        for by_axis in ("mrope_section", "mrope_interleaved"):  # text has the same position on each axis
            rope.take(by_axis, None)
        options.unread[name] = rope.unread
    size = int(head_size * fraction)
    if size % 2 or not 0 < size <= head_size:
        options.refuse("partial_rotary_factor", fraction)
    return size
