"""Building a program with ocloc, Intel's offline GPU compiler."""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.intel.assembly import Kernel
from pagedcl.cl_kernels.device import Source


class BuildError(Exception):
    pass


def current_ocloc() -> str:
    return os.environ.get("PAGEDCL_OCLOC", "ocloc")


def build(source: Source, device: str, ocloc: str, keep: Path | None = None) -> list[Kernel]:
    """The program's kernels, in the order of building. After a spill the compiler may try one again.

    `keep` is a folder for the source and the assembly.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "program.cl").write_text(source.text, encoding="utf-8")
        options = " ".join(["-w", *source.options])
        command = [ocloc, "compile", "-q", "-file", "program.cl", "-device", device, "-options", options]
        dumping = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder / "dump")}
        dumping["IGC_ShaderDumpRegexFilter"] = r".*\.asm"  # writing the other stages takes time
        done = subprocess.run(command, cwd=folder, env=os.environ | dumping, capture_output=True, text=True)
        files = sorted(folder.glob("dump/*.asm"), key=lambda file: file.stat().st_mtime_ns)
        if done.returncode or not files:
            raise BuildError(f"{ocloc} built nothing for {device}:\n{done.stdout}{done.stderr}")
        kernels = [Kernel(file.read_text()) for file in files]
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            (keep / "program.cl").write_text(source.text, encoding="utf-8")
            for kernel, file in zip(kernels, files, strict=True):
                (keep / f"{kernel.name}.asm").write_text(file.read_text())
        return kernels
