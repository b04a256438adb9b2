"""Completions in the shapes that OpenAI's clients read."""

import time
import uuid
from typing import Any

from pagedcl.engine import Completion
from pagedcl.loading import Tokenizer

Json = dict[str, Any]

_LEAST_LOG_PROBABILITY = -9999.0  # JSON has no infinity


class Reply:
    """The answer to one request. It gathers the pieces, and gives them out as chunks or as a whole."""

    def __init__(self, model: str, tokenizer: Tokenizer, chat: bool) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._choices: dict[int, Completion] = {}

    def add(self, index: int, piece: Completion) -> Json:
        """Take the next piece of a choice, and return it as a chunk of a stream."""
        role = {} if index in self._choices else {"role": "assistant"}
        self._choices.setdefault(
            index, Completion(sample=piece.sample, prompt_tokens=piece.prompt_tokens)
        ).extend(piece)
        content = {"delta": {**role, "content": piece.text}} if self._chat else {"text": piece.text}
        return self._chunk([self._choice(index, piece, content)])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self.usage()}

    def whole(self) -> Json:
        choices = []
        for index, done in sorted(self._choices.items()):
            message = {"role": "assistant", "content": done.text}
            choices.append(
                self._choice(index, done, {"message": message} if self._chat else {"text": done.text})
            )
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        prompts = [done for done in self._choices.values() if done.sample == 0]
        read = sum(done.prompt_tokens for done in prompts)
        written = sum(len(done.token_ids) for done in self._choices.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in prompts)},
        }

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, index: int, done: Completion, content: Json) -> Json:
        logprobs = self._logprobs(done) if done.logprobs else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": done.finish_reason}

    def _logprobs(self, done: Completion) -> Json:
        def entry(token: int, log_probability: float) -> Json:
            text = self._tokenizer.decode([token], skip_special_tokens=False)
            logprob = max(_LEAST_LOG_PROBABILITY, log_probability)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        entries = [
            entry(token, scores.chosen) | {"top_logprobs": [entry(*pair) for pair in scores.top.items()]}
            for token, scores in zip(done.token_ids, done.logprobs, strict=True)
        ]
        if self._chat:
            return {"content": entries}
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            # Where two tokens read alike, the likelier comes last and stays.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in each["top_logprobs"][::-1]} for each in entries
            ],
        }
