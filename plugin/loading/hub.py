"""Fetching a model from the Hugging Face hub, and knowing when the copy in its cache is complete."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants

from pagedcl.errors import ModelError
from pagedcl.loading.formats.checkpoint import checkpoint_files
from pagedcl.loading.formats.files import read_json
from pagedcl.loading.formats.model_files import EXPECTED, MODEL_FILES, ir_files, main_file
from pagedcl.loading.formats.tokenizer_config import TEMPLATE_FILES
from pagedcl.loading.pooling import POOLING_FILES

_ALWAYS_READ = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    *_ALWAYS_READ,
    *TEMPLATE_FILES,
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "adapter_config.json",
    *POOLING_FILES,
]


def hub_folder(repository: str, check: Callable[[Path, str], object]) -> tuple[Path, list[str]]:
    """The model's folder in the cache, and the files that it may lack because the hub is out of reach."""
    cached = _cached(repository)
    # Only the hub knows which files of weights an ONNX model has.
    if cached and cached[1].suffix != ".onnx" and not _unknown_files(cached[0]):
        return cached[0], []
    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        return _download(repository, check), []
    except ModelError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, and has changed libraries
        failure = f"the Hugging Face hub did not supply it: {' '.join(str(error).split())}"
        if not cached:
            raise ModelError(f"{repository} is not a folder, and {failure}") from error
        unknown = _unknown_files(cached[0])
        lack = f"the cached copy of {repository} has no {' or '.join(unknown)}, and {failure}"
        if {"config.json", "tokenizer.json", "tokenizer_config.json"} & set(unknown):
            raise ModelError(lack) from error
        if unknown:
            warnings.warn(lack, stacklevel=2)
        return cached[0], unknown


def _cached(repository: str) -> tuple[Path, Path] | None:
    """The folder and main file of a copy that has its weights. The client takes half a second to import."""
    root = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
    try:
        folder = root / "snapshots" / (root / "refs" / "main").read_text(encoding="utf-8").strip()
    except OSError:
        return None
    file = main_file(folder)
    if file is None or not file.exists():
        return None
    weights = (
        [] if file.suffix == ".onnx" else (ir_files if file.suffix == ".xml" else checkpoint_files)(file)
    )
    links = [folder / name for name in _SMALL_FILES if (folder / name).is_symlink()]
    return (folder, file) if all(path.exists() for path in (*weights, *links)) else None


def _unknown_files(folder: Path) -> list[str]:
    """The files that would matter, are not here, and may be on the hub."""
    settings, needed = read_json(folder / "tokenizer_config.json"), list(_ALWAYS_READ)
    if "chat_template" not in settings:
        needed.append("chat_template.jinja")
    if not {"added_tokens_decoder", "eos_token"} & set(settings):
        needed.append("special_tokens_map.json")
    return [name for name in needed if not (folder / name).exists() and not _absence(folder, name).exists()]


def _absence(folder: Path, name: str) -> Path:
    """The empty file by which the hub's cache records that a revision has no file of this name."""
    return folder.parents[1] / ".no_exist" / folder.name / name


def _download(repository: str, check: Callable[[Path, str], object]) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    folder = Path(str(snapshot_download(repository, allow_patterns=_SMALL_FILES)))
    offered = list_repo_files(repository)
    main = next((name for name in MODEL_FILES if name in offered), None)
    if main is None:
        raise ModelError(f"{repository} on the Hugging Face hub holds no model: {EXPECTED}")
    check(folder, main)
    patterns = _SMALL_FILES + MODEL_FILES[main]
    wanted = [name for name in offered if any(fnmatch(name, pattern) for pattern in patterns)]
    folder = Path(str(snapshot_download(repository, allow_patterns=wanted)))
    if lost := [name for name in wanted if not (folder / name).exists()]:
        raise OSError(f"{lost[0]} did not arrive")  # the client falls back on whatever is cached
    with suppress(OSError):  # a cache that cannot be written only costs asking again
        for name in set(_SMALL_FILES) - set(offered):
            _absence(folder, name).parent.mkdir(parents=True, exist_ok=True)
            _absence(folder, name).touch()
    return folder
