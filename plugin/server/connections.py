"""Running the app on uvicorn, with the limits on connections that an ASGI app cannot set."""

import asyncio
import os
import signal
import socket
import sys
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from pagedcl.server.limits import PORTION

_OTHER_FILES = 1024  # for the driver, the model, and connections that were just accepted
_SECONDS_TO_SEND_AN_ERROR = 1


def serve(
    app: FastAPI,
    listener: socket.socket,
    max_connections: int,
    client_timeout: float,
    shutdown_timeout: float,
) -> None:
    """Until SIGTERM or Ctrl-C. Then open requests have `shutdown_timeout` seconds to finish."""

    class Connection(H11Protocol):  # uvicorn's other parser takes headers of any size
        """Drops a client that is late with a request's headers, or has stopped reading."""

        _headers_due: asyncio.TimerHandle | None = None
        _reading_due: asyncio.TimerHandle | None = None

        @property
        def is_answering(self) -> bool:
            return bool(self.cycle and not self.cycle.more_body and not self.cycle.response_complete)

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            connections[self] = None
            self._expect_headers()
            if len(connections) > max_connections:
                next(each for each in connections if not each.is_answering).drop()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            connections.pop(self, None)
            _cancel(self._headers_due)
            _cancel(self._reading_due)

        def on_response_complete(self) -> None:
            self._expect_headers()
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._reading_due = self.loop.call_later(client_timeout, self.drop)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._reading_due)

        def drop(self) -> None:
            connections.pop(self, None)
            self.transport.abort()  # `close` would wait until the client has read everything

        def _expect_headers(self) -> None:
            def drop_unless_they_came() -> None:
                if self.cycle is last_request:
                    self.drop()

            last_request = self.cycle
            _cancel(self._headers_due)
            self._headers_due = self.loop.call_later(client_timeout, drop_unless_they_came)

    connections: dict[Connection, None] = {}  # oldest first

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if self.should_exit and sig == signal.SIGINT:  # uvicorn would print a traceback for each request
                os._exit(130)
            super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            deadline = asyncio.create_task(self._end_requests())
            await super().shutdown(sockets)  # accept no more connections, and wait for the open ones
            deadline.cancel()

        async def _end_requests(self) -> None:
            await asyncio.sleep(shutdown_timeout)
            app.state.service.fail_all(503, "the server is shutting down")
            await asyncio.sleep(_SECONDS_TO_SEND_AN_ERROR)
            for connection in list(connections):
                connection.drop()

    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := max_connections + _OTHER_FILES):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    # Left alone, the system would buffer megabytes of a stream, and hide that nobody reads it.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PORTION)
    # A step gives up the GIL often, and a thread that parses would keep it 5 ms.
    sys.setswitchinterval(0.0005)
    Server(uvicorn.Config(app, http=Connection, ws="none", log_level="warning")).run([listener])


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
