"""From the bytes of a request to the work that it asks for, at little cost to other requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from pagedcl.errors import CapacityError
from pagedcl.loading import Tokenizer
from pagedcl.server.errors import ApiError
from pagedcl.server.limits import MAX_HELD_BODIES, PORTION, Limits
from pagedcl.server.sending import while_connected

Work = TypeVar("Work")

_SLICE = 2**15  # characters of a long text that are counted at a time
_TOKENS_FOR_A_CUT = 64  # more than cutting a text in two can add


class Intake:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held_bytes = 0
        # More threads would only take turns with the event loop. Small requests never wait for large ones.
        self._for_small, self._for_large = (ThreadPoolExecutor(1, "pagedcl-intake") for _ in range(2))

    async def take(self, request: Request, prepare: Callable[[bytes], Work]) -> Work:
        """Read the body, and `prepare` it on a thread."""
        content = bytearray()
        try:
            await self._read(request, content)
            thread = self._for_small if len(content) <= PORTION else self._for_large
            preparing = asyncio.wrap_future(thread.submit(lambda: prepare(bytes(content))))
            return await while_connected(preparing, request.receive)
        except CapacityError as error:
            raise ApiError(400, str(error), "context_length_exceeded") from error
        finally:
            self._held_bytes -= len(content)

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


def refuse_if_far_too_long(text: str, tokenizer: Tokenizer, most: int) -> None:
    """Tokenize no more of a text than it takes to know that it cannot fit."""
    if len(text) <= most:
        return
    at_least = 0
    for start in range(0, len(text) - _SLICE, _SLICE):
        at_least += len(tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_FOR_A_CUT
        if at_least > most:
            raise CapacityError(f"the prompt has over {at_least:,} tokens; at most {most:,} fit")
