"""Whole models through `LLM.generate`, beside a peer in the same run.

    python -m benchmarks.model                        # the 1B and 8B shapes, beside vLLM or else transformers
    python -m benchmarks.model 8b --batch 8 64 --int4 --mixed 256
    python -m benchmarks.model 30b-a3b --batch 64     # a mixture of experts
    python -m benchmarks.model qwen3.5-4b --batch 64  # recurrent layers
    python -m benchmarks.model FOLDER                 # an export, beside OpenVINO GenAI on the CPU

A shape has random weights. All of our rows are printed before any peer starts. Then the tokens of each row's
last timed run are checked: by transformers for a shape, if it is installed, or else by OpenVINO's CPU plugin.
A shape with experts is checked in numpy. The sampled row has no one right answer, and is not checked.
"""

import argparse
import gc
import json
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import pagedcl
from benchmarks.model_checks import Generated, Reference, Verdict, check, cpu_plugin_reference
from benchmarks.model_experts import BATCH, ExpertsReference
from benchmarks.model_peers import (
    Answer,
    load_transformers,
    measure_genai,
    measure_transformers,
    transformers_reference,
)
from benchmarks.model_vllm import SAMPLED, has_recurrent_layers, measure_vllm
from benchmarks.random_weights import random_weights
from pagedcl.cli.speed import decode_tokens_per_second, prefill_seconds, random_prompts
from pagedcl.engine import LLM, Completion, Options
from pagedcl.engine.memory import SLOTS_WITH_SNAPSHOTS
from pagedcl.loading import LlamaConfig, ModelSource, load_model


def llama3(layers: int, hidden: int, mlp: int, stretch: float, **changes: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": stretch,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    } | changes


QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
}
QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",  # vLLM then keeps its state as we do
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": llama3(16, 2048, 8192, 32.0, tie_word_embeddings=True),  # Llama-3.2-1B
    "8b": llama3(32, 4096, 14336, 8.0),  # Llama-3.1-8B
    "30b-a3b": QWEN3_30B_A3B,
    "qwen3.5-4b": QWEN3_5_4B,
    "tiny": llama3(2, 64, 128, 8.0, vocab_size=128, num_attention_heads=4, num_key_value_heads=2),
    "tiny-experts": QWEN3_30B_A3B
    | {"vocab_size": 128, "num_hidden_layers": 2, "hidden_size": 64, "moe_intermediate_size": 32}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    | {"num_experts": 4, "num_experts_per_tok": 2},
    "tiny-qwen3.5": QWEN3_5_4B
    | {"vocab_size": 128, "num_hidden_layers": 2, "full_attention_interval": 2, "hidden_size": 64}
    | {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8},
}


@dataclass
class Result:
    model: str
    ours: dict[str, float] = field(default_factory=dict)
    peer: dict[str, float] = field(default_factory=dict)
    checks: dict[str, Verdict] = field(default_factory=dict)

    def add(self, name: str, value: float, note: str = "") -> None:
        self.ours[name] = value
        print(f"{self.model:10} {name:28} {value:12,.1f}  {note}".rstrip(), flush=True)

    def add_peer(self, peer: str, name: str, value: float) -> None:
        self.peer[name] = value
        note = ""
        if name in self.ours:
            speed = value / self.ours[name] if name.endswith("ms") else self.ours[name] / value
            note = f"; ours is {speed:.2f}x as fast"
        print(f"{self.model:10} {name:28} {value:12.5g}  {peer}{note}", flush=True)

    def add_check(self, reference: str, name: str, verdict: Verdict) -> None:
        self.checks[name] = verdict
        word = "right" if verdict.passed else "WRONG"
        print(f"{self.model:10} {name + ' tokens':28} {word:>12}  by {reference}: {verdict}", flush=True)


@dataclass
class Output:
    """What a model generated while it was measured."""

    answer: Answer
    timed: dict[str, list[Generated]]


class RecordingLLM(LLM):
    """Keeps the last call's tokens, so that what is checked is the very run that was timed."""

    last: list[Generated]

    def generate(self, prompts: Any, *arguments: Any, **options: Any) -> list[Completion]:
        answers = super().generate(prompts, *arguments, **options)
        self.last = [Generated(prompts[done.index], done.token_ids) for done in answers]
        return answers


