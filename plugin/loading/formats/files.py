"""Reading a model's files: small ones as text, weights as memory maps."""

import json
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from pagedcl.errors import ModelError


def is_listed(path: Path) -> bool:
    """Whether the folder has this name in it. A dangling link is a lost file, not one that never was."""
    return os.path.lexists(path)


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from error
    if "\0" in text:
        raise ModelError(f"{path} holds NUL bytes; it is damaged, or not saved as UTF-8")
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is only a pointer to the file; fetch it with `git lfs pull`")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not is_listed(path):
        return {}
    try:
        content = json.loads(path.read_bytes())  # given bytes, json finds the encoding and skips a BOM
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def whole(value: Any) -> Any:
    """40.0 as 40, since JSON has one kind of number. Any other value stays as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _LabelledWritable:
    """OpenVINO shares only the memory of writable arrays, though it never writes to a weight."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


class MappedFiles:
    """Files that are read only when, and for as long as, their bytes are needed."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def open(self, path: Path) -> np.ndarray:
        """The file's bytes. The map is read-only, since Windows charges a writable one as memory in use."""
        try:
            with path.open("rb") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError) as error:
            raise ModelError(f"{path} cannot be read: {error}") from error
        return np.asarray(_LabelledWritable(np.frombuffer(self._maps[-1], np.uint8)))
