"""What is remembered about a device between processes: small JSON files with a version and a checksum."""

import hashlib
import json
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from pagedcl.cl_kernels.device.capabilities import Capabilities

FORMAT = 1
_KERNEL_FOLDERS = ("include", "tile", "attention", "experts", "linear")


class UnusableRecord(Exception):
    """The message completes the sentence "The file ..."."""


class Record:
    """One table about one back end on one device."""

    def __init__(self, folder: Path, caps: Capabilities, backend: str) -> None:
        name = re.sub(r"[^a-z0-9]+", "-", f"{caps.name} {backend}".lower())[-80:].strip("-")
        platform = caps.driver.rsplit(" ", 1)[0]  # two drivers may offer one device
        self.path = folder / f"{name}-{_digest([caps.name, caps.compute_units, platform])[:8]}.json"
        self._driver = caps.driver

    @property
    def stamp(self) -> str:
        """Changes with the driver and with the kernels' text, after which old checks prove nothing."""
        return _digest([self._driver, _kernels_digest()])

    def read(self) -> dict[str, Any]:
        """The table, which is empty if there is no file."""
        try:
            stored = json.loads(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise UnusableRecord(f"cannot be read ({error.strerror})") from error
        except (ValueError, RecursionError) as error:
            raise UnusableRecord("is damaged") from error
        if not isinstance(stored, dict) or "format" not in stored:
            raise UnusableRecord("is damaged")
        if stored["format"] != FORMAT:
            raise UnusableRecord(f"has format {stored['format']!r}, and this release reads format {FORMAT}")
        if stored.pop("checksum", None) != _digest(stored):
            raise UnusableRecord("is damaged")
        return stored["table"]

    def write(self, table: dict[str, Any]) -> None:
        stored = {"format": FORMAT, "table": table}
        text = json.dumps({**stored, "checksum": _digest(stored)}, indent=2)
        write_atomically(self.path, f"{text}\n".encode())


def write_atomically(path: Path, content: bytes) -> None:
    """Other processes never see half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.write_bytes(content)
        draft.replace(path)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@cache
def _kernels_digest() -> str:
    root = Path(__file__).parents[1]
    files = [file for folder in _KERNEL_FOLDERS for file in (root / folder).rglob("*.cl")]
    return _digest(sorted(file.read_text(encoding="utf-8") for file in files))
