"""Completions in the shapes that OpenAI's clients read."""

import time
import uuid
from collections import defaultdict
from typing import Any

from pagedcl.engine import Completion
from pagedcl.errors import InputError
from pagedcl.loading import Tokenizer
from pagedcl.server import logprobs
from pagedcl.server.limits import MAX_LOG_PROBABILITIES
from pagedcl.server.logprobs import Position, Transcript
from pagedcl.server.requests import Body, ChatBody
from pagedcl.server.worker import Job

Json = dict[str, Any]


class Reply:
    """The answer to one request. It takes the deltas, and gives them out as chunks or as a whole."""

    def __init__(self, model: str, tokenizer: Tokenizer, body: Body, job: Job) -> None:
        self._tokenizer, self._job, self._chat = tokenizer, job, isinstance(body, ChatBody)
        self._with_usage = body.stream_options.include_usage
        id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._latest: dict[int, Completion] = {}  # by choice, as are the next three
        self._transcripts: dict[int, Transcript] = {}
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._positions: dict[int, list[Position]] = defaultdict(list)
        self._written = 0

    def keep(self, index: int, delta: Completion) -> None:
        """Take the next delta of a choice, for `whole`."""
        text, positions = self._take(index, delta)
        self._texts[index].append(text)
        self._positions[index] += positions

    def whole(self) -> Json:
        choices = []
        for index, texts in sorted(self._texts.items()):
            text = "".join(texts)
            message = {"role": "assistant", "content": text, "refusal": None}
            content: Json = {"message": message} if self._chat else {"text": text}
            choices.append(self._choice(index, content, self._positions[index]))
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: Completion) -> Json:
        """Take the next delta of a choice, and return it as a chunk of a stream."""
        role = {} if index in self._latest else {"role": "assistant"}
        text, positions = self._take(index, delta)
        content: Json = {"delta": {**role, "content": text}} if self._chat else {"text": text}
        return self._chunk([self._choice(index, content, positions)])

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._with_usage else []

    def _take(self, index: int, delta: Completion) -> tuple[str, list[Position]]:
        self._latest[index] = delta
        self._written += len(delta.token_ids)
        if (alternatives := self._job.options["logprobs"]) is None:
            return delta.text, []
        if self._written * (1 + alternatives) > MAX_LOG_PROBABILITIES:  # its length was not known before
            raise InputError(f"an answer may have at most {MAX_LOG_PROBABILITIES:,} log-probabilities")
        if index not in self._transcripts:
            self._transcripts[index] = Transcript(self._tokenizer, self._job.prompts[index // self._job.n])
        positions = self._transcripts[index].add(delta)
        return "".join(position.chosen.text for position in positions), positions

    def _usage(self) -> Json:
        prompts = [delta for delta in self._latest.values() if delta.sample == 0]
        read = sum(delta.prompt_tokens for delta in prompts)
        return {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
            "prompt_tokens_details": {"cached_tokens": sum(delta.cached_tokens for delta in prompts)},
        }

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        usage = {"usage": None} if self._with_usage else {}
        return {**self._head, "object": kind, "choices": choices, **usage}

    def _choice(self, index: int, content: Json, positions: list[Position]) -> Json:
        shaped = logprobs.for_chat if self._chat else logprobs.for_completion
        return {
            "index": index,
            **content,
            "logprobs": shaped(positions) if index in self._transcripts else None,
            "finish_reason": self._latest[index].finish_reason,
        }
