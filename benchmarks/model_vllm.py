"""vLLM as the peer of `benchmarks.model`: the same shape, with random weights of vLLM's own making."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pagedcl.cli.speed import median_seconds

SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # an OpenCL context does not survive a fork
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
}
# Without this list, vLLM silently runs f16.
_QUANTISED = [
    *(f"self_attn.{letter}_proj" for letter in "qkvo"),
    *(f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj", "experts")),
    *(f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")),
]


def has_recurrent_layers(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "qwen3_5_text"


def measure_vllm(
    config: Mapping[str, Any], bits: int, sizes: Any, mixed: Sequence[Sequence[int]]
) -> Iterator[tuple[str, float]]:
    """Timed as ours is. `sizes` are the options, and `mixed` has each prompt's and answer's length."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import vllm

    recurs = has_recurrent_layers(config)
    options: dict[str, Any] = {"language_model_only": True} if recurs else {}
    if recurs and not find_spec("flashinfer"):
        options["gdn_prefill_backend"] = "triton"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_for_vllm(config, bits)), encoding="utf-8")
        llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="float16",
            enable_prefix_caching=True,
            max_model_len=max(sizes.prefill, sizes.cached + 2 * sizes.new_tokens) + 16,
            **options,
        )

        def prompts(*lengths: int) -> list[dict[str, list[int]]]:
            random = np.random.default_rng()
            return [
                {"prompt_token_ids": random.integers(config["vocab_size"], size=n).tolist()} for n in lengths
            ]

        def generate(batch: list[dict[str, list[int]]], counts: Sequence[int], **sampling: float) -> None:
            settings = {"temperature": 0, "ignore_eos": True, "detokenize": False, **sampling}
            llm.generate(
                batch, [vllm.SamplingParams(max_tokens=int(n), **settings) for n in counts], use_tqdm=False
            )

        def decode_rate(sequences: int, **sampling: float) -> float:
            batch = prompts(*[sizes.cached + 1] * sequences)

            def seconds(count: int) -> float:
                return median_seconds(lambda: generate(batch, [count] * sequences, **sampling), sizes.repeats)

            # vLLM keeps a state only every few hundred tokens, so take off the time to read the rest.
            taken = seconds(sizes.new_tokens + 1) - seconds(1) if recurs else seconds(sizes.new_tokens)
            return sequences * sizes.new_tokens / taken

        def mixed_rate() -> float:
            lengths, counts = zip(*mixed, strict=True)
            batch, started = prompts(*lengths), time.perf_counter()
            generate(batch, counts)
            return sum(counts) / (time.perf_counter() - started)

        if mixed:
            yield "first mixed new tokens/s", mixed_rate()
            yield "mixed new tokens/s", mixed_rate()
        yield "decode tokens/s", decode_rate(1)
        yield "sampled tokens/s", decode_rate(1, **SAMPLED)
        fresh = prompts(*[sizes.prefill] * (sizes.repeats + 1))
        yield "prefill ms", 1000 * median_seconds(lambda: generate([fresh.pop()], [1]), sizes.repeats)
        for sequences in sizes.batch:
            yield f"batch {sequences} tokens/s", decode_rate(sequences)


def _for_vllm(config: Mapping[str, Any], bits: int) -> dict[str, Any]:
    if has_recurrent_layers(config):  # as it is published, around a vision tower that is never built
        tied = config["tie_word_embeddings"]
        config = {"model_type": "qwen3_5", "text_config": config, "tie_word_embeddings": tied}
    full = {**config, "architectures": [_ARCHITECTURES[config["model_type"]]]}
    if bits < 16:
        full["quantization_config"] = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": 128 if bits == 4 else -1,
            "desc_act": False,
            "sym": True,
            "modules_in_block_to_quantize": _QUANTISED,
        }
    return full
