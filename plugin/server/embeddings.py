"""The route of an encoder."""

import asyncio
import base64
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from pagedcl.engine import Embedder
from pagedcl.engine.prompts import each_prompt
from pagedcl.errors import CapacityError, InputError
from pagedcl.server.errors import ApiError, queue_full
from pagedcl.server.intake import refuse_if_far_too_long
from pagedcl.server.json_objects import JsonObject
from pagedcl.server.limits import Limits
from pagedcl.server.sending import send_whole
from pagedcl.server.service import Service, json_response

_TEXTS_IN_A_TURN = 64  # after which other requests get the device, and a client that has left is noticed


class EmbeddingBody(JsonObject):
    ignored = {"user"}

    model: str | None = None
    input: str | list[Any] = Field(min_length=1)
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"


class _Job(NamedTuple):
    body: EmbeddingBody
    texts: list[list[int]]


class EmbeddingService(Service):
    def __init__(
        self, embedder: Embedder, name: str, api_keys: Collection[str] | None, limits: Limits
    ) -> None:
        super().__init__(embedder, name, api_keys, limits)
        embedder.embed("a")  # compile the kernels now, not while a client waits
        self._embedder, self._thread = embedder, ThreadPoolExecutor(1, "pagedcl-engine")
        self._queued = 0  # texts
        self._failure: tuple[int, str] | None = None

    async def embeddings(self, request: Request) -> Response:
        return await self.handle(request, self._prepare, self._answer)

    def fail_all(self, status: int, message: str) -> None:
        self._failure = status, message

    def stop(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, content: bytes) -> _Job:
        body = EmbeddingBody.parse(content)
        self.check_name(body.model)
        texts = each_prompt(body.input)
        if len(texts) > self.limits.max_queue:
            raise InputError(f"one request may ask for at most {self.limits.max_queue} embeddings")
        encoded = []
        for index, text in enumerate(texts):
            try:
                if isinstance(text, str):
                    refuse_if_far_too_long(text, self.tokenizer, self._embedder.max_prompt_tokens)
                encoded.append(self._embedder.encode(text))
            except (InputError, CapacityError) as error:
                raise type(error)(f"input {index}: {error}") from error
        return _Job(body, encoded)

    async def _answer(self, job: _Job, send: Send) -> None:
        if self._queued + len(job.texts) > self.limits.max_queue:
            raise queue_full()
        self._queued += len(job.texts)
        try:
            with self.metrics.duration.time():
                vectors = await self._vectors(job)
            response = await asyncio.to_thread(self._response, job, vectors)
        except Exception as error:
            response = self.refusal(error)
        finally:
            self._queued -= len(job.texts)
        await send_whole(response, send)

    async def _vectors(self, job: _Job) -> list[np.ndarray]:
        vectors: list[np.ndarray] = []
        for start in range(0, len(job.texts), _TEXTS_IN_A_TURN):
            texts = job.texts[start : start + _TEXTS_IN_A_TURN]
            turn = self._thread.submit(self._embedder.embed, texts, job.body.dimensions)
            vectors.extend(await asyncio.wrap_future(turn))
            if self._failure:
                raise ApiError(*self._failure)
        return vectors

    def _response(self, job: _Job, vectors: list[np.ndarray]) -> Response:
        def shown(vector: np.ndarray) -> Any:
            if job.body.encoding_format == "base64":
                return base64.b64encode(vector.astype("<f4").tobytes()).decode()
            return vector.tolist()

        data = [
            {"object": "embedding", "index": i, "embedding": shown(each)} for i, each in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, job.texts)))
        return json_response({"object": "list", "data": data, "model": self.name, "usage": usage})
