"""The config.json of a Llama-family checkpoint. Every option is implemented, has no effect, or is refused."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pagedcl.errors import ModelError
from pagedcl.loading.families.experts import ExpertsConfig
from pagedcl.loading.formats.files import whole
from pagedcl.loading.formats.generation_config import NEUTRAL_SETTINGS

# What each family's class in transformers takes for an option that is absent. Null is not the same.
_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = _SIZES | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
}
FAMILY_DEFAULTS = {
    "llama": _SIZES | {"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048},
    "mistral": _SIZES
    | {
        "vocab_size": 32_000,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4},
}
_EXPORT_HELP = "export the model with `optimum-cli export openvino` and load that folder"

# Options that do not change the logits: labels, training settings, and settings of generation.
_INERT = re.compile(
    r"_.*|.*_token_ids?|.*_version|.*dropout.*|unsloth.*|transformers\.js_config|is_llama_config"
    r"|(torch_)?dtype|initializer_range|pretraining_tp|use_cache|gradient_checkpointing|model_name"
    r"|tokenizer_class|id2label|label2id|output_.*|return_dict|attn_implementation|max_sequence_length"
    r"|chunk_size_feed_forward|is_decoder|finetuning_task|problem_type|task_specific_params|num_labels"
    r"|length_penalty|num_beam_groups|diversity_penalty|early_stopping|remove_invalid_values"
    r"|router_aux_loss_coef|cache_implementation|return_dict_in_generate|" + "|".join(NEUTRAL_SETTINGS)
)


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # one for each layer; 0 where it sees everything
    frequencies: tuple[float, ...]  # RoPE's, one for each pair in a head
    epsilon: float
    biased: tuple[str, ...]  # the projections that have a bias
    qk_norm: bool
    tied_embeddings: bool
    rope_gain: float = 1.0  # multiplies RoPE's cosines and sines
    experts: ExpertsConfig | None = None

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "LlamaConfig":
        """Read the spellings of transformers 4 and 5, with their defaults."""
        family = config.get("model_type")
        if not isinstance(family, str) or family not in FAMILY_DEFAULTS:
            known = ", ".join(FAMILY_DEFAULTS)
            raise ModelError(
                f"model_type {family!r} cannot be built from a checkpoint, as {known} can; {_EXPORT_HELP}"
            )
        options = _Options({**FAMILY_DEFAULTS[family], **config, "model_type": None})
        architectures = options.take("architectures", None)
        if architectures and str(architectures).lower() != f"['{family.replace('_', '')}forcausallm']":
            options.refuse("architectures", architectures)
        options.expect("hidden_act", "silu", "swish")
        options.expect("is_causal", True)

        hidden_size, heads = options.count("hidden_size"), options.count("num_attention_heads")
        kv_heads = options.count("num_key_value_heads", heads)
        head_size = options.count("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise ModelError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
        if head_size % 2 or head_size > 4096:
            options.refuse("head_dim", head_size)
        biased = ["q_proj", "k_proj", "v_proj"] if family == "qwen2" else []
        if family in ("llama", "qwen3", "qwen3_moe") and options.flag("attention_bias"):
            biased += ["q_proj", "k_proj", "v_proj", "o_proj"]
        if family == "llama" and options.flag("mlp_bias"):
            biased += ["gate_proj", "up_proj", "down_proj"]
        windows = _windows(options, family)
        frequencies, rope_gain = _rope(options, head_size)
        parsed = cls(
            vocabulary=options.count("vocab_size"),
            hidden_size=hidden_size,
            mlp_size=options.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            windows=windows,
            frequencies=tuple(frequencies),
            rope_gain=rope_gain,
            epsilon=options.number("rms_norm_eps", 1e-6),
            biased=tuple(biased),
            qk_norm=family in ("qwen3", "qwen3_moe"),
            tied_embeddings=options.flag("tie_word_embeddings"),
            experts=_experts(options, len(windows)) if family == "qwen3_moe" else None,
        )
        options.refuse_the_rest()
        return parsed

    def tensor_shapes(self, stored: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint with this config. The `stored` names show how it holds its experts."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.mlp_size, hidden),
            "mlp.up_proj": (self.mlp_size, hidden),
            "mlp.down_proj": (hidden, self.mlp_size),
        }
        if self.qk_norm:
            layer |= {"self_attn.q_norm": (self.head_size,), "self_attn.k_norm": (self.head_size,)}
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (self.vocabulary, hidden)}
        for index in range(len(self.windows)):
            has_experts = self.experts and index in self.experts.layers
            for name, shape in layer.items():
                if has_experts and name.startswith("mlp."):
                    continue
                shapes[f"model.layers.{index}.{name}.weight"] = shape
                if name.endswith(self.biased):
                    shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
            if self.experts and has_experts:
                shapes |= self.experts.tensor_shapes(f"model.layers.{index}.mlp", hidden, stored)
        shapes["model.norm.weight"] = (hidden,)
        if not self.tied_embeddings:
            shapes["lm_head.weight"] = (self.vocabulary, hidden)
        return shapes


class _Options:
    """Hands each option out once, so that those which nobody asked for can be refused."""

    def __init__(self, options: Mapping[str, Any], prefix: str = "") -> None:
        self.unread = dict(options)
        self.prefix = prefix

    def take(self, name: str, default: Any) -> Any:
        value = self.unread.pop(name, None)
        return default if value is None else value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.take(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise ModelError(f"{self.prefix}{name} in config.json must be a positive number, not {value!r}")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        value = self.number(name, default)
        if value != int(value):
            raise ModelError(f"{self.prefix}{name} in config.json must be a whole number, not {value!r}")
        return int(value)

    def flag(self, name: str) -> bool:
        return bool(self.expect(name, False, True))

    def expect(self, name: str, *implemented: Any) -> Any:
        """An option that must have one of these values. The first is its default."""
        value = self.take(name, implemented[0])
        if value not in implemented:
            self.refuse(name, value)
        return value

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise ModelError(
            f"config.json sets {self.prefix}{name} to {value!r}, which is not implemented for checkpoints; "
            + _EXPORT_HELP
        )

    def refuse_the_rest(self) -> None:
        for name, value in self.unread.items():
            if value not in (None, {}, []) and value is not False and not _INERT.fullmatch(name):
                self.refuse(name, value)


def _windows(options: _Options, family: str) -> tuple[int, ...]:
    layers = options.count("num_hidden_layers")
    if layers > 4096:
        options.refuse("num_hidden_layers", layers)
    if family == "llama":
        return (0,) * layers
    slides = family == "mistral" or options.flag("use_sliding_window")
    if not slides:
        options.take("sliding_window", None)
    window = 0 if options.unread.get("sliding_window") is None else options.count("sliding_window")
    if family == "qwen3_moe":
        options.take("max_window_layers", None)  # its configs have one, which transformers ignores
    if family in ("mistral", "qwen3_moe"):
        return (window,) * layers
    first = whole(options.take("max_window_layers", 28))
    if not isinstance(first, int):
        options.refuse("max_window_layers", first)
    full, sliding = "full_attention", "sliding_attention"
    kinds = options.take("layer_types", [sliding if index >= first else full for index in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in (full, sliding) for k in kinds):
        options.refuse("layer_types", kinds)
    return tuple(window if kind == sliding else 0 for kind in kinds)


def _experts(options: _Options, layers: int) -> ExpertsConfig:
    # transformers 5 saves the first of these names, and reads both.
    count = options.count("num_local_experts", options.count("num_experts", 128))
    top_k, step = options.count("num_experts_per_tok", 8), options.count("decoder_sparse_step", 1)
    if count > 1024:
        options.refuse("num_experts", count)
    if top_k > count:
        raise ModelError(f"num_experts_per_tok ({top_k}) must not exceed num_experts ({count})")
    plain = options.take("mlp_only_layers", [])
    if not isinstance(plain, list) or any(type(whole(index)) is not int for index in plain):
        options.refuse("mlp_only_layers", plain)
    sparse = frozenset(range(step - 1, layers, step)).difference(plain)
    width = options.count("moe_intermediate_size", 768)
    return ExpertsConfig(count, top_k, width, options.flag("norm_topk_prob"), sparse)


def _rope(options: _Options, head_size: int) -> tuple[np.ndarray, float]:
    """Its frequencies and its gain."""
    name = "rope_scaling" if options.unread.get("rope_scaling") else "rope_parameters"
    parameters = options.take(name, {})
    if not isinstance(parameters, dict):
        options.refuse(name, parameters)
    rope = _Options(parameters, f"{name}.")
    theta = rope.number("rope_theta", options.number("rope_theta", 10000))
    options.expect("partial_rotary_factor", 1)
    rope.expect("partial_rotary_factor", 1)
    frequencies = float(theta) ** (-np.arange(0, head_size, 2) / head_size)

    context = options.take("max_position_embeddings", None)
    original = "original_max_position_embeddings"
    kind, gain = rope.take("rope_type", rope.take("type", "default")), 1.0
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":  # slow rotations are stretched, fast ones kept, and those between blended
        turns = frequencies * options.number(original, rope.number(original, context)) / (2 * math.pi)
        kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
        frequencies *= kept + (1 - kept) / rope.number("factor")
    elif kind == "yarn":
        trained = options.number(original, rope.number(original, context))
        factor = rope.number("factor")
        if theta <= 1:
            rope.refuse("rope_theta", theta)
        stretched = _yarn_ramp(rope, head_size, theta, trained)
        frequencies *= 1 - stretched + stretched / factor
        gain = _yarn_gain(rope, factor)
    elif kind != "default":
        rope.refuse("rope_type", kind)
    rope.refuse_the_rest()
    return frequencies, gain


def _yarn_ramp(rope: _Options, head_size: int, theta: float, context: float) -> np.ndarray:
    """For each pair: 0 if it turns more than beta_fast times in the context, 1 if fewer than beta_slow."""
    low, high = (
        head_size / 2 * math.log(context / (2 * math.pi * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.expect("truncate", True, False):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.clip((np.arange(head_size // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_gain(rope: _Options, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    rope.take("finetuned", None)  # a label
    over, under = (
        rope.number(name) if rope.unread.get(name) else rope.take(name, 0)
        for name in ("mscale", "mscale_all_dim")
    )
    return rope.number("attention_factor", gain(over) / gain(under) if over and under else gain(1))
