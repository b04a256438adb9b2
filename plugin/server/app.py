"""The HTTP routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pagedcl.engine import LLM
from pagedcl.engine.options import checked_number
from pagedcl.errors import CapacityError, Error, InputError, ModelError
from pagedcl.server.metrics import Metrics
from pagedcl.server.replies import Json, Reply
from pagedcl.server.requests import ApiError, Body, ChatBody, CompletionBody
from pagedcl.server.worker import Job, Worker

API_KEY_VARIABLE = "PAGEDCL_API_KEY"


@dataclass(frozen=True)
class Limits:
    max_queue: int = 1024  # sequences, running or waiting
    max_body_bytes: int = 4 * 2**20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked_number(name, value, int, 1)


def create_app(llm: LLM, name: str, api_key: str | None = None, limits: Limits | None = None) -> FastAPI:
    """An ASGI app that serves `llm` as the model `name`. With an `api_key`, everything under /v1 needs it."""
    service = _Service(llm, name, api_key, limits or Limits())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.worker.stop)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(service.authorize)])
    v1.get("/models")(service.models)
    v1.get("/models/{name:path}")(service.model)
    v1.post("/completions")(service.completions)
    v1.post("/chat/completions")(service.chat_completions)
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(v1)
    app.get("/health")(service.health)
    app.get("/metrics")(service.report)
    for kind in ApiError, Error, HTTPException, ClientDisconnect:
        app.add_exception_handler(kind, service.refuse)
    return app


class _Service:
    def __init__(self, llm: LLM, name: str, api_key: str | None, limits: Limits) -> None:
        if api_key is not None and not api_key.strip():  # as from a shell variable that was never set
            raise InputError("the API key is empty")
        if llm.tokenizer is None:
            raise ModelError(f"{name} has no tokenizer.json, which a server needs")
        self.llm, self.tokenizer, self.name, self.api_key, self.limits = (
            llm,
            llm.tokenizer,
            name,
            api_key,
            limits,
        )
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pagedcl"}
        llm.generate([0, 0], 2, ignore_eos=True)  # compile the kernels now, not while a client waits
        self.metrics = Metrics(llm)
        self.worker = Worker(llm)

    async def authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.api_key is not None and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def models(self) -> Json:
        return {"object": "list", "data": [self.card]}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        return self.card

    async def health(self) -> Json:
        if not self.worker.healthy:
            raise ApiError(503, str(self.llm.failure or "the engine has stopped"))
        return {"status": "ok"}

    async def report(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionBody)

    async def chat_completions(self, request: Request) -> Response:
        return await self._complete(request, ChatBody)

    async def refuse(self, request: Request, error: Exception) -> Response:
        refusal = self._counted(error)
        return _json_response(refusal.body, refusal.status)

    async def _complete(self, request: Request, kind: type[Body]) -> Response:
        content = await self._read(request)
        body, job = await asyncio.to_thread(self._prepare, kind, content)  # tokenizing takes a while
        return _UntilDisconnected(partial(self._answer, body, job))

    async def _read(self, request: Request) -> bytes:
        content, limit = bytearray(), self.limits.max_body_bytes
        async for part in request.stream():
            content += part
            if max(len(content), int(request.headers.get("content-length", 0))) > limit:
                raise ApiError(413, f"the body is larger than {limit:,} bytes", "request_too_large")
        return bytes(content)

    def _prepare(self, kind: type[Body], content: bytes) -> tuple[Body, Job]:
        body = kind.parse(content)
        self._check_name(body.model or self.name)
        options, prompts = body.options(), body.prompts()
        self.llm.defaults.updated(options)
        if len(prompts) * body.n > self.limits.max_queue:
            raise InputError(f"one request may ask for at most {self.limits.max_queue} completions")
        job = Job([self.llm.encode(prompt) for prompt in prompts], options, body.n)
        try:
            self.llm.check_fits(max(map(len, job.prompts)))
        except CapacityError as error:
            raise ApiError(400, str(error), "context_length_exceeded") from error
        return body, job

    async def _answer(self, body: Body, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        await self.health()
        if self.worker.load + job.size > self.limits.max_queue:
            raise ApiError(429, "the server's queue is full; try again later", "queue_full")
        reply = Reply(self.name, self.tokenizer, chat=isinstance(body, ChatBody))
        self.worker.start(job)
        try:
            if body.stream:
                await self._stream(self._chunks(job, reply), reply, body.stream_options.include_usage, send)
            else:
                async for _ in self._chunks(job, reply):
                    pass
                await _json_response(reply.whole())(scope, receive, send)
        finally:
            self.worker.close(job)

    async def _chunks(self, job: Job, reply: Reply) -> AsyncIterator[Json]:
        started, is_first = time.perf_counter(), True
        async for choice, piece in job.pieces():
            if is_first:
                self.metrics.first_token.observe(time.perf_counter() - started)
                is_first = False
            yield reply.add(choice, piece)
        self.metrics.duration.observe(time.perf_counter() - started)

    async def _stream(self, chunks: AsyncIterator[Json], reply: Reply, with_usage: bool, send: Send) -> None:
        async def event(data: str, more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more}
            )

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for chunk in chunks:
                await event(json.dumps(chunk))
            if with_usage:
                await event(json.dumps(reply.usage_chunk()))
        except Error as error:
            await event(json.dumps(self._counted(error).body))
        await event("[DONE]", more=False)

    def _check_name(self, name: str) -> None:
        if name != self.name:
            raise ApiError(
                404, f"this server has the model {self.name!r}, not {name!r}", "model_not_found", "model"
            )

    def _counted(self, error: Exception) -> ApiError:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        if not isinstance(error, ApiError):
            error = ApiError(400 if isinstance(error, InputError | ClientDisconnect) else 500, str(error))
        self.metrics.errors.labels(error.status).inc()
        return error


class _UntilDisconnected(Response):
    """A response that is cancelled as soon as its client leaves, even if it has sent nothing yet."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        responding = asyncio.create_task(self._respond(scope, receive, send))
        watching = asyncio.create_task(disconnected())
        try:
            await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            watching.cancel()


def _json_response(content: Json, status: int = 200) -> Response:
    # ASCII, since a message may quote a client's text, and that may not be valid Unicode.
    return Response(json.dumps(content), status, media_type="application/json")
