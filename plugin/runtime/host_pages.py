"""Taking weights out of the host's memory once they are on the device.

An integrated GPU's memory is the host's, so the pages of a mapped weights file would be a second copy.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path
from typing import NamedTuple

import openvino as ov

_SMALLEST_WEIGHT = 1 << 16  # bytes
_BYTES_BETWEEN_DROPS = 1 << 26


class Span(NamedTuple):
    start: int
    size: int


class HostPages:
    """The memory that holds a model's weights. A page that is dropped is read again if it is used again."""

    def __init__(self, model: ov.Model) -> None:
        constants = (op for op in model.get_ops() if op.get_type_name() == "Constant")
        arrays = [op.data for op in constants if op.get_byte_size() >= _SMALLEST_WEIGHT]
        self._spans = [Span(array.ctypes.data, array.nbytes) for array in arrays]
        if sys.platform != "win32":
            self._spans = [
                mapping
                for mapping in _read_only_files()
                if any(0 <= span.start - mapping.start < mapping.size for span in self._spans)
            ]
        self._dropped_at = 0

    def drop(self, loaded: int, total: int) -> None:
        """Given the progress of loading, in bytes."""
        if loaded < min(total, self._dropped_at + _BYTES_BETWEEN_DROPS):
            return
        self._dropped_at = loaded
        for start, size in self._spans:
            address, length = ctypes.c_void_p(start), ctypes.c_size_t(size)
            if sys.platform == "win32":  # pages that are not locked leave the working set
                ctypes.windll.kernel32.VirtualUnlock(address, length)
            else:
                ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)


def mapped_files(addresses: list[int]) -> set[str]:
    """The paths of the files in which any of these addresses lie, as far as the system tells."""
    mappings = _read_only_files().items()
    return {path for (start, size), path in mappings if any(0 <= at - start < size for at in addresses)}


def _read_only_files() -> dict[Span, str]:
    """Linux's mappings of them. From any other memory, dropping a page would lose its content."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return {}
    paths = {}
    for addresses, permissions, _, _, inode, *path in (line.split(maxsplit=5) for line in lines):
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        if permissions.startswith(b"r-") and int(inode):
            paths[Span(start, end - start)] = os.fsdecode(b"".join(path))
    return paths
