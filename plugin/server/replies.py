"""Completions in the shapes that OpenAI's clients read."""

import json
import re
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

from pagedcl.engine import Completion
from pagedcl.engine.spelling import Speller
from pagedcl.errors import InputError
from pagedcl.loading import Tokenizer
from pagedcl.server import logprobs
from pagedcl.server.json_objects import Json
from pagedcl.server.limits import MAX_LOG_PROBABILITIES
from pagedcl.server.logprobs import Position, Transcript
from pagedcl.server.requests import Body, ChatBody, CompletionBody
from pagedcl.server.worker import Job


@dataclass
class _Choice:
    """What is known of one choice. The lists hold what has not been given out."""

    latest: Completion | None = None
    transcript: Transcript | None = None
    calls_made: int = 0
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)


class Reply:
    """The answer to one request. It takes the deltas, and gives them out as chunks or as a whole."""

    def __init__(self, model: str, tokenizer: Tokenizer, body: Body, job: Job) -> None:
        self.job, self.streams = job, body.stream
        self._tokenizer, self._chat = tokenizer, isinstance(body, ChatBody)
        self._with_usage = body.stream_options.include_usage
        self._echoes = body.prompts() if isinstance(body, CompletionBody) and body.echo else []
        id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._choices: dict[int, _Choice] = defaultdict(_Choice)
        self._alternatives: int | None = job.options["logprobs"]
        self._written = 0
        self._check_size()

    def lacks_echo(self, index: int) -> bool:
        return bool(self._echoes) and index not in self._choices

    def add_echo(self, index: int, first: Completion) -> None:
        """Begin a choice with its prompt."""
        given, tokens = self._echoes[index // self.job.n], self.job.prompts[index // self.job.n].tokens
        choice, text = self._choices[index], given if isinstance(given, str) else ""
        choice.texts.append(text or "".join(map(Speller(self._tokenizer, []).read, tokens)))
        if self._alternatives is not None:
            choice.positions += Transcript(self._tokenizer, []).spell(tokens, first.prompt_logprobs, text)
            choice.transcript = Transcript(self._tokenizer, tokens, len(choice.texts[0]))

    def keep(self, index: int, delta: Completion) -> None:
        """Take the next delta of a choice."""
        choice, text = self._choices[index], delta.text
        choice.latest = delta
        self._written += len(delta.token_ids)
        if self._alternatives is not None:
            self._check_size()  # its length was not known before
            prompt = self.job.prompts[index // self.job.n]
            transcript = choice.transcript = choice.transcript or Transcript(self._tokenizer, prompt.tokens)
            if prompt.parser:
                choice.positions += transcript.spell(delta.token_ids, delta.logprobs)
            else:
                choice.positions += (settled := transcript.add(delta))
                text = "".join(position.chosen.text for position in settled)
        choice.texts.append(text)
        choice.reasoning.append(delta.reasoning)
        for call in delta.tool_calls:
            function = call["function"] | {"arguments": _as_json(call["function"]["arguments"])}
            place = {"index": choice.calls_made} if self.streams else {}
            choice.calls.append(place | call | {"function": function})
            choice.calls_made += 1

    def whole(self) -> Json:
        choices = [self._give_out(index, is_first=True) for index in sorted(self._choices)]
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: Completion) -> Json:
        """Take the next delta of a choice, and return it as a chunk of a stream."""
        is_first = self._choices[index].latest is None
        self.keep(index, delta)
        return self._chunk([self._give_out(index, is_first)])

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._with_usage else []

    def _check_size(self) -> None:
        tokens = self._written + (self.job.tokens if self._echoes else 0)
        if self._alternatives is not None and tokens * (1 + self._alternatives) > MAX_LOG_PROBABILITIES:
            raise InputError(f"an answer may have at most {MAX_LOG_PROBABILITIES:,} log-probabilities")

    def _usage(self) -> Json:
        latest = [choice.latest for choice in self._choices.values()]
        prompts = [delta for delta in latest if delta and delta.sample == 0]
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

    def _give_out(self, index: int, is_first: bool) -> Json:
        choice = self._choices[index]
        content: Json = {"text": "".join(choice.texts)}
        if self._chat:
            content = {"delta" if self.streams else "message": self._message(choice, is_first)}
        shaped = logprobs.for_chat if self._chat else logprobs.for_completion
        scores = shaped(choice.positions) if choice.transcript else None
        reason = choice.latest and choice.latest.finish_reason
        choice.texts, choice.reasoning, choice.calls, choice.positions = [], [], [], []
        return {
            "index": index,
            **content,
            "logprobs": scores,
            "finish_reason": "tool_calls" if reason == "stop" and choice.calls_made else reason,
        }

    def _message(self, choice: _Choice, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = "".join(choice.texts)
        if reasoning := "".join(choice.reasoning):  # clients look under one name or the other
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if choice.calls:
            message |= {"content": message["content"] or None, "tool_calls": choice.calls}
        return message if self.streams else message | {"refusal": None}


def _as_json(arguments: Json) -> str:
    """A number too large for a float is still a number in JSON, where Python's Infinity is not."""
    text = json.dumps(arguments, ensure_ascii=False)
    return re.sub(r'("(?:[^"\\]++|\\.)*+")|Infinity', lambda found: found[1] or "1e999", text)
