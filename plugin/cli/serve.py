"""Serve a model over HTTP, to any client of OpenAI's API."""

import argparse
import os
import signal
import socket
import sys
from types import FrameType

from pagedcl.cli import llm_arguments
from pagedcl.engine.memory import parse_size
from pagedcl.engine.options import checked_number
from pagedcl.errors import Error, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    llm_arguments.add_model_arguments(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1, so only this machine can connect"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")
    parser.add_argument("--name", help="what clients call the model (default: MODEL)")
    parser.add_argument(
        "--api-key", metavar="KEY", help="that clients must send (default: $PAGEDCL_API_KEY, or none)"
    )
    parser.add_argument(
        "--max-queue", type=int, default=1024, metavar="N", help="unfinished completions (default: 1024)"
    )
    parser.add_argument("--max-body", default="4MiB", metavar="SIZE", help="of one request (default: 4MiB)")


def run(arguments: argparse.Namespace) -> None:
    try:
        import uvicorn

        from pagedcl.server.app import API_KEY_VARIABLE, Limits, create_app
    except ModuleNotFoundError as error:
        raise Error(
            f"serving needs {error.name}: install the `serve` extra, with pip install '.[serve]'"
        ) from error

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if self.should_exit and sig == signal.SIGINT:  # uvicorn would print a traceback for each request
                os._exit(130)
            super().handle_exit(sig, frame)  # accept no more connections, and finish the open requests

    limits = Limits(arguments.max_queue, parse_size("--max-body", arguments.max_body))
    api_key = os.environ.get(API_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    with _bound(arguments.host, checked_number("--port", arguments.port, int, 0, 65535)) as listener:
        app = create_app(
            llm_arguments.open_llm(arguments), arguments.name or arguments.model, api_key, limits
        )
        listener.listen()
        host, port = listener.getsockname()[:2]
        print(
            f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True
        )
        Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Take the port before the model is loaded, which is a long wait for an error."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    if os.name == "posix":  # restart at once; on Windows this would share a port that is in use
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
    return listener
