"""Sending an answer to a client that may leave, or stop reading."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from pagedcl.server.limits import PORTION

Result = TypeVar("Result")


async def while_connected(work: Awaitable[Result], receive: Receive) -> Result:
    """Cancel the work as soon as the client leaves. The request's body must have been read."""

    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(disconnected())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class UntilDisconnected(Response):
    """A response that is cancelled when its client leaves, or has stopped reading for `seconds`."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]], seconds: float) -> None:
        super().__init__()
        self._respond, self._seconds = respond, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._seconds):
                await send(message)

        with contextlib.suppress(ClientDisconnect, TimeoutError):
            await while_connected(self._respond(send_in_time), receive)


async def send_events(events: AsyncIterator[Any], send: Send) -> None:
    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for event in events:
        data = f"data: {json.dumps(event)}\n\n".encode()
        await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def send_whole(response: Response, send: Send) -> None:
    """In portions, so that each has its own time limit."""
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    for start in range(0, len(response.body), PORTION):
        more = start + PORTION < len(response.body)
        await send(
            {"type": "http.response.body", "body": response.body[start : start + PORTION], "more_body": more}
        )
