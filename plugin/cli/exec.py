"""Run a Python script, or a console command such as benchmark_app, in which OpenVINO has the device OCL."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pagedcl
from pagedcl.cli.escapes import tell


def main(argv: Sequence[str]) -> Any:
    """Returns what to pass to `sys.exit`. Everything after the program's name is the program's."""
    parser = argparse.ArgumentParser("pagedcl exec", "%(prog)s PROGRAM [ARGUMENTS]", __doc__)
    parser.add_argument(
        "program", metavar="PROGRAM", help="a script's path, or a command of this environment"
    )
    program = parser.parse_args(argv[:1]).program

    is_script = _is_script(Path(program))
    command = next(iter(metadata.entry_points(group="console_scripts", name=program)), None)
    if not is_script and not command:
        tell(
            f"pagedcl: error: {program} is neither a Python script nor a Python command of this environment; "
            "name the script itself, as in `pagedcl exec app.py`"
        )
        return 1
    pagedcl.patch_openvino()
    sys.argv = list(argv)
    if command and not is_script:
        return command.load()()
    sys.path.insert(0, str(Path(program).resolve().parent))  # as Python does, for the modules beside it
    runpy.run_path(program, run_name="__main__")
    return 0


def _is_script(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    is_for_python = not start.startswith(b"#!") or b"python" in start.splitlines()[0] or path.suffix == ".py"
    return is_for_python and b"\0" not in start
