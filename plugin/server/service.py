"""What the server does for any model: keys, the list of models, health, metrics and errors."""

import io
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from pagedcl.engine import LLM, Embedder
from pagedcl.errors import Error, InputError, ModelError
from pagedcl.server.errors import ApiError, unexpected
from pagedcl.server.intake import Intake, Work
from pagedcl.server.json_objects import Json
from pagedcl.server.limits import Limits
from pagedcl.server.metrics import Metrics
from pagedcl.server.sending import UntilDisconnected


class Service:
    """A subclass answers the routes that its kind of model can."""

    def __init__(
        self, model: LLM | Embedder, name: str, api_keys: Collection[str] | None, limits: Limits
    ) -> None:
        if api_keys is not None and not (api_keys and all(map(str.strip, api_keys))):
            raise InputError("the API key is empty")  # as from a shell variable that was never set
        if model.tokenizer is None:
            raise ModelError(f"{name} has no tokenizer.json, which a server needs")
        self.tokenizer, self.name, self.limits = model.tokenizer, name, limits
        self.metrics = Metrics(model.stats if isinstance(model, LLM) else dict)
        self._api_keys = [key.encode() for key in api_keys or ()]
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pagedcl"}
        self._intake = Intake(limits)

    async def authorize(self, request: Request) -> None:
        given = api_key_of(request).encode("latin-1")
        if self._api_keys and not any(secrets.compare_digest(given, key) for key in self._api_keys):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card]}

    async def model(self, name: str) -> Json:
        self.check_name(name)
        return self._card

    async def health(self) -> Json:
        return {"status": "ok"}

    async def report(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def completions(self, request: Request) -> Response:
        message = f"{self.name} is an encoder, which gives only /v1/embeddings"
        raise ApiError(404, message, "unsupported_route")

    async def chat_completions(self, request: Request) -> Response:
        return await self.completions(request)

    async def embeddings(self, request: Request) -> Response:
        message = f"{self.name} generates text; /v1/embeddings needs an encoder"
        raise ApiError(404, message, "unsupported_route")

    def fail_all(self, status: int, message: str) -> None:
        """End the requests that are being answered."""
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"this server has the model {self.name!r}, not {name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    async def handle(
        self,
        request: Request,
        prepare: Callable[[bytes], Work],
        answer: Callable[[Work, Send], Awaitable[None]],
    ) -> Response:
        try:
            work = await self._intake.take(request, prepare)
        except Exception as error:
            refusal = self.refusal(error)
            # These hold the parsed body in a cycle, where many would pile up before a collection.
            error.__traceback__ = error.__cause__ = error.__context__ = None
            return refusal
        return UntilDisconnected(partial(answer, work), self.limits.client_timeout)

    async def refuse(self, request: Request, error: Exception) -> Response:
        return self.refusal(error)

    def refusal(self, error: Exception) -> Response:
        error = self.counted(error)
        headers = {"connection": "close"} if error.status == 408 else None
        # ASCII, since a message may quote a client's text, and that may not be valid Unicode.
        return Response(json.dumps(error.body), error.status, headers, "application/json")

    def counted(self, error: Exception) -> ApiError:
        """The error as its client gets it, which the metrics count."""
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif isinstance(error, Error | ClientDisconnect):
            error = ApiError(400 if isinstance(error, InputError | ClientDisconnect) else 500, str(error))
        elif not isinstance(error, ApiError):
            error = unexpected(error)
        self.metrics.errors.labels(error.status).inc()
        return error


def api_key_of(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def json_response(content: Json) -> Response:
    text = io.StringIO()
    text.writelines(json.JSONEncoder().iterencode(content))  # unlike `dumps`, lets other threads run
    return Response(text.getvalue(), media_type="application/json")
