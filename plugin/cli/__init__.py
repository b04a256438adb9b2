"""The `pagedcl` command.

Each command is a module here with `add_arguments(parser)` and `run(arguments)`, and is imported only
when it is the one asked for.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from pagedcl import __version__
from pagedcl.cli.escapes import escaped, tell
from pagedcl.errors import Error

COMMANDS = {
    "generate": "answer a prompt, or a file of prompts",
    "chat": "hold a conversation",
    "serve": "serve a model to clients of OpenAI's API",
    "bench": "measure a model's prefill and decode speed",
    "transform": "rewrite an IR's attention as PagedAttention",
    "exec": "run a Python program in which OpenVINO has the device OCL",
    "devices": "list the OpenCL devices",
    "selftest": "check the kernels on a device, and print a report",
    "tune": "search for the fastest tilings on a device",
    "kernels": "write the kernels that an Intel GPU would build",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "exec":  # the program keeps its own flags, warnings and tracebacks
        return import_module("pagedcl.cli.exec").main(argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot encode
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments = _parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"pagedcl: warning: {message}")
            status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the reader left, as `head` does; Python must not flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        about_file = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        tell(f"pagedcl: error: {about_file or error}")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status


class _Parser(argparse.ArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        super().exit(status, message and escaped(message))  # it may quote the name of a file


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="pagedcl", description="Run language models on any OpenCL device.")
    parser.add_argument("--version", action="version", version=f"pagedcl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(2)
    name = parser.parse_args(argv[:1]).command

    module = import_module(f"pagedcl.cli.{name}")
    parser = _Parser(prog=f"pagedcl {name}", description=module.__doc__)
    parser.set_defaults(run=module.run)
    module.add_arguments(parser)
    # Plain parsing would miss an optional positional argument that comes after a flag.
    arguments, rest = parser.parse_known_intermixed_args(argv[1:])
    if rest:
        advice = "see --help" if rest[0].startswith("-") else "put text that has spaces in quotes"
        parser.exit(2, f"{parser.prog}: error: unrecognized arguments: {' '.join(rest)}; {advice}\n")
    return arguments
