"""The config.json of a Llama-family checkpoint. Every option is implemented, has no effect, or is refused."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pagedcl.errors import ModelError
from pagedcl.loading.families import qwen3_5_config as qwen3_5
from pagedcl.loading.families.advice import family_advice
from pagedcl.loading.families.delta_net import DeltaNetConfig
from pagedcl.loading.families.experts import ExpertsConfig
from pagedcl.loading.families.options import ConfigOptions
from pagedcl.loading.formats.files import whole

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
    "qwen3_5_text": _SIZES
    | {"vocab_size": 248_320, "intermediate_size": 12_288, "max_position_embeddings": 32_768}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
}


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # one for each layer; 0 where it sees everything
    frequencies: tuple[float, ...]  # RoPE's, one for each pair at the start of a head
    epsilon: float
    biased: tuple[str, ...]  # the projections that have a bias
    qk_norm: bool
    tied_embeddings: bool
    rope_gain: float = 1.0  # multiplies RoPE's cosines and sines
    experts: ExpertsConfig | None = None
    delta_net: DeltaNetConfig | None = None
    gated_attention: bool = False  # q_proj gives each head a query and then a gate for its output
    norms_add_one: bool = False  # to their weights
    unused_tensors: tuple[str, ...] = ()  # how the names start of those that text does not need

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "LlamaConfig":
        """Read the spellings of transformers 4 and 5, with their defaults."""
        options = ConfigOptions(decoder_config(config))
        family = options.take("model_type", None)
        hybrid = family == qwen3_5.TEXT
        classes = qwen3_5.ARCHITECTURES if hybrid else [f"{family.replace('_', '')}ForCausalLM"]
        options.expect_architecture(*classes)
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
        if family in ("llama", "qwen3", "qwen3_moe", "qwen3_5_text") and options.flag("attention_bias"):
            biased += ["q_proj", "k_proj", "v_proj", "o_proj"]
        if family == "llama" and options.flag("mlp_bias"):
            biased += ["gate_proj", "up_proj", "down_proj"]
        windows = _windows(options, family)
        rotated = qwen3_5.rotated_size(options, head_size) if hybrid else head_size
        frequencies, rope_gain = _rope(options, rotated)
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
            qk_norm=family.startswith("qwen3"),
            tied_embeddings=options.flag("tie_word_embeddings"),
            experts=_experts(options, len(windows)) if family == "qwen3_moe" else None,
            delta_net=qwen3_5.delta_net(options, len(windows)) if hybrid else None,
            gated_attention=hybrid and bool(options.expect("attn_output_gate", True)),
            norms_add_one=hybrid,
            unused_tensors=qwen3_5.NOT_FOR_TEXT if hybrid else (),
        )
        options.refuse_the_rest()
        return parsed

    def tensor_shapes(self, stored: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint with this config. The `stored` names show how it lays them out."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (2 * queries if self.gated_attention else queries, hidden),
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
        root = self.root(stored)
        shapes: dict[str, tuple[int, ...]] = {f"{root}.embed_tokens.weight": (self.vocabulary, hidden)}
        for index in range(len(self.windows)):
            has_experts = self.experts and index in self.experts.layers
            recurs = self.delta_net and index in self.delta_net.layers
            for name, shape in layer.items():
                if (has_experts and name.startswith("mlp.")) or (recurs and name.startswith("self_attn.")):
                    continue
                shapes[f"{root}.layers.{index}.{name}.weight"] = shape
                if name.endswith(self.biased):
                    shapes[f"{root}.layers.{index}.{name}.bias"] = shape[:1]
            if self.experts and has_experts:
                shapes |= self.experts.tensor_shapes(f"{root}.layers.{index}.mlp", hidden, stored)
            if self.delta_net and recurs:
                shapes |= self.delta_net.tensor_shapes(f"{root}.layers.{index}.linear_attn", hidden)
        shapes[f"{root}.norm.weight"] = (hidden,)
        if not self.tied_embeddings:
            shapes["lm_head.weight"] = (self.vocabulary, hidden)
        return shapes

    def root(self, stored: Collection[str]) -> str:
        """How the names of the decoder's tensors start. Qwen3.5 has two ways, with either of its configs."""
        nested = self.delta_net and any(name.startswith(qwen3_5.ROOT_WITH_VISION) for name in stored)
        return qwen3_5.ROOT_WITH_VISION if nested else "model"


def decoder_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a checkpoint's decoder, with its family's defaults."""
    if config.get("model_type") == qwen3_5.WITH_VISION:
        config = qwen3_5.text_config(config)
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILY_DEFAULTS:
        known = ", ".join([*FAMILY_DEFAULTS, qwen3_5.WITH_VISION])
        raise ModelError(
            f"model_type {family!r} cannot be built from a checkpoint, as {known} can; "
            + family_advice(config)
        )
    return {**FAMILY_DEFAULTS[family], **config}


def _windows(options: ConfigOptions, family: str) -> tuple[int, ...]:
    layers = options.count("num_hidden_layers")
    if layers > 4096:
        options.refuse("num_hidden_layers", layers)
    if family in ("llama", "qwen3_5_text"):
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


def _experts(options: ConfigOptions, layers: int) -> ExpertsConfig:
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


def _rope(options: ConfigOptions, head_size: int) -> tuple[np.ndarray, float]:
    """Its frequencies and its gain."""
    name = "rope_scaling" if options.unread.get("rope_scaling") else "rope_parameters"
    parameters = options.take(name, {})
    if not isinstance(parameters, dict):
        options.refuse(name, parameters)
    rope = ConfigOptions(parameters, f"{name}.")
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


def _yarn_ramp(rope: ConfigOptions, head_size: int, theta: float, context: float) -> np.ndarray:
    """For each pair: 0 if it turns more than beta_fast times in the context, 1 if fewer than beta_slow."""
    low, high = (
        head_size / 2 * math.log(context / (2 * math.pi * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.expect("truncate", True, False):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.clip((np.arange(head_size // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_gain(rope: ConfigOptions, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    rope.take("finetuned", None)  # a label
    over, under = (
        rope.number(name) if rope.unread.get(name) else rope.take(name, 0)
        for name in ("mscale", "mscale_all_dim")
    )
    return rope.number("attention_factor", gain(over) / gain(under) if over and under else gain(1))
