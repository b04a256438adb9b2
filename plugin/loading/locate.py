"""From what the user typed to the file that holds the model, downloading it if it is on the hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pagedcl.errors import InputError, ModelError
from pagedcl.loading.formats.model_files import EXPECTED, MODEL_FILES, main_file, refuse_adapter
from pagedcl.loading.hub import hub_folder

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


class Location(NamedTuple):
    folder: Path
    file: Path
    unfetched: list[str]  # files that the model may have on a hub that is out of reach


def locate(name: str | os.PathLike[str], check: Callable[[Path, str], object]) -> Location:
    """`check(folder, file name)` may refuse the model before a long download."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip() or "\0" in str(name):
        raise InputError(f"a model is named by a folder or a hub id, not by {name!r}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's method raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (and these two for a name that is too long)
        if path.suffix.lower() in (".xml", ".onnx") or path.name in MODEL_FILES:
            return Location(path.parent, path, [])
        if path.suffix.lower() == ".gguf":
            raise ModelError(f"{path}: GGUF files do not load; export the original model with optimum-intel")
        raise ModelError(f"{path} is not a model: give a folder, a hub id, or an .xml or .onnx file")
    unfetched: list[str] = []
    if not os.path.isdir(path):  # noqa: PTH112
        # "exports/typo" is a mistyped path, not a hub id, when "exports" is a folder here.
        is_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and path.suffix not in (".xml", ".onnx")
        if not is_id or os.path.lexists(path) or (len(path.parts) > 1 and path.parent.is_dir()):
            raise ModelError(f"there is no folder or file {path}")
        path, unfetched = hub_folder(str(name), check)
    if file := main_file(path):
        return Location(path, file, unfetched)
    refuse_adapter(path)
    raise ModelError(f"{path} holds no model: {EXPECTED}")
