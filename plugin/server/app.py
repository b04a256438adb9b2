"""The HTTP routes."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pagedcl.engine import LLM, Embedder
from pagedcl.server.browsers import BrowserGuard
from pagedcl.server.completions import CompletionService
from pagedcl.server.embeddings import EmbeddingService
from pagedcl.server.errors import ApiError
from pagedcl.server.limits import Limits

API_KEY_VARIABLE = "PAGEDCL_API_KEY"


def create_app(
    llm: LLM | Embedder,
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
    settings = name, [api_key] if isinstance(api_key, str) else api_key, limits or Limits()
    service = (
        EmbeddingService(llm, *settings) if isinstance(llm, Embedder) else CompletionService(llm, *settings)
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.stop)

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
    v1.post("/embeddings")(service.embeddings)
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service = service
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
