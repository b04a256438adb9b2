"""Building programs with ocloc, Intel's offline GPU compiler."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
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
    listings = _assemble([source], device, ocloc)
    kernels = [Kernel(listing) for listing in listings]
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / "program.cl").write_text(source.text, encoding="utf-8")
        for kernel, listing in zip(kernels, listings, strict=True):
            (keep / f"{kernel.name}.asm").write_text(listing)
    return kernels


def build_together(sources: Sequence[Source], device: str, ocloc: str) -> list[Kernel]:
    """The kernels of them all, from one run of ocloc, whose start takes as long as a small program."""
    return [Kernel(listing) for listing in _assemble(sources, device, ocloc)]


def _assemble(sources: Sequence[Source], device: str, ocloc: str) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), ""
        for number, source in enumerate(sources):
            (folder / f"{number}.cl").write_text(source.text, encoding="utf-8")
            options = " ".join(["-w", *source.options])
            jobs += f'-q -file {number}.cl -device {device} -options "{options}"\n'
        (folder / "jobs").write_text(jobs, encoding="utf-8")
        dumping = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder / "dump")}
        dumping["IGC_ShaderDumpRegexFilter"] = r".*\.asm"  # writing the other stages takes time
        command = [ocloc, "multi", "jobs", "-q"]
        done = subprocess.run(command, cwd=folder, env=os.environ | dumping, capture_output=True, text=True)
        files = sorted(folder.glob("dump/*.asm"), key=lambda file: file.stat().st_mtime_ns)
        if done.returncode or len(files) < len(sources):
            raise BuildError(f"{ocloc} did not build everything for {device}:\n{done.stdout}{done.stderr}")
        return [file.read_text() for file in files]
