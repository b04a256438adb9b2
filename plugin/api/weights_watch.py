"""Noticing that the weights of a model, which may lie in mapped files, are no longer those that it had."""

import os
import weakref
import zlib
from contextlib import suppress

import numpy as np
import openvino as ov

from pagedcl.runtime.host_pages import mapped_files

_SAMPLED_BYTES = 4096  # of each constant; all of them would take seconds at every compilation


class WeightsWatch:
    """Compares each file's size and time, and a sample of the weights, since a copy may keep both."""

    def __init__(self, model: ov.Model) -> None:
        self._arrays = [op.data for op in model.get_ops() if op.get_type_name() == "Constant"]
        self._files: dict[str, tuple[int, tuple[int, int]]] = {}
        for path in mapped_files([array.ctypes.data for array in self._arrays]):
            with suppress(OSError):  # it was deleted, so nobody can open it to write either
                # Held open, because renaming or replacing a file leaves its mapping as it was.
                descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                self._files[path] = descriptor, _size_and_time(descriptor)
        self._checksums = self._sample()

    def changed(self) -> str | None:
        """What has changed, if anything has."""
        for path, (descriptor, before) in self._files.items():  # first: reading a truncated file is fatal
            if _size_and_time(descriptor) != before:
                return path
        return None if self._sample() == self._checksums else "a weight"

    def _sample(self) -> list[int]:
        return [zlib.crc32(array.reshape(-1).view(np.uint8)[:_SAMPLED_BYTES].data) for array in self._arrays]


def _size_and_time(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
