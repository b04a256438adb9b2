"""The routes of a model that generates text."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from pagedcl.engine import LLM, Completion, Prepared
from pagedcl.engine.prompts import is_conversation
from pagedcl.errors import InputError
from pagedcl.server.errors import ApiError
from pagedcl.server.intake import refuse_if_far_too_long
from pagedcl.server.json_objects import Json
from pagedcl.server.limits import Limits
from pagedcl.server.replies import Reply
from pagedcl.server.requests import Body, ChatBody, CompletionBody
from pagedcl.server.sending import send_events, send_whole
from pagedcl.server.service import Service, api_key_of, json_response
from pagedcl.server.worker import Job, Worker


class CompletionService(Service):
    def __init__(self, llm: LLM, name: str, api_keys: Collection[str] | None, limits: Limits) -> None:
        super().__init__(llm, name, api_keys, limits)
        llm.warm_up()  # now, not while a client waits
        self._llm, self._worker = llm, Worker(llm, limits)

    async def health(self) -> Json:
        if not self._worker.healthy:
            raise ApiError(503, str(self._llm.failure or "the engine has stopped"))
        return await super().health()

    async def completions(self, request: Request) -> Response:
        return await self.handle(request, partial(self._prepare, CompletionBody, request), self._answer)

    async def chat_completions(self, request: Request) -> Response:
        return await self.handle(request, partial(self._prepare, ChatBody, request), self._answer)

    def fail_all(self, status: int, message: str) -> None:
        self._worker.fail_all(status, message)

    def stop(self) -> None:
        self._worker.stop()

    def _prepare(self, kind: type[Body], request: Request, content: bytes) -> Reply:
        body = kind.parse(content)
        self.check_name(body.model)
        options, prompts = body.options(), body.prompts()
        # Cached prefixes show in `cached_tokens` and in timing, so only the same key and salt share them.
        salts = json.dumps([api_key_of(request), body.cache_salt])
        options["cache_salt"] = hashlib.sha256(salts.encode()).hexdigest()
        checked = self._llm.check_options(options)
        options |= {"stop": checked.stop, "logit_bias": checked.logit_bias}  # one for all the prompts
        if len(prompts) * body.n > self.limits.max_queue:
            raise InputError(f"one request may ask for at most {self.limits.max_queue} completions")
        first = self._prepared(prompts[0], body.chat_options())
        # Only texts come several at a time. They share the grammar, which can take long to read.
        others = [replace(self._prepared(prompt, {}), constraint=first.constraint) for prompt in prompts[1:]]
        job = Job([first, *others], options, body.n)
        if job.tokens > (most := self.limits.max_queue_tokens):
            raise InputError(f"n times the prompts' tokens may be at most {most:,}, not {job.tokens:,}")
        return Reply(self.name, self.tokenizer, body, job)

    def _prepared(self, prompt: Any, options: Json) -> Prepared:
        llm = self._llm
        if isinstance(prompt, str):
            refuse_if_far_too_long(prompt, self.tokenizer, llm.max_prompt_tokens)
        elif is_conversation(prompt):
            refuse_if_far_too_long(llm.render(prompt, **options), self.tokenizer, llm.max_prompt_tokens)
        elif isinstance(prompt, list):
            llm.check_fits(len(prompt))
        return llm.prepare(prompt, **options)

    async def _answer(self, reply: Reply, send: Send) -> None:
        await self.health()
        self._worker.start(reply.job)
        try:
            if reply.streams:
                await send_events(self._events(reply), send)
            else:
                await send_whole(await self._whole(reply), send)
        finally:
            self._worker.close(reply.job)

    async def _whole(self, reply: Reply) -> Response:
        try:
            async for choice, delta in self._deltas(reply):
                reply.keep(choice, delta)
            return await asyncio.to_thread(lambda: json_response(reply.whole()))
        except Exception as error:
            return self.refusal(error)

    async def _events(self, reply: Reply) -> AsyncIterator[Json]:
        try:
            async for choice, delta in self._deltas(reply):
                yield reply.chunk(choice, delta)
            for chunk in reply.last_chunks():
                yield chunk
        except Exception as error:
            yield self.counted(error).body

    async def _deltas(self, reply: Reply) -> AsyncIterator[tuple[int, Completion]]:
        started, is_first = time.perf_counter(), True
        async for choice, delta in reply.job.deltas():
            if is_first:
                self.metrics.first_token.observe(time.perf_counter() - started)
                is_first = False
            if reply.lacks_echo(choice):  # a long prompt takes a while to spell
                await asyncio.to_thread(reply.add_echo, choice, delta)
            yield choice, delta
        self.metrics.duration.observe(time.perf_counter() - started)
