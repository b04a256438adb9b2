"""From the bytes of a request to a job for the engine, at little cost to other requests."""

import asyncio
import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request

from pagedcl.engine import LLM
from pagedcl.errors import CapacityError, InputError
from pagedcl.loading import Tokenizer
from pagedcl.server.errors import ApiError
from pagedcl.server.limits import MAX_HELD_BODIES, PORTION, Limits
from pagedcl.server.requests import Body
from pagedcl.server.sending import while_connected
from pagedcl.server.worker import Job

_SLICE = 2**15  # characters of a long text that are counted at a time
_TOKENS_FOR_A_CUT = 64  # more than cutting a text in two can add


class Intake:
    def __init__(self, llm: LLM, tokenizer: Tokenizer, name: str, limits: Limits) -> None:
        self._llm, self._tokenizer, self._name, self._limits = llm, tokenizer, name, limits
        self._held_bytes = 0
        # More threads would only take turns with the event loop. Small requests never wait for large ones.
        self._for_small, self._for_large = (ThreadPoolExecutor(1, "pagedcl-intake") for _ in range(2))

    async def take(self, request: Request, kind: type[Body], api_key: str) -> tuple[Body, Job]:
        content = bytearray()
        try:
            await self._read(request, content)
            thread = self._for_small if len(content) <= PORTION else self._for_large
            preparing = asyncio.wrap_future(thread.submit(self._prepare, kind, content, api_key))
            return await while_connected(preparing, request.receive)
        finally:
            self._held_bytes -= len(content)

    def check_name(self, name: str) -> None:
        if name != self._name:
            message = f"this server has the model {self._name!r}, not {name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    async def _read(self, request: Request, content: bytearray) -> None:
        seconds = self._limits.client_timeout
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(seconds) as timeout:
                async for part in request.stream():
                    content += part
                    self._held_bytes += len(part)
                    self._check_size(len(content))
                    if len(content) % PORTION < len(part):  # another portion is complete
                        timeout.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError as error:
            raise ApiError(408, f"the body stalled for {seconds:g} s", "request_timeout") from error

    def _check_size(self, size: int) -> None:
        if size > (largest := self._limits.max_body_bytes):
            raise ApiError(413, f"the body is larger than {largest:,} bytes", "request_too_large")
        if size > PORTION and self._held_bytes > MAX_HELD_BODIES * largest:
            raise ApiError(429, "too many large requests at once; try again later", "queue_full")

    def _prepare(self, kind: type[Body], content: bytearray, api_key: str) -> tuple[Body, Job]:
        body = kind.parse(bytes(content))
        self.check_name(body.model or self._name)
        options, prompts = body.options(), body.prompts()
        # Cached prefixes show in `cached_tokens` and in timing, so only the same key and salt share them.
        options["cache_salt"] = hashlib.sha256(json.dumps([api_key, body.cache_salt]).encode()).hexdigest()
        options["stop"] = self._llm.defaults.updated(options).stop  # one automaton for all the prompts
        if len(prompts) * body.n > self._limits.max_queue:
            raise InputError(f"one request may ask for at most {self._limits.max_queue} completions")
        try:
            job = Job([self._encode(prompt) for prompt in prompts], options, body.n)
        except CapacityError as error:
            raise ApiError(400, str(error), "context_length_exceeded") from error
        if job.tokens > (most := self._limits.max_queue_tokens):
            raise InputError(f"n times the prompts' tokens may be at most {most:,}, not {job.tokens:,}")
        return body, job

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_if_far_too_long(prompt)
        elif isinstance(prompt, list) and prompt and all(isinstance(item, Mapping) for item in prompt):
            self._refuse_if_far_too_long(self._tokenizer.render_chat(prompt))
        elif isinstance(prompt, list):
            self._llm.check_fits(len(prompt))
        tokens = self._llm.encode(prompt)
        self._llm.check_fits(len(tokens))
        return tokens

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenize no more of a text than it takes to know that it cannot fit."""
        at_least, most = 0, self._llm.max_prompt_tokens
        if len(text) <= most:
            return
        for start in range(0, len(text) - _SLICE, _SLICE):
            at_least += len(self._tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_FOR_A_CUT
            if at_least > most:
                raise CapacityError(f"the prompt has over {at_least:,} tokens; at most {most:,} fit")