def open_source(model: str, bits: int = 16) -> ModelSource:
    if model not in SHAPES:
        return load_model(model)
    config = SHAPES[model]
    return ModelSource.from_weights(config, random_weights(LlamaConfig.parse(config).tensor_shapes(), bits))


def measure(result: Result, source: ModelSource, options: argparse.Namespace, f16: Result | None) -> Output:
    """Fill in our rows. `f16` is given for compressed weights."""
    started = time.perf_counter()
    sequences = max([1, *options.batch])
    lengths = [options.cached + options.new_tokens] * sequences
    blocks = max(sum(each // 16 + 3 for each in run) for run in (lengths, mixed_lengths(options).sum(axis=1)))
    slots = (
        max(SLOTS_WITH_SNAPSHOTS * sequences, options.mixed) if has_recurrent_layers(source.config) else None
    )
    llm = RecordingLLM(
        source, options.device, num_blocks=int(blocks) + options.prefill // 16, num_slots=slots
    )
    llm.defaults = Options()  # a folder's penalties would change the tokens
    result.add("load s", time.perf_counter() - started)

    timed = {}
    if options.mixed:  # first, so that no other row has prepared anything for it
        started = time.perf_counter()
        llm.warm_up()
        result.add("warm-up s", time.perf_counter() - started)
        result.add("first mixed new tokens/s", mixed_requests(llm, options)[0][0][1])
        rows, timed["mixed"] = mixed_requests(llm, options)
        for name, value in rows:
            result.add(name, value)
    decode_rate = partial(decode_tokens_per_second, llm, options.cached, options.new_tokens)
    decode = decode_rate(1, options.repeats)
    result.add("decode tokens/s", decode, f"{decode / f16.ours['decode tokens/s']:.2f}x f16" if f16 else "")
    timed["decode"] = llm.last
    result.add("sampled tokens/s", decode_rate(1, options.repeats, **SAMPLED))
    result.add("prefill ms", 1000 * prefill_seconds(llm, options.prefill, options.repeats))
    timed["prefill"] = llm.last
    for batch in options.batch:
        rate = decode_rate(batch, options.repeats)
        result.add(f"batch {batch} tokens/s", rate, f"{rate / decode:.1f}x batch 1")
        timed[f"batch {batch}"] = llm.last
    [prompt] = random_prompts(llm, 1, options.cached)
    [done] = llm.generate([prompt], 8, temperature=0, ignore_eos=True, logprobs=20)
    return Output(Answer(prompt, done.token_ids, [each.top for each in done.logprobs]), timed)


def mixed_lengths(options: argparse.Namespace) -> np.ndarray:
    """Of each request's prompt and answer, evenly spread."""
    ends = [options.cached + 1, 2 * options.new_tokens + 1]
    return np.random.default_rng(0).integers(2, ends, (options.mixed, 2))


def mixed_requests(llm: LLM, options: argparse.Namespace) -> tuple[list[tuple[str, float]], list[Generated]]:
    """Requests that all arrive at once."""
    lengths = mixed_lengths(options)
    prompts = [random_prompts(llm, 1, length)[0] for length in lengths[:, 0]]
    arrivals: list[list[float]] = [[] for _ in prompts]

    def record(times: list[float], delta: Completion) -> None:
        times.append(time.perf_counter() - started)

    requests = []
    started = time.perf_counter()
    for times, prompt, count in zip(arrivals, prompts, lengths[:, 1], strict=True):
        requests += llm.submit(prompt, partial(record, times), max_new_tokens=count, ignore_eos=True)
    while llm.step():
        pass
    seconds = time.perf_counter() - started
    rows = [
        ("mixed new tokens/s", sum(map(len, arrivals)) / seconds),
        ("mixed requests/s", len(prompts) / seconds),
    ]
    latencies = {
        "first token": [times[0] for times in arrivals],
        "between tokens": np.concatenate([np.diff(times) for times in arrivals]),
        "whole request": [times[-1] for times in arrivals],
    }
    for name, values in latencies.items():
        rows += [(f"mixed {name} p{rank} ms", 1000 * np.percentile(values, rank)) for rank in (50, 90, 99)]
    answers = (request.completion.token_ids for request in requests)
    return rows, [Generated(*pair) for pair in zip(prompts, answers, strict=True)]


def compare(
    result: Result, model: str, source: ModelSource, output: Output, options: argparse.Namespace, bits: int
) -> None:
    """Time the peer if one is wanted, and then check our tokens."""
    reference: Reference | None
    peer = bits == 16 and not options.no_peer
    if model in SHAPES and not options.no_peer and find_spec("vllm"):
        gc.collect()  # ours holds the GPU's memory until then
        add_peer_rows(
            result, "vLLM", measure_vllm(SHAPES[model], bits, options, mixed_lengths(options).tolist())
        )
        peer = False
        gc.collect()  # and so does vLLM
    has_experts = "num_experts" in SHAPES.get(model, {})
    if peer and (has_experts or has_recurrent_layers(SHAPES.get(model, {}))):
        print(f"{result.model:10} no peer: it needs vLLM")
        peer = False
    if has_experts:
        judge, reference = "numpy", ExpertsReference(source)
    elif (
        model in SHAPES
        and find_spec("torch")
        and find_spec("transformers")
        and (peer or options.check_seconds)
    ):
        torch_model = load_transformers(source)
        judge, reference = "transformers", transformers_reference(torch_model)
        sizes = options.prefill, options.new_tokens, options.repeats
        if peer:
            add_peer_rows(result, "transformers", measure_transformers(torch_model, output.answer, *sizes))
    else:
        judge, reference = "the CPU plugin", cpu_plugin_reference(source) if options.check_seconds else None
        if peer and model in SHAPES:
            print(f"{result.model:10} no peer: it needs vLLM, or torch and transformers")
        elif peer:
            rows = measure_genai(
                model, output.timed["decode"][0], reference, options.prefill, options.repeats
            )
            add_peer_rows(result, "OpenVINO GenAI on the CPU", rows)
    if reference and options.check_seconds:
        for name, sequences in output.timed.items():
            result.add_check(judge, name, check(sequences, reference, options.check_seconds))
        if isinstance(reference, ExpertsReference) and options.cached >= BATCH:
            result.add(f"% of experts in {BATCH} tokens", 100 * reference.spread)


def add_peer_rows(result: Result, peer: str, rows: Iterable[tuple[str, float]]) -> None:
    """A peer that fails costs us nothing but its own rows."""
    try:
        for row in rows:
            result.add_peer(peer, *row)
    except ImportError as error:
        print(f"{result.model:10} no peer: {error}")
    except Exception:
        traceback.print_exc()


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["1b", "8b"], help=f"{', '.join(SHAPES)}, or a folder")
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--cached", type=int, default=1024, help="tokens in the cache when decoding starts")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the timed prompt")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--batch", type=int, nargs="+", default=[], help="also decode so many sequences together"
    )
    parser.add_argument("--mixed", type=int, default=0, help="also run this many requests of mixed lengths")
    parser.add_argument("--int4", action="store_true", help="also measure each shape with int4 weights")
    parser.add_argument("--int8", action="store_true", help="and with int8 weights")
    parser.add_argument("--no-f16", dest="f16", action="store_false", help="measure only those")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument(
        "--check-seconds", type=float, default=2, help="spent on checking each row's tokens; 0 checks none"
    )
    parser.add_argument("--json", type=Path, help="save the results here, after each measurement")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if one of our measurements failed, or its tokens were wrong. The others still run."""
    options = parse(argv)
    device = pagedcl.get_device(options.device).caps.name
    print(f"{device}; decode with {options.cached} tokens cached; prefill of {options.prefill}")
    results: list[Result] = []
    comparisons = []
    failures = []

    @contextmanager
    def step() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            failures.append(str(error))
        if options.json:
            record = {
                "format": 1,
                "device": device,
                "options": vars(options),
                "results": list(map(asdict, results)),
            }
            options.json.write_text(json.dumps(record, indent=1, default=str), encoding="utf-8")

    for model in options.models:
        f16 = None
        wanted = {16: options.f16, 8: options.int8, 4: options.int4} if model in SHAPES else {16: True}
        for bits in filter(wanted.get, wanted):
            results.append(result := Result(Path(model).name + (f" int{bits}" if bits < 16 else "")))
            with step():
                source = open_source(model, bits)
                output = measure(result, source, options, f16)
                f16 = result if bits == 16 else f16
                if options.check_seconds or not options.no_peer:
                    comparisons.append(partial(compare, result, model, source, output, options, bits))
    for comparison in comparisons:
        with step():
            comparison()
    right = all(verdict.passed for result in results for verdict in result.checks.values())
    return 0 if right and not failures else 1


if __name__ == "__main__":
    raise SystemExit(main())
