"""Whole models through `LLM.generate`, beside a peer in the same run.

    python -m benchmarks.model                        # the 1B and 8B shapes beside transformers
    python -m benchmarks.model 8b --batch 64 --int4 --mixed 256
    python -m benchmarks.model FOLDER                 # an export, beside OpenVINO GenAI on the CPU

A shape has random f16 weights. All of our rows are printed before any peer starts.
"""

import argparse
import json
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pagedcl
from benchmarks.model_peers import Answer, measure_genai, measure_transformers
from pagedcl.engine import LLM, Completion
from pagedcl.engine.speed import decode_tokens_per_second, prefill_seconds, random_prompts
from pagedcl.loading import LlamaConfig, ModelSource, load_model, random_weights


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


SHAPES = {
    "1b": llama3(16, 2048, 8192, 32.0, tie_word_embeddings=True),  # Llama-3.2-1B
    "8b": llama3(32, 4096, 14336, 8.0),  # Llama-3.1-8B
    "tiny": llama3(2, 64, 128, 8.0, vocab_size=128, num_attention_heads=4, num_key_value_heads=2),
}


@dataclass
class Result:
    model: str
    ours: dict[str, float] = field(default_factory=dict)
    peer: dict[str, float] = field(default_factory=dict)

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


def open_source(model: str, bits: int = 16) -> ModelSource:
    if model not in SHAPES:
        return load_model(model)
    config = SHAPES[model]
    return ModelSource.from_weights(config, random_weights(LlamaConfig.parse(config).tensor_shapes(), bits))


def measure(result: Result, source: ModelSource, options: argparse.Namespace, f16: Result | None) -> Answer:
    """Fill in our rows, and return an answer for the peer to check. `f16` is given for compressed weights."""
    started = time.perf_counter()
    sequences = max(options.batch, min(options.mixed, 96), 1)
    tokens = sequences * (options.cached + options.new_tokens + 32) + options.prefill
    llm = LLM(source, options.device, num_blocks=tokens // 16 + 1)
    result.add("load s", time.perf_counter() - started)

    decode = decode_tokens_per_second(llm, options.cached, options.new_tokens, 1, options.repeats)
    result.add("decode tokens/s", decode, f"{decode / f16.ours['decode tokens/s']:.2f}x f16" if f16 else "")
    result.add("prefill ms", 1000 * prefill_seconds(llm, options.prefill, options.repeats))
    if options.batch > 1:
        rate = decode_tokens_per_second(llm, options.cached, options.new_tokens, options.batch, repeats=1)
        result.add(f"batch {options.batch} tokens/s", rate, f"{rate / decode:.1f}x batch 1")
    if options.mixed and not f16:
        mixed_requests(llm, options)  # the first run compiles kernels for each size of step
        for name, value in mixed_requests(llm, options):
            result.add(name, value)
    [prompt] = random_prompts(llm, 1, options.cached)
    [done] = llm.generate(prompt, 8, temperature=0, ignore_eos=True, logprobs=20)
    return Answer(prompt, done.token_ids, [each.top for each in done.logprobs])


def mixed_requests(llm: LLM, options: argparse.Namespace) -> list[tuple[str, float]]:
    """Requests that all arrive at once. The lengths of prompts and answers are evenly spread."""
    lengths = np.random.default_rng(0).integers(
        2, [options.cached + 1, 2 * options.new_tokens + 1], (options.mixed, 2)
    )
    prompts = [random_prompts(llm, 1, length)[0] for length in lengths[:, 0]]
    arrivals: list[list[float]] = [[] for _ in prompts]

    def record(times: list[float], piece: Completion) -> None:
        times.append(time.perf_counter() - started)

    started = time.perf_counter()
    for times, prompt, count in zip(arrivals, prompts, lengths[:, 1], strict=True):
        llm.submit(prompt, partial(record, times), max_new_tokens=count, temperature=0, ignore_eos=True)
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
    return rows


def peer_rows(
    model: str, source: ModelSource, answer: Answer, options: argparse.Namespace
) -> Iterator[tuple[str, str, float]]:
    sizes = options.prefill, options.new_tokens, options.repeats
    if model in SHAPES:
        yield from (("transformers", *row) for row in measure_transformers(source, answer, *sizes))
    else:
        yield from (("OpenVINO GenAI on the CPU", *row) for row in measure_genai(model, answer, *sizes))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["1b", "8b"], help=f"{', '.join(SHAPES)}, or a folder")
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--cached", type=int, default=1024, help="tokens in the cache when decoding starts")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the timed prompt")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1, help="also decode this many sequences together")
    parser.add_argument("--mixed", type=int, default=0, help="also run this many requests of mixed lengths")
    parser.add_argument("--int4", action="store_true", help="also measure each shape with int4 weights")
    parser.add_argument("--int8", action="store_true", help="and with int8 weights")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--json", type=Path, help="save the results here, after each measurement")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if one of our measurements failed. The others still run."""
    options = parse(argv)
    device = pagedcl.get_device(options.device).caps.name
    print(f"{device}; decode with {options.cached} tokens cached; prefill of {options.prefill}")
    results: list[Result] = []
    for_peers = []
    status = 0

    def save() -> None:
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
        for bits in [16] + [bits for bits in (8, 4) if model in SHAPES and getattr(options, f"int{bits}")]:
            results.append(result := Result(Path(model).name + (f" int{bits}" if bits < 16 else "")))
            try:
                source = open_source(model, bits)
                answer = measure(result, source, options, f16)
                if bits == 16:
                    f16 = result
                    for_peers.append((model, source, answer, result))
            except Exception:
                traceback.print_exc()
                status = 1
            save()
    for model, source, answer, result in [] if options.no_peer else for_peers:
        try:
            for row in peer_rows(model, source, answer, options):
                result.add_peer(*row)
        except ImportError as error:
            print(f"{result.model:10} no peer: {error}")
        except Exception:
            traceback.print_exc()
        save()
    return status


if __name__ == "__main__":
    raise SystemExit(main())
