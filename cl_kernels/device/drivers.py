"""Making OpenCL drivers visible, and saying what to install when there is none."""

import contextlib
import ctypes
import os
import sys
from importlib import metadata
from pathlib import Path

_INSTALLING_HELP = (
    "Install your GPU's OpenCL driver (Intel on Debian or Ubuntu: "
    "`apt install intel-opencl-icd`; NVIDIA, AMD and Windows: the graphics driver), or run on the "
    "processor with pagedcl's `cpu` extra: `pip install '.[cpu]'` in its checkout."
)
_ADMINISTRATOR_HELP = (
    "The `cpu` extra is installed, but Windows' OpenCL library ignores it in an administrator's process: "
    "use a shell that was not started with 'Run as administrator'."
)
_CPU_RUNTIME_LIBRARIES = ("libintelocl.so", "intelocl64.dll")


def register_cpu_runtime() -> None:
    """Make the `cpu` extra's runtime visible, if it is installed."""
    # The runtime's .icd file names a wrong path, and OCL_ICD_VENDORS would hide the system's drivers.
    library = _cpu_runtime()
    listed = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if library and (threads := library.with_name("libtbb.so.12")).exists():
        # openvino brings an older TBB of the same name, beside which the runtime would silently not load.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(threads), ctypes.RTLD_GLOBAL)
    if library and not any(Path(name).name == library.name for name in listed):
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*listed, str(library)])


def no_device_help() -> str:
    return f"No OpenCL device was found. {why_no_processor() or _INSTALLING_HELP}"


def why_no_processor() -> str:
    """If the `cpu` extra is known not to load. With raised privileges, OCL_ICD_FILENAMES is not read."""
    is_ignored = sys.platform == "win32" and ctypes.windll.shell32.IsUserAnAdmin() and _cpu_runtime()
    return _ADMINISTRATOR_HELP if is_ignored else ""


def _cpu_runtime() -> Path | None:
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    paths = (Path(file.locate()) for file in files if file.name in _CPU_RUNTIME_LIBRARIES)
    return next((Path(os.path.normpath(path)) for path in paths if path.exists()), None)
