"""What drafts gain and cost: python -m benchmarks.speculation [MODEL] [--draft MODEL]

First comes the time of a step that verifies 1 to 8 tokens, beside what plugin/engine/drafts/costs.py assumes.
A model with a chat template then does some tasks, in turn plainly and with each kind of draft. A shape such
as `8b --bits 4` has random weights, and so only the first part.
"""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.model import open_source
from pagedcl.cache.block_manager import Chunk
from pagedcl.cli.speed import random_prompts
from pagedcl.config import Config
from pagedcl.engine import LLM, Options, Request
from pagedcl.engine.drafts import Speculator, StepCosts
from pagedcl.engine.drafts.drafter import LONGEST_DRAFT, count_right

_CODE = '''def read_scores(path):
    """Each line has a name and a score, with a comma between them."""
    scores = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, score = line.strip().split(",")
            scores.setdefault(name, []).append(float(score))
    return scores


def best_average(scores):
    averages = {name: sum(values) / len(values) for name, values in scores.items()}
    return max(averages, key=averages.get)
'''
_NOTICE = (
    "The library on Harbour Street will be closed from Monday to Thursday next week while its roof is "
    "mended. Books that are due on those days can be kept until the following Saturday without a fine. The "
    "reading room in the town hall stays open as usual, and has the daily papers and four computers. Story "
    "time for children moves to the school's gymnasium, and begins half an hour later than it normally does."
)
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "edit": (f"Rename the function read_scores to load_scores, and show the whole code.\n\n{_CODE}", {}),
    "quote": (f"Repeat this notice word for word:\n\n{_NOTICE}", {}),
    "explain": ("Explain why the sky is blue.", {}),
    "story, sampled": ("Write a story about a lighthouse keeper.", {"temperature": 0.8, "top_p": 0.9}),
    "noise": (f"{_NOTICE} {_NOTICE}", {"temperature": 1000, "top_k": 200, "ignore_eos": True}),
}


class Run(NamedTuple):
    seconds: float
    decode_seconds: float  # after the first token
    tokens: list[int]
    steps: int
    drafted: int
    accepted: int


class FixedDrafts(Speculator):
    """Gives every decode step a draft of one length, right or not."""

    def __init__(self, length: int, costs: StepCosts) -> None:
        super().__init__([], costs)
        self._length = length

    def would_draft(self, running: Sequence[Request]) -> bool:
        return self._length > 0

    def draft(self, chunks: Mapping[Request, Chunk]) -> dict[Request, list[int]]:
        room = {request: request.max_length - request.length - 1 for request in chunks if request.answer}
        return {request: [0] * min(self._length, count) for request, count in room.items()}


def run(llm: LLM, prompt: Any, **options: Any) -> Run:
    before, start, first, tokens = llm.stats(), time.perf_counter(), 0.0, []
    for delta in llm.stream(prompt, seed=0, **options):
        first = first or time.perf_counter()
        tokens += delta.token_ids
    end, after = time.perf_counter(), llm.stats()
    counts = (after[name] - before[name] for name in ("steps", "drafted_tokens", "accepted_tokens"))
    return Run(end - start, end - first, tokens, *counts)


def agreement(tokens: list[int], plain: list[int]) -> str:
    return "same" if tokens == plain else f"DIFFER from token {count_right(tokens, plain)}"


def report_steps(llm: LLM, options: argparse.Namespace) -> None:
    """Each step is timed where it ends, so with the host's work and its wait."""
    pipeline, [prompt] = llm._pipeline, random_prompts(llm, 1, options.cached)
    own, costs = pipeline.speculator, StepCosts.of(llm.device, Config.parse(None).dtype(llm.device))
    seconds: list[list[float]] = [[] for _ in range(LONGEST_DRAFT + 1)]
    answers = {}
    for _ in range(options.repeats):
        for length, times in enumerate(seconds):
            pipeline.speculator = FixedDrafts(length, costs)
            [request] = llm.submit(prompt, max_new_tokens=options.steps + 4 + LONGEST_DRAFT, ignore_eos=True)
            while len(request.answer) < 3:  # by then the step's kernels are built and bound
                llm.step()
            for _ in range(options.steps):
                start = time.perf_counter()
                llm.step()
                times.append(time.perf_counter() - start)
            llm.cancel(request)
            answers[length] = request.answer[: options.steps]
    pipeline.speculator = own
    print(
        f"| Tokens in a step, after {options.cached:,} | ms | Against one | Assumed | Tokens |\n{'|---' * 5}|"
    )
    for length, median in enumerate(map(statistics.median, seconds)):
        print(
            f"| {length + 1} | {1000 * median:.2f} | {median / statistics.median(seconds[0]):.2f} "
            f"| {costs.step(length + 1):.2f} | {agreement(answers[length], answers[0])} |"
        )


def report_tasks(llms: Mapping[str, LLM], options: argparse.Namespace) -> None:
    print("\n| Task | Drafts | Tokens | Steps | Accepted | Seconds | Speed | Decode alone | Answer |")
    print(f"{'|---' * 9}|")
    for task in options.tasks:
        text, settings = TASKS[task]
        prompt, runs = [{"role": "user", "content": text}], {name: list[Run]() for name in llms}
        for repeat in range(options.repeats):
            for name, llm in llms.items():  # a new salt, so that the prompt is read each time
                runs[name].append(
                    run(llm, prompt, max_new_tokens=options.new_tokens, cache_salt=str(repeat), **settings)
                )
        for name, own in runs.items():
            pairs, last = list(zip(runs["none"], own, strict=True)), own[-1]
            speed = statistics.median(plain.seconds / each.seconds for plain, each in pairs)
            decode = statistics.median(plain.decode_seconds / each.decode_seconds for plain, each in pairs)
            print(
                f"| {task} | {name} | {len(last.tokens)} | {last.steps} | {last.accepted} of {last.drafted} "
                f"| {statistics.median(each.seconds for each in own):.2f} | {speed:.2f} | {decode:.2f} "
                f"| {agreement(last.tokens, runs['none'][-1].tokens)} |",
                flush=True,
            )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", metavar="MODEL", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="OCL")
    parser.add_argument("--bits", type=int, default=16, help="of a shape's weights")
    parser.add_argument("--cached", type=int, default=256, help="tokens before those that are verified")
    parser.add_argument("--steps", type=int, default=8, help="of each length in a repeat; 0 skips that part")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--new-tokens", type=int, default=160)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    source = open_source(options.model, options.bits)

    def open_llm(**drafts: Any) -> LLM:
        blocks = (options.cached + options.steps + options.new_tokens) // 16 + 64
        llm = LLM(source, options.device, num_blocks=blocks, max_sequences=1, **drafts)
        llm.defaults = Options()
        return llm

    lookup = open_llm(prompt_lookup=True)
    print(f"{options.model} on {lookup.device.caps.name}\n")
    if options.steps:
        report_steps(lookup, options)
    if options.tasks and source.tokenizer and source.tokenizer.chat_template:
        llms = {"none": open_llm(), "lookup": lookup}
        if options.draft:
            llms["model"] = open_llm(draft_model=options.draft)
        for llm in llms.values():
            llm.warm_up()
        report_tasks(llms, options)


if __name__ == "__main__":
    main()
