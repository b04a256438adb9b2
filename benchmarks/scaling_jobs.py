"""The jobs of `benchmarks.scaling`, on a tiny Llama with random weights."""

import atexit
import gc
import json
import shutil
import string
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openvino as ov

import pagedcl
from benchmarks.model import SHAPES, open_source
from benchmarks.model_checks import TOLERANCE, Generated, cpu_plugin_reference
from benchmarks.random_weights import random_weights
from pagedcl.engine.text import TextStream
from pagedcl.loading import LlamaConfig, ModelSource, Tokenizer
from pagedcl.server.errors import ApiError
from pagedcl.server.requests import ChatBody

Run = Callable[[int], bool]  # does a job at some size, and says whether its result is right

PROMPT = [5, 6, 7]
STRAY_BYTE = 0  # a token that is no character


class Job(NamedTuple):
    title: str
    usual_size: int
    prepare: Callable[[], Run]


def tiny_tokenizer() -> Tokenizer:
    """A token for each ASCII character, and words of two letters to fill the model's vocabulary."""
    merges = [["~", letter] for letter in string.ascii_letters[:27]]
    tokens = ["<0x80>", *string.printable, *map("".join, merges)]
    codec = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }};{% endfor %}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(codec))
        Path(folder, "chat_template.jinja").write_text(template)
        return Tokenizer(Path(folder))


def tiny_llm() -> pagedcl.LLM:
    return pagedcl.LLM(replace(open_source("tiny"), tokenizer=tiny_tokenizer()), num_blocks=256)


def messages() -> Run:
    llm = tiny_llm()

    def run(size: int) -> bool:
        body = json.dumps({"messages": [{"role": "user", "content": "How are you?"}] * size})
        [conversation] = ChatBody.parse(body.encode()).prompts()
        return llm.encode(conversation) == llm.encode("user: How are you?;") * size

    return run


def empty_messages() -> Run:
    def run(size: int) -> bool:
        try:
            ChatBody.parse(b'{"messages":[' + b"{}," * size + b"{}]}")
        except ApiError as error:
            return error.status == 400
        return False

    return run


def stop_strings() -> Run:
    llm = tiny_llm()
    options = {"max_new_tokens": 64, "n": 8, "temperature": 1, "seed": 0}
    texts = [done.text for done in llm.generate(PROMPT, **options)]
    end = texts[0][-8:]
    expected = [text.partition(end)[0] for text in texts]

    def run(size: int) -> bool:
        almost = [f"{texts[number % 8][number % 50 :][:8]}é{number}" for number in range(size - 1)]
        return [done.text for done in llm.generate(PROMPT, stop=[*almost, end], **options)] == expected

    return run


def streamed(tokenizer: Tokenizer, tokens: list[int], stop: list[str]) -> str:
    stream = TextStream(tokenizer, PROMPT, stop)
    return "".join(stream.add([token], last=False) for token in tokens) + stream.add([], last=True)


def long_stop_string() -> Run:
    tokenizer = tiny_tokenizer()
    return lambda size: (
        streamed(tokenizer, tokenizer.encode("a" * 2 * size + "b"), ["a" * size + "b"]) == "a" * size
    )


def stray_bytes() -> Run:
    tokenizer = tiny_tokenizer()
    return lambda size: streamed(tokenizer, [STRAY_BYTE] * size, []) == "\ufffd" * size


def cancelling() -> Run:
    llm = tiny_llm()
    llm.generate(PROMPT, 2, n=256)  # build the kernels of a full step

    def run(size: int) -> bool:
        requests = [request for _ in range(size) for request in llm.submit(PROMPT)]
        llm.step()
        for request in reversed(requests):
            llm.cancel(request)
        is_idle = not llm.step() and llm.stats()["free_blocks"] == llm.stats()["num_blocks"]
        return is_idle and {request.completion.finish_reason for request in requests} == {"cancelled"}

    return run


def cycles(generate: Callable[[Path], list[int]]) -> Run:
    """Each cycle reads an IR anew. It has 4 MiB of weights, so that a model that is never freed shows."""
    config = SHAPES["tiny"] | {"vocab_size": 2**14}
    source = ModelSource.from_weights(config, random_weights(LlamaConfig.parse(config).tensor_shapes()))
    file = Path(tempfile.mkdtemp(), "openvino_model.xml")
    atexit.register(shutil.rmtree, file.parent)
    ov.save_model(source.graph, file, compress_to_fp16=False)

    def cycle() -> list[int]:
        tokens = generate(file)
        gc.collect()
        return tokens

    expected = cycle()
    is_right = bool(cpu_plugin_reference(source)(Generated(PROMPT, expected)).max() <= TOLERANCE)
    return lambda size: is_right and all(cycle() == expected for _ in range(size))


def core_cycles() -> Run:
    core, ids = pagedcl.Core(), np.array([PROMPT])
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size)[None],
        "beam_idx": np.zeros(1, np.int32),
    }

    def generate(file: Path) -> list[int]:
        request = core.compile_model(core.read_model(file), "OCL").create_infer_request()
        logits = request.infer({port.any_name: inputs[port.any_name] for port in request.model_inputs})[0]
        return [int(logits[0, -1].argmax())]

    return cycles(generate)


def llm_cycles() -> Run:
    return cycles(lambda file: pagedcl.LLM(file.parent, num_blocks=256).generate(PROMPT, 4)[0].token_ids)


JOBS = {
    "messages": Job("Messages: parse, render and tokenize", 1000, messages),
    "empty-messages": Job("Empty messages: refuse", 130_000, empty_messages),
    "stop-strings": Job("Stop strings, for 8 samples of 64 tokens", 1024, stop_strings),
    "long-stop-string": Job("Characters of a stop string that keeps almost matching", 2000, long_stop_string),
    "stray-bytes": Job("Tokens in a run of U+FFFD", 10_000, stray_bytes),
    "cancelling": Job("Requests queued, then cancelled newest first", 2000, cancelling),
    "core-cycles": Job("`Core`: compile, run and delete", 5, core_cycles),
    "llm-cycles": Job("`LLM`: load, generate and delete", 5, llm_cycles),
}
