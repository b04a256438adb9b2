"""From what the user typed to the file that holds the model, downloading it if it is on the hub."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants

from pagedcl.errors import InputError, ModelError
from pagedcl.loading.formats.checkpoint import SHARD_INDEX, SINGLE_FILE, checkpoint_files

# The files that can hold a model, best first, each with a pattern for all that belongs to it.
_MODEL_FILES = {
    "openvino_model.xml": "openvino_model.*",
    SINGLE_FILE: SINGLE_FILE,
    SHARD_INDEX: "model*.safetensors*",
    "model.onnx": "model.onnx*",
    "onnx/model.onnx": "onnx/model.onnx*",
}
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_EXPECTED = f"expected one of {', '.join(_MODEL_FILES)}"


def locate(name: str | os.PathLike[str], check: Callable[[Path, str], object]) -> tuple[Path, Path]:
    """A model's folder and its main file. `check(folder, file name)` may refuse it before a long download."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip() or "\0" in str(name):
        raise InputError(f"a model is named by a folder or a hub id, not by {name!r}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's method raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (and these two for a name that is too long)
        if path.suffix.lower() in (".xml", ".onnx") or path.name in _MODEL_FILES:
            return path.parent, path
        raise ModelError(f"{path} is not a model: give a folder, a hub id, or an .xml or .onnx file")
    if not os.path.isdir(path):  # noqa: PTH112
        # "exports/typo" is a mistyped path, not a hub id, when "exports" is a folder here.
        is_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and path.suffix not in (".xml", ".onnx")
        if not is_id or (len(path.parts) > 1 and path.parent.is_dir()):
            raise ModelError(f"there is no folder or file {path}")
        path = _downloaded(str(name)) or _download(str(name), check)
    if file := _main_file(path):
        return path, file
    raise ModelError(f"{path} holds no model: {_EXPECTED}")


def _main_file(folder: Path) -> Path | None:
    known = [folder / name for name in _MODEL_FILES if (folder / name).is_file()]
    graphs = [path for path in folder.glob("*.xml") if "tokenizer" not in path.name]
    return known[0] if known else graphs[0] if len(graphs) == 1 else None


def _downloaded(repository: str) -> Path | None:
    """A complete copy in the hub's cache. Its client would take a second to import, and ask the network."""
    root = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
    try:
        folder = root / "snapshots" / (root / "refs" / "main").read_text(encoding="utf-8").strip()
    except OSError:
        return None
    file = _main_file(folder)
    if file is None or file.suffix == ".onnx":  # only the hub knows which files of weights an ONNX model has
        return None
    needed = [file.with_suffix(".bin")] if file.suffix == ".xml" else checkpoint_files(folder)
    needed += [folder / "config.json", folder / "tokenizer.json"]
    return folder if all(path.exists() for path in needed) else None


def _download(repository: str, check: Callable[[Path, str], object]) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        return Path(str(snapshot_download(repository, allow_patterns=patterns)))

    try:
        folder = fetch(_SMALL_FILES)  # first, so that a copy that has its weights is complete
        if constants.HF_HUB_OFFLINE:
            return folder
        offered = list_repo_files(repository)
        main = next((name for name in _MODEL_FILES if name in offered), None)
        if main is None:
            raise ModelError(f"{repository} on the Hugging Face hub holds no model: {_EXPECTED}")
        check(folder, main)
        return fetch([name for name in offered if fnmatch(name, _MODEL_FILES[main])])
    except ModelError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, and has changed libraries
        reason = " ".join(str(error).split())
        raise ModelError(
            f"{repository} is not a folder, and the Hugging Face hub did not supply it: {reason}"
        ) from error
