"""Write every program that a model would build on an Intel GPU, as self-contained .cl files."""

import argparse
from pathlib import Path

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.program_cache import build_options
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cli import flags
from pagedcl.cli.programs import (
    MOST_TOKENS,
    AttentionSizes,
    Programs,
    attention_programs,
    dry_run_on,
    model_programs,
    typical_programs,
)
from pagedcl.config import Config
from pagedcl.engine.options import checked_number
from pagedcl.errors import InputError
from pagedcl.loading import load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder or hub id (default: Llama-3-8B's shape in f16, int8 and int4, and dense attention)",
    )
    parser.add_argument(
        "--target",
        required=True,
        choices=TARGETS,
        help="Iris Xe and Meteor Lake; Arc A; Data Center GPU Max; Arc B and Lunar Lake; Panther Lake",
    )
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="made if it is missing"
    )
    parser.add_argument("--precision", choices=FLOAT_TYPES, help="default: f16; bf16 is for attention alone")
    parser.add_argument(
        "--config", action="append", default=[], metavar="KEY=VALUE", help="a compile setting"
    )
    parser.add_argument(
        "--max-batched-tokens",
        type=int,
        default=MOST_TOKENS,
        metavar="N",
        help=f"the largest step (default: {MOST_TOKENS})",
    )
    group = parser.add_argument_group("attention, without a MODEL")
    for name, default in AttentionSizes._field_defaults.items():
        group.add_argument(flags.flag(name), type=int, metavar="N", help=f"default: {default}")


def run(arguments: argparse.Namespace) -> None:
    caps = TARGETS[arguments.target]
    programs = _programs(caps, arguments)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, (text, options) in sorted(programs.items()):
        path = arguments.output / f"{name}.cl"
        path.write_text(
            f"// Build options: {' '.join(build_options(caps, options))}\n{text}", encoding="utf-8"
        )
        print(path)


def _programs(caps: Capabilities, arguments: argparse.Namespace) -> Programs:
    given = {
        name: value for name in AttentionSizes._fields if (value := getattr(arguments, name)) is not None
    }
    sizes = AttentionSizes(**given)
    if arguments.model and given:
        raise InputError(f"a MODEL has its own sizes, so {flags.flag(next(iter(given)))} cannot apply")
    if arguments.precision == "bf16" and not arguments.model and not arguments.config:
        return attention_programs(dry_run_on(caps), sizes, "bf16")
    config = Config.parse(flags.config_of(arguments))
    most_tokens = checked_number("max_batched_tokens", arguments.max_batched_tokens, int, 1, 1 << 16)
    if arguments.model:
        return model_programs(dry_run_on(caps), load_model(arguments.model), config, most_tokens)
    return typical_programs(caps, sizes, config, most_tokens)
