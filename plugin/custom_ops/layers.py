"""The files that bind our ops to kernels: OpenVINO's custom-layer XML, and a `.cl` file for each op."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import openvino as ov

from pagedcl.cl_kernels.device.source import Defines, assemble
from pagedcl.errors import InputError
from pagedcl.transformations import gpu_ops
from pagedcl.transformations.gpu_ops import GpuOp


class WorkSizes(NamedTuple):
    """Formulas over the axes B, F, Y and X of an op's output, in whole numbers with + - * / and %."""

    total: str
    group: str


class Program(NamedTuple):
    """What goes before an entry point: defines, then `.cl` files."""

    defines: Defines
    files: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


class Binding(NamedTuple):
    """An entry point in cl_kernels/custom_ops/."""

    name: str
    vectors: tuple[str, ...]  # the ports that hold them
    sizes: WorkSizes | None = None  # unless the layer's tiling decides them


_PARTS = WorkSizes("B*F*Y", "Y")
_DENSE = "INPUT0", "INPUT1", "INPUT2"
WRITTEN_TOGETHER = 4  # of a token's pieces, by a work-group of write_cache.cl
BINDINGS: dict[type[GpuOp], Binding] = {
    gpu_ops.PagedclCheckTable: Binding("check_table", (), WorkSizes("256", "256")),
    gpu_ops.PagedclWriteCache: Binding(
        "write_cache", _DENSE[:2], WorkSizes("X,(B+15)/16*16", f"{WRITTEN_TOGETHER},16")
    ),
    gpu_ops.PagedclPagedDecode: Binding("paged_decode", ("INPUT0",), _PARTS),
    gpu_ops.PagedclPagedPrefill: Binding("paged_prefill", ("INPUT0", "OUTPUT0")),
    gpu_ops.PagedclPackHalves: Binding(
        "pack_halves", _DENSE[1:], WorkSizes("(B*F*Y*(X/4)+255)/256*256", "256")
    ),
    gpu_ops.PagedclSdpaDecode: Binding("sdpa_decode", _DENSE, _PARTS),
    gpu_ops.PagedclSdpaPrefill: Binding("sdpa_prefill", (*_DENSE, "OUTPUT0")),
}


class Layers:
    """Makes a model's custom ops, and remembers the program of each for the files."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._variants: dict[type[GpuOp], dict[int, Program]] = {}
        self._sizes: dict[type[GpuOp], dict[int, WorkSizes]] = {}
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(
        self, op: type[GpuOp], inputs: Sequence[ov.Output], program: Program, **attributes: int
    ) -> ov.Output:
        text = assemble(defines=program.defines)
        variant = zlib.crc32(text.encode()) % (2**31 - 1) + 1  # so the files of another model do not build
        self._variants.setdefault(op, {})[variant] = program
        node = op(inputs, variant=variant, **attributes)
        # The plugin copies a node's name into its source, so that must never be the user's.
        node.set_friendly_name(f"pagedcl_{BINDINGS[op].name}_{self._count}")
        self._count += 1
        return node.output(0)

    def width_for(self, op: type[GpuOp], least: int, sizes: WorkSizes) -> int:
        """The last axis of an output, at which the op is launched with these sizes.

        All nodes of an op have one formula, which can tell them apart only by their output's shape.
        """
        widths, width = self._sizes.setdefault(op, {}), least
        while widths.setdefault(width, sizes) != sizes:
            width += 8
        return width

    def files(self, stem: str) -> dict[str, str]:
        """Their texts by name. The XML, `stem`.xml, is the last."""
        names = {op: f"{stem}.{BINDINGS[op].name}.cl" for op in self._variants}
        files = {name: self._source(op) for op, name in names.items()}
        # OpenVINO's format has no root element: one layer follows another.
        return files | {f"{stem}.xml": "".join(self._describe(op, name) for op, name in names.items())}

    def _source(self, op: type[GpuOp]) -> str:
        binding, variants = BINDINGS[op], self._variants[op]
        choices = (
            f"if VARIANT == {key}\n{assemble(defines=each.defines)}\n" for key, each in variants.items()
        )
        source = f'#{"#el".join(choices)}#else\n#error "this file was written for another model"\n#endif\n'
        planar = " && ".join(f"defined(INPUT{port}_FORMAT_BFYX)" for port in range(len(op.INPUTS)))
        source += f'#if !({planar})\n#error "the inputs must be in plain row-major order"\n#endif\n'
        if binding.vectors:
            source += (
                f"#define ALIGNED ({' && '.join(f'IN_WHOLE_PIECES({port})' for port in binding.vectors)})\n"
            )
        for files in dict.fromkeys(each.files for each in variants.values()):
            users = " || ".join(f"VARIANT == {key}" for key, each in variants.items() if each.files == files)
            body = assemble("custom_ops/ports.cl", *files, f"custom_ops/{binding.name}.cl")
            source += f"#if {users}\n{body}\n#endif\n"
        # The plugin puts its own headers first, and they have macros such as MIN and CEIL_DIV too.
        macros = sorted(set(re.findall(r"^#define (\w+)", source, re.MULTILINE)))
        return f"// {self._title}\n" + "".join(f"#undef {name}\n" for name in macros) + source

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
        # Variants differ only in whether they ask for Intel's large registers, as their text does too.
        if options := min((each.options for each in self._variants[op].values()), key=len):
            add(layer, "CompilerOptions", options=" ".join(options))
        sizes = binding.sizes or _by_width(self._sizes[op])
        add(layer, "WorkSizes", {"global": sizes.total, "local": sizes.group})
        ElementTree.indent(layer)
        return ElementTree.tostring(layer, encoding="unicode") + "\n"


def _by_width(sizes: dict[int, WorkSizes]) -> WorkSizes:
    """In whole numbers, 1 / (1 + (X - width)^2) is 1 at that width, and 0 at any other."""
    if len(set(sizes.values())) == 1:
        return next(iter(sizes.values()))
    terms = [
        [f"(1/(1+(X-{width})*(X-{width})))*({formula})" for formula in each] for width, each in sizes.items()
    ]
    return WorkSizes(*map("+".join, zip(*terms, strict=True)))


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
