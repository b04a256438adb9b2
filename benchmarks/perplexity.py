"""What each type of KV cache, or each back end, costs a model's perplexity.

python -m benchmarks.perplexity [MODEL]                                       types of cache, in f32
python -m benchmarks.perplexity [MODEL] --backends portable xmx16-emulated    back ends, in f16

The text is windows of the Python language reference, which comes with Python.
"""

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import pagedcl
from pagedcl.loading import load_model

TOPICS = ("objects", "naming", "exceptions", "function")
KV_TYPES = ("f32", "f16", "i8", "f8e4m3", "f8e5m2", "u4")


def perplexity(request: Any, windows: list[list[int]]) -> float:
    losses = []
    for window in windows:
        ids = np.array([window])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        request.reset_state()
        logits = request.infer({**inputs, "beam_idx": np.zeros(1, np.int32)})["logits"][0, :-1]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[1:]])
    return float(np.exp(np.concatenate(losses).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256, help="in each window")
    parser.add_argument("--windows", type=int, default=len(TOPICS), choices=range(1, len(TOPICS) + 1))
    parser.add_argument("--backends", nargs="+", metavar="NAME", help="to compare with the first of them")
    options = parser.parse_args()

    source = load_model(options.model)
    if source.tokenizer is None:
        parser.error("the model has no tokenizer")
    windows = [
        source.tokenizer.encode(topics[topic])[: options.tokens] for topic in TOPICS[: options.windows]
    ]
    first = None
    for name in options.backends or KV_TYPES:
        if options.backends:
            os.environ["PAGEDCL_BACKEND"], config = name, {"INFERENCE_PRECISION_HINT": "f16"}
        else:
            config = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": name}
        request = pagedcl.Core().compile_model(source.graph, "OCL", config).create_infer_request()
        result = perplexity(request, windows)
        first = first or result
        change = f" {result / first - 1:+.2%}" if options.backends else ""
        print(f"{name:16} {result:.2f}{change}", flush=True)


if __name__ == "__main__":
    main()
