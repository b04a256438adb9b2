"""Flags that several commands share."""

import argparse
from typing import Any

from pagedcl.errors import InputError


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_device(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "-d", "--device", default="OCL", help="an id or part of a name from `pagedcl devices`"
    )


def add_config(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--precision", choices=["f16", "f32"], help="default: f16 on a GPU, f32 on a CPU")
    parser.add_argument(
        "--config", action="append", default=[], metavar="KEY=VALUE", help="a compile setting"
    )


def config_of(arguments: argparse.Namespace) -> dict[str, Any]:
    config = {"INFERENCE_PRECISION_HINT": arguments.precision} if arguments.precision else {}
    for entry in arguments.config:
        key, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f"--config takes KEY=VALUE, not {entry!r}")
        config[key.strip()] = value.strip()
    return config
