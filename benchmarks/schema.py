"""Decode under a JSON schema, beside free decode in the same run.

    python -m benchmarks.schema 8b --batch 1 16 --int4

The model has random weights, and a made-up vocabulary of its size. The constrained answers are checked.
"""

import argparse
import json
import random
import re
import string
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pagedcl
from benchmarks.model import SHAPES, open_source
from pagedcl.cli.speed import random_prompts
from pagedcl.engine import LLM
from pagedcl.loading import Tokenizer

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "guest"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
# Neither can end early. The first changes its mask at each token, and the second allows most tokens.
SCHEMAS = {
    "records": {"type": "array", "items": RECORD, "minItems": 1000},
    "strings": {"type": "array", "items": {"type": "string"}, "minItems": 1000},
}


def made_up_tokenizer(size: int, folder: Path) -> Tokenizer:
    """Byte-level BPE, in which each token is an earlier one and a character, mostly a letter."""
    space, rng = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", random.Random(0)
    tokens = [
        space,
        *string.printable[:94],
        *map(chr, (*range(161, 173), *range(174, 288), *range(289, 324))),
    ]
    ids, merges = {token: id for id, token in enumerate(tokens[: size - 1])}, []
    words = [*[space] * 26, *string.ascii_letters]
    while len(ids) < size - 1:
        is_word = rng.random() < 0.97
        first = rng.choice(words if is_word else tokens[:95] + words[-200:])
        second = rng.choice(string.ascii_lowercase if is_word else string.punctuation + string.digits)
        if first + second not in ids:
            ids[first + second] = len(ids)
            merges.append([first, second])
            words += [first + second] * (is_word and len(first) < 14)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": size - 1, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}', encoding="utf-8")
    return Tokenizer(folder)


def decode(llm: LLM, batch: int, options: argparse.Namespace, schema: Any) -> tuple[float, list[str]]:
    """Tokens a second, from when every sequence has its first until one has its last, and the answers."""
    settings = {"temperature": options.temperature, "ignore_eos": True, "json_schema": schema}
    prompts = random_prompts(llm, batch, options.cached)
    requests = [
        llm.submit(prompt, max_new_tokens=options.new_tokens, seed=seed, **settings)[0]
        for seed, prompt in enumerate(prompts)
    ]
    while not all(request.answer or request.finished for request in requests):
        llm.step()
    started, before = time.perf_counter(), llm.stats()["generated_tokens"]
    while not any(request.finished for request in requests):
        llm.step()
    rate = (llm.stats()["generated_tokens"] - before) / (time.perf_counter() - started)
    while llm.step():
        pass
    for request in requests:
        if request.completion.error:
            raise request.completion.error
    return rate, [request.completion.text for request in requests]


def fits(name: str, text: str) -> bool:
    """Whether this begins an array of the schema. The last item is cut off, so only its start is checked."""
    if not text.startswith("["):
        return False
    items, rest = [], text[1:]
    with suppress(ValueError):
        while rest:
            item, end = json.JSONDecoder().raw_decode(rest)
            items.append(item)
            rest = re.sub("^, ?", "", rest[end:])
    if name == "strings":
        return all(isinstance(item, str) for item in items) and bool(
            re.fullmatch(r'("([^"\\\n]|\\.?)*)?', rest)
        )
    return '{"name":'.startswith(rest[:8]) and rest.count('"name"') <= 1 and all(map(is_record, items))


def is_record(item: Any) -> bool:
    has_fields = isinstance(item, dict) and list(item) == ["name", "age", "role"]
    return (
        has_fields
        and len(item["name"]) <= 24
        and item["age"] in range(121)
        and item["role"] in ("admin", "guest")
    )


def measure(model: str, bits: int, options: argparse.Namespace) -> bool:
    source = open_source(model, bits)
    with tempfile.TemporaryDirectory() as folder:
        source.tokenizer = made_up_tokenizer(source.config["vocab_size"], Path(folder))
    tokens = max(options.batch) * (options.cached + options.new_tokens + 32)
    llm, right = LLM(source, options.device, num_blocks=tokens // 16 + 1, prefix_caching=False), True
    for batch in options.batch:
        best = dict.fromkeys(["free", *SCHEMAS], 0.0)
        for _ in range(options.repeats + 1):  # in turns, and the first compiles
            for name in best:
                rate, answers = decode(llm, batch, options, SCHEMAS.get(name))
                best[name] = max(best[name], rate)
                right &= name == "free" or all(fits(name, answer) for answer in answers)
        for name, rate in best.items():
            cost = f"; costs {100 * (1 - rate / best['free']):.1f}%" if name != "free" else ""
            print(f"{model} {bits:2}-bit, batch {batch:3}, {name:8}{rate:10,.1f} tokens/s{cost}", flush=True)
    print(f"the constrained answers {'fit' if right else 'DO NOT FIT'}")
    return right


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if an answer does not fit its schema."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="8b", choices=SHAPES)
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="sequences that decode together")
    parser.add_argument("--cached", type=int, default=256, help="tokens in the cache when decoding starts")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--int4", action="store_true", help="also measure with int4 weights")
    options = parser.parse_args(argv)
    print(pagedcl.get_device(options.device).caps.name)
    results = [measure(options.model, bits, options) for bits in ([16, 4] if options.int4 else [16])]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
