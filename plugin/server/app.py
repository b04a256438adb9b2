"""The HTTP routes."""

import asyncio
import io
import json
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from pagedcl.engine import LLM, Completion
from pagedcl.errors import Error, InputError, ModelError
from pagedcl.server.browsers import BrowserGuard
from pagedcl.server.errors import ApiError
from pagedcl.server.intake import Intake
from pagedcl.server.limits import Limits
from pagedcl.server.metrics import Metrics
from pagedcl.server.replies import Json, Reply
from pagedcl.server.requests import Body, ChatBody, CompletionBody
from pagedcl.server.sending import UntilDisconnected, send_events, send_whole
from pagedcl.server.worker import Job, Worker, unexpected

API_KEY_VARIABLE = "PAGEDCL_API_KEY"


def create_app(
    llm: LLM,
    name: str,
    api_key: str | Collection[str] | None = None,
    limits: Limits | None = None,
    *,
    allowed_origins: Collection[str] = (),
    allowed_hosts: Collection[str] | None = None,
) -> FastAPI:
    """An ASGI app that serves `llm` as the model `name`.

    With an `api_key`, or several, everything under /v1 needs one. Only the web pages of `allowed_origins`
    may call it. With `allowed_hosts`, it answers only to those names, to local ones and to IP addresses.
    """
    guard = BrowserGuard(allowed_origins, allowed_hosts)
    service = _Service(llm, name, [api_key] if isinstance(api_key, str) else api_key, limits or Limits())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.worker.stop)

    def guarded(app: ASGIApp) -> ASGIApp:
        async def check_first(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                if scope["type"] == "http":
                    guard.check(scope["method"], Headers(scope=scope))
            except ApiError as error:
                return await service.refusal(error)(scope, receive, send)
            await app(scope, receive, send)

        return check_first

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(service.authorize)])
    v1.get("/models")(service.models)
    v1.get("/models/{name:path}")(service.model)
    v1.post("/completions")(service.completions)
    v1.post("/chat/completions")(service.chat_completions)
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.worker = service.worker
    app.include_router(v1)
    app.get("/health")(service.health)
    app.get("/metrics")(service.report)
    for kind in ApiError, HTTPException:
        app.add_exception_handler(kind, service.refuse)
    app.add_middleware(guarded)
    if guard.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=guard.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    return app


class _Service:
    def __init__(self, llm: LLM, name: str, api_keys: Collection[str] | None, limits: Limits) -> None:
        if api_keys is not None and not (api_keys and all(map(str.strip, api_keys))):
            raise InputError("the API key is empty")  # as from a shell variable that was never set
        if llm.tokenizer is None:
            raise ModelError(f"{name} has no tokenizer.json, which a server needs")
        self.llm, self.tokenizer, self.name, self.limits = llm, llm.tokenizer, name, limits
        self.api_keys = [key.encode() for key in api_keys or ()]
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pagedcl"}
        llm.generate([0, 0], 2, ignore_eos=True)  # compile the kernels now, not while a client waits
        self.metrics = Metrics(llm)
        self.intake = Intake(llm, llm.tokenizer, name, limits)
        self.worker = Worker(llm, limits)

    async def authorize(self, request: Request) -> None:
        given = _api_key(request).encode("latin-1")
        if self.api_keys and not any(secrets.compare_digest(given, key) for key in self.api_keys):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def models(self) -> Json:
        return {"object": "list", "data": [self.card]}

    async def model(self, name: str) -> Json:
        self.intake.check_name(name)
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
        return self.refusal(error)

    def refusal(self, error: Exception) -> Response:
        error = self._counted(error)
        headers = {"connection": "close"} if error.status == 408 else None
        # ASCII, since a message may quote a client's text, and that may not be valid Unicode.
        return Response(json.dumps(error.body), error.status, headers, "application/json")

    async def _complete(self, request: Request, kind: type[Body]) -> Response:
        try:
            body, job = await self.intake.take(request, kind, _api_key(request))
        except Exception as error:
            refusal = self.refusal(error)
            # These hold the parsed body in a cycle, where many would pile up before a collection.
            error.__traceback__ = error.__cause__ = error.__context__ = None
            return refusal
        return UntilDisconnected(partial(self._answer, body, job), self.limits.client_timeout)

    async def _answer(self, body: Body, job: Job, send: Send) -> None:
        await self.health()
        reply = Reply(self.name, self.tokenizer, body, job)
        self.worker.start(job)
        try:
            if body.stream:
                await send_events(self._events(job, reply), send)
            else:
                await send_whole(await self._whole(job, reply), send)
        finally:
            self.worker.close(job)

    async def _whole(self, job: Job, reply: Reply) -> Response:
        try:
            async for choice, delta in self._deltas(job):
                reply.keep(choice, delta)
            return Response(await asyncio.to_thread(_serialized, reply), media_type="application/json")
        except Exception as error:
            return self.refusal(error)

    async def _events(self, job: Job, reply: Reply) -> AsyncIterator[Json]:
        try:
            async for choice, delta in self._deltas(job):
                yield reply.chunk(choice, delta)
            for chunk in reply.last_chunks():
                yield chunk
        except Exception as error:
            yield self._counted(error).body

    async def _deltas(self, job: Job) -> AsyncIterator[tuple[int, Completion]]:
        started, is_first = time.perf_counter(), True
        async for arrival in job.deltas():
            if is_first:
                self.metrics.first_token.observe(time.perf_counter() - started)
                is_first = False
            yield arrival
        self.metrics.duration.observe(time.perf_counter() - started)

    def _counted(self, error: Exception) -> ApiError:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif isinstance(error, Error | ClientDisconnect):
            error = ApiError(400 if isinstance(error, InputError | ClientDisconnect) else 500, str(error))
        elif not isinstance(error, ApiError):
            error = unexpected(error)
        self.metrics.errors.labels(error.status).inc()
        return error


def _api_key(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def _serialized(reply: Reply) -> str:
    text = io.StringIO()
    text.writelines(json.JSONEncoder().iterencode(reply.whole()))  # unlike `dumps`, lets other threads run
    return text.getvalue()
