"""Building programs once: in memory for this process, and as driver binaries on disk for the next."""

import contextlib
import hashlib
import os
import re
import threading
import warnings
from pathlib import Path

import platformdirs
import pyopencl as cl

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.records import write_atomically
from pagedcl.errors import DeviceError

_FORMAT = b"pagedcl program 1\n"  # then the binary's SHA-256, then the binary


def default_cache_dir() -> Path:
    return Path(os.environ.get("PAGEDCL_CACHE_DIR") or platformdirs.user_cache_dir("pagedcl"))


def build_options(caps: Capabilities, options: tuple[str, ...]) -> list[str]:
    """All that the driver is given, for a program with these options of its own."""
    return ["-w", *([] if caps.is_gpu or caps.is_cpu else ["-DSIMULATED"]), *options]


class ProgramCache:
    """The disk is only a shortcut: a damaged file or an unwritable folder costs a build, nothing more."""

    def __init__(self, context: cl.Context, caps: Capabilities, folder: Path) -> None:
        self._context = context
        self._caps = caps
        self._folder = folder / "programs"
        self._programs: dict[tuple[str, tuple[str, ...]], cl.Program] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._programs)

    def get(self, source: str, options: tuple[str, ...] = ()) -> cl.Program:
        with self._lock:
            if (source, options) not in self._programs:
                self._programs[source, options] = self._load_or_build(source, options)
            return self._programs[source, options]

    def _load_or_build(self, source: str, options: tuple[str, ...]) -> cl.Program:
        key = "\0".join([self._caps.name, self._caps.driver, *options, source])
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        if binary := _read_binary(path):
            with contextlib.suppress(cl.Error):
                return self._build(binary, options)
        try:
            program = self._build(source, options)
            if "sm_90a" in source:
                program = self._build(_for_sm_90a(program.binaries[0]), options)
        except cl.Error as error:
            raise DeviceError(f"{self._caps.name} failed to build a kernel: {error}") from error
        _write_binary(path, program.binaries[0])
        return program

    def _build(self, code: str | bytes, options: tuple[str, ...]) -> cl.Program:
        if isinstance(code, bytes):
            program = cl.Program(self._context, self._context.devices, [code])
        else:
            program = cl.Program(self._context, code)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # drivers log remarks on success too
            return program.build(build_options(self._caps, options), cache_dir=False)


def _for_sm_90a(ptx: bytes) -> bytes:
    """NVIDIA's PTX with the instructions that tile/hopper.cl hid from the compiler."""
    ptx = (
        re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx)
        .replace(b"/*sm_90a", b"")
        .replace(b"sm_90a*/", b"")
    )
    # Warpgroups can trade registers only if the kernel starts with a known number of them.
    return re.sub(rb"\.(req|max)ntid 384, 1, 1", rb"\g<0>\n.minnctapersm 1", ptx)


def _read_binary(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes().removeprefix(_FORMAT)
    except OSError:
        return None
    digest, binary = stored[:32], stored[32:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write_binary(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        write_atomically(path, _FORMAT + hashlib.sha256(binary).digest() + binary)
