"""Serve a model over HTTP, to any client of OpenAI's API."""

import argparse
import ipaddress
import os
import socket
import sys
from contextlib import suppress

from pagedcl.cli import flags, llm_arguments
from pagedcl.engine import LLM, Embedder
from pagedcl.engine.llm import IsAnEncoder
from pagedcl.engine.memory import parse_size
from pagedcl.engine.options import checked_number
from pagedcl.errors import Error, InputError
from pagedcl.loading.pooling import POOLINGS

_LIMITS = [
    ("--max-queue", int, 1024, "N", "unfinished completions"),
    ("--max-queue-tokens", int, 2**24, "N", "in the prompts of those completions"),
    ("--max-body", str, "4MiB", "SIZE", "of one request"),
    ("--max-connections", int, 4096, "N", "open at once"),
    ("--client-timeout", float, 30, "SECONDS", "for a client that has stopped sending or reading"),
    ("--shutdown-timeout", float, 30, "SECONDS", "for open requests to finish after SIGTERM or Ctrl-C"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    llm_arguments.add_model_arguments(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1, so only this machine can connect"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")
    parser.add_argument("--name", help="what clients call the model (default: MODEL)")
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="that clients must send; repeat it for several (default: $PAGEDCL_API_KEY, or none)",
    )
    parser.add_argument(
        "--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call"
    )
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a name that clients reach it by"
    )
    parser.add_argument("--pooling", choices=POOLINGS, help="for an encoder (default: as its folder says)")
    limits = parser.add_argument_group("limits")
    for flag, kind, default, metavar, summary in _LIMITS:
        help = f"{summary} (default: %(default)s)"
        limits.add_argument(flag, type=kind, default=default, metavar=metavar, help=help)


def run(arguments: argparse.Namespace) -> None:
    try:
        from pagedcl.server.app import API_KEY_VARIABLE, create_app
        from pagedcl.server.browsers import BrowserGuard
        from pagedcl.server.connections import serve
        from pagedcl.server.limits import Limits
    except ModuleNotFoundError as error:
        raise Error(
            f"serving needs {error.name}: install the `serve` extra, with pip install '.[serve]'"
        ) from error

    max_body = parse_size("--max-body", arguments.max_body)
    limits = Limits(arguments.max_queue, max_body, arguments.max_queue_tokens, arguments.client_timeout)
    checked_number("--max-connections", arguments.max_connections, int, 1)
    checked_number("--shutdown-timeout", arguments.shutdown_timeout, float, 0)
    BrowserGuard(arguments.allow_origin, arguments.allow_host)  # refuse a bad one before the model is loaded
    with _bound(arguments.host, checked_number("--port", arguments.port, int, 0, 65535)) as listener:
        host, port = listener.getsockname()[:2]
        # On a network, the server has names that it cannot know.
        knows_names = ipaddress.ip_address(host).is_loopback or arguments.allow_host
        app = create_app(
            _open_model(arguments),
            arguments.name or arguments.model,
            arguments.api_key or os.environ.get(API_KEY_VARIABLE),
            limits,
            allowed_origins=arguments.allow_origin,
            allowed_hosts=[arguments.host, *arguments.allow_host] if knows_names else None,
        )
        listener.listen()
        print(
            f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True
        )
        serve(app, listener, arguments.max_connections, limits.client_timeout, arguments.shutdown_timeout)


def _open_model(arguments: argparse.Namespace) -> LLM | Embedder:
    if not arguments.pooling:
        with suppress(IsAnEncoder):
            return llm_arguments.open_llm(arguments)
    return Embedder(arguments.model, arguments.device, flags.config_of(arguments), pooling=arguments.pooling)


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
