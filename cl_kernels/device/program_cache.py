"""Building programs once: in memory for this process, and as driver binaries on disk for the next."""

import contextlib
import hashlib
import os
import re
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeAlias

import platformdirs
import pyopencl as cl

from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.native import PendingProgram
from pagedcl.cl_kernels.device.records import write_atomically
from pagedcl.errors import DeviceError

_FORMAT = b"pagedcl program 1\n"  # then the binary's SHA-256, then the binary
_MOST_BUILDERS = 8  # each compiler takes some hundred megabytes
_Key: TypeAlias = tuple[str, tuple[str, ...]]  # a source and its options

_builds, _filter, _filter_lock = 0, contextlib.ExitStack(), threading.Lock()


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
        self._programs: dict[_Key, cl.Program] = {}
        self._pending: dict[_Key, PendingProgram] = {}
        self._locks: dict[_Key, threading.Lock] = {}
        self._builders: dict[int, ThreadPoolExecutor] = {}  # by the thread that they build for

    def __len__(self) -> int:
        return len(self._programs)

    def get(self, source: str, options: tuple[str, ...] = ()) -> cl.Program:
        key = source, options
        if (program := self._programs.get(key)) is not None:
            return program
        if not (builders := self._builders.get(threading.get_ident())):
            return self._built(key)
        if key not in self._pending:
            self._pending[key] = PendingProgram(partial(self._built, key))
            builders.submit(self._built, key)  # a failure comes again to whoever waits for it
        return self._pending[key]

    @contextlib.contextmanager
    def building_in_parallel(self) -> Iterator[None]:
        """Inside, this thread's `get` may give a `PendingProgram` rather than wait. Launches accept one."""
        thread = threading.get_ident()
        count = min(os.cpu_count() or 1, _MOST_BUILDERS)
        with ThreadPoolExecutor(count, "pagedcl-build") as builders:
            try:
                self._builders[thread] = builders
                yield
            except BaseException:
                builders.shutdown(cancel_futures=True)
                raise
            finally:
                self._builders.pop(thread, None)

    def _built(self, key: _Key) -> cl.Program:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._programs:
                self._programs[key] = self._load_or_build(*key)
            return self._programs[key]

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
        with _ignoring_remarks():
            return program.build(build_options(self._caps, options), cache_dir=False)


@contextlib.contextmanager
def _ignoring_remarks() -> Iterator[None]:
    """Drivers log remarks on success too. Warning filters are global, so overlapping builds share one."""
    global _builds
    with _filter_lock:
        if not _builds:
            _filter.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", cl.CompilerWarning)
        _builds += 1
    try:
        yield
    finally:
        with _filter_lock:
            _builds -= 1
            if not _builds:
                _filter.close()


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
