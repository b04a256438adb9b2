"""The files that bind our ops to kernels: OpenVINO's custom-layer XML, and a `.cl` file for each op."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import openvino as ov

from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.device.source import Defines, assemble
from pagedcl.errors import InputError
from pagedcl.transformations import gpu_ops
from pagedcl.transformations.gpu_ops import GpuOp

SMALL_GROUP = 64  # work-items in a group of the kernels that use no tiles


class Binding(NamedTuple):
    """An entry point in cl_kernels/custom_ops/. Work sizes are formulas over the output's axes B, F, Y, X."""

    name: str
    global_size: str
    local_size: str = str(SMALL_GROUP)
    tiled: bool = True


_PARTS = "Y,F,B", "Y,1,1"
_CELLS = f"(B*F*Y*((X+7)/8)+{SMALL_GROUP - 1})/{SMALL_GROUP}*{SMALL_GROUP}"
BINDINGS: dict[type[GpuOp], Binding] = {
    gpu_ops.PagedclSdpaOpt: Binding("sdpa_opt", *_PARTS),
    gpu_ops.PagedclSdpaReduce: Binding("sdpa_reduce", _CELLS),
    gpu_ops.PagedclCheckTable: Binding("check_table", str(SMALL_GROUP), tiled=False),
    gpu_ops.PagedclWriteCache: Binding("write_cache", "B*X", tiled=False),
    gpu_ops.PagedclPagedAttention: Binding("paged_attention", *_PARTS),
    gpu_ops.PagedclPagedReduce: Binding("paged_reduce", _CELLS),
}


class Layers:
    """Makes a model's custom ops, and remembers the defines of each for the files."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._variants: dict[type[GpuOp], dict[int, str]] = {}
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(
        self, op: type[GpuOp], inputs: Sequence[ov.Output], defines: Defines, **attributes: int
    ) -> ov.Output:
        text = assemble(defines=defines)
        variant = zlib.crc32(text.encode()) % (2**31 - 1) + 1  # so the files of another model do not build
        self._variants.setdefault(op, {})[variant] = text
        node = op(inputs, variant=variant, **attributes)
        # The plugin copies a node's name into its source, so that must never be the user's.
        node.set_friendly_name(f"pagedcl_{BINDINGS[op].name}_{self._count}")
        self._count += 1
        return node.output(0)

    def files(self, stem: str) -> dict[str, str]:
        """Their texts by name. The XML, `stem`.xml, is the last."""
        names = {op: f"{stem}.{BINDINGS[op].name}.cl" for op in self._variants}
        files = {name: self._source(op) for op, name in names.items()}
        # OpenVINO's format has no root element: one layer follows another.
        return files | {f"{stem}.xml": "".join(self._describe(op, name) for op, name in names.items())}

    def _source(self, op: type[GpuOp]) -> str:
        binding = BINDINGS[op]
        headers = self.target.backend.headers if binding.tiled else ()
        choices = "#el".join(f"if VARIANT == {key}\n{text}\n" for key, text in self._variants[op].items())
        source = f'#{choices}#else\n#error "this file was written for another model"\n#endif\n'
        planar = " && ".join(f"defined(INPUT{port}_FORMAT_BFYX)" for port in range(len(op.INPUTS)))
        source += f'#if !({planar})\n#error "the inputs must be in plain row-major order"\n#endif\n'
        source += assemble(*headers, f"custom_ops/{binding.name}.cl")
        # The plugin puts its own headers first, and they have macros such as MIN and CEIL_DIV too.
        macros = sorted(set(re.findall(r"^#define (\w+)", source, re.MULTILINE)))
        title = f"// Written by pagedcl for {self.target.caps.name!a} ({self.target.backend.name}).\n"
        return title + "".join(f"#undef {name}\n" for name in macros) + source

    def _describe(self, op: type[GpuOp], filename: str) -> str:
        binding, add = BINDINGS[op], ElementTree.SubElement
        layer = ElementTree.Element("CustomLayer", name=op.__name__, type="SimpleGPU", version="1")
        kernel = add(layer, "Kernel", entry=f"pagedcl_{binding.name}")
        add(kernel, "Source", filename=filename)
        add(kernel, "Define", name="VARIANT", type="int", param="variant")
        buffers = add(layer, "Buffers")
        ports = [*(("input", port) for port in range(len(op.INPUTS))), ("output", 0)]
        for argument, (kind, port) in enumerate(ports):
            # Any other format would put a reorder before the op, which may copy a cache.
            attributes = {"arg-index": str(argument), "type": kind, "port-index": str(port), "format": "ANY"}
            add(buffers, "Tensor", attributes)
        if options := self.target.backend.options(self.target.caps):
            add(layer, "CompilerOptions", options=" ".join(options))
        add(layer, "WorkSizes", {"global": binding.global_size, "local": binding.local_size})
        ElementTree.indent(layer)
        return ElementTree.tostring(layer, encoding="unicode") + "\n"


class WriteError(InputError, OSError):
    """The files cannot go where the caller said."""


def write_files(files: dict[str, str], folder: Path) -> Path:
    """Returns the path of the last."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise WriteError(f"the custom ops' files cannot be written: {error}") from error
    return folder / name
