"""Writes the text of one kernel, a statement at a time.

Every value is named once and is put in the outermost scope where its operands exist. That alone shares
repeated work and lifts it out of loops, and a row's statistics out of the loop over its columns.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pagedcl.lowering.elements import C_TYPES, NIBBLES, is_float
from pagedcl.lowering.lengths import Length, is_fixed
from pagedcl.lowering.tensors import Computed, Statistic, Storage, Tensor, View, is_scalar
from pagedcl.transformations.evaluate import NUMPY_TYPES

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


class Scope:
    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent or self
        self.depth: int = parent.depth + 1 if parent else 0
        self.lines: list[str] = []

    def close(self, opening: str) -> None:
        self.parent.lines += [opening + " {", *("    " + line for line in self.lines), "}"]


class Code(NamedTuple):
    """A variable of the kernel."""

    name: str
    scope: Scope


Operand: TypeAlias = Code | int
Index: TypeAlias = Sequence[Operand]


class Kernel:
    """A work-group has `group` work-items, of which `lanes` share each row."""

    def __init__(self, lanes: int, group: int, store: Callable[[Tensor], View]) -> None:
        self.lanes, self.group = lanes, group
        self.body = Scope()
        self._store = store
        self._names = (f"v{number}" for number in itertools.count())
        self._parameters: dict[int, tuple[str, str, Storage | Length]] = {}  # by the identity of the last
        self._scalars: list[tuple[str, np.generic]] = []
        self._exchanges: list[str] = []
        self._largest = 0
        self.begin_section(by_rows=False)

    def begin_section(self, by_rows: bool) -> None:
        """Start the code for one output. It shares no variable with the others."""
        self.top = Scope(self.body)
        self.by_rows = by_rows
        self.took_statistic = False
        self._values: dict[object, Code] = {}
        self._alive: list[Tensor] = []  # so that the identities in `_values` are not reused

    def let(self, ctype: str, template: str, *operands: Operand) -> Code:
        """A variable holding the template, with the operands in place of {0}, {1}, ..."""
        expression = template.format(*map(self.text, operands))
        if (ctype, expression) not in self._values:
            code = self._values[ctype, expression] = Code(next(self._names), self.innermost(operands))
            code.scope.lines.append(f"{ctype} {code.name} = {expression};")
        return self._values[ctype, expression]

    def variable(self, index: Index, ctype: str, start: Operand) -> Code:
        """A variable to assign to later, with values that may depend on `index`."""
        code = Code(next(self._names), self.innermost([*index, start]))
        code.scope.lines.append(f"{ctype} {code.name} = {self.text(start)};")
        return code

    def text(self, operand: Operand) -> str:
        if isinstance(operand, Code):
            return operand.name
        self._largest = max(self._largest, abs(operand))
        return self._parameter("extent {}", operand) if isinstance(operand, Length) else str(operand)

    def innermost(self, operands: Index) -> Scope:
        scopes = [operand.scope for operand in operands if isinstance(operand, Code)]
        return max([self.top, *scopes], key=lambda scope: scope.depth)

    def position(self, index: Index, strides: Sequence[int], offset: int = 0) -> Operand:
        """offset + sum(index * strides)"""
        terms: list[str] = []
        operands: list[Operand] = []
        for coordinate, stride in zip(index, strides, strict=True):
            if isinstance(coordinate, int):
                offset += coordinate * stride
            elif not is_fixed(stride, 0):
                terms.append("{}" if is_fixed(stride, 1) else "{} * {}")
                operands += [coordinate] if is_fixed(stride, 1) else [coordinate, stride]
        if not terms or not is_fixed(offset, 0):
            terms.append("{}")
            operands.append(offset)
        return operands[0] if len(operands) == 1 else self.let("extent", " + ".join(terms), *operands)

    def unravel(self, position: Operand, shape: Sequence[int]) -> list[Operand]:
        """The index of the element at this position of a contiguous tensor."""
        index: list[Operand] = [0] * len(shape)
        axes = [axis for axis, size in enumerate(shape) if not is_fixed(size, 1)]
        for axis in reversed(axes[1:]):
            index[axis] = self.let("extent", "{} % {}", position, shape[axis])
            position = self.let("extent", "{} / {}", position, shape[axis])
        if axes:
            index[axes[0]] = position
        return index

    def read(self, tensor: Tensor, index: Index) -> Code:
        tensor = tensor.stored or tensor
        index = [0 if is_fixed(size, 1) else at for at, size in zip(index, tensor.shape, strict=True)]
        key = id(tensor), *map(self.text, index)
        if key not in self._values:
            self._alive.append(tensor)
            self._values[key] = self._write_read(tensor, index)
        return self._values[key]

    def _write_read(self, tensor: Tensor, index: Index) -> Code:
        if isinstance(tensor, View):
            return self.load(tensor, index)
        assert isinstance(tensor, Computed)
        if isinstance(tensor, Statistic) and not self.takes_statistic(index):
            return self.read_stored(tensor, index)
        return tensor.reader(self, index)

    def read_stored(self, tensor: Tensor, index: Index) -> Code:
        """Read a tensor that an earlier kernel computes."""
        return self.load(self._store(tensor), index)

    def takes_statistic(self, index: Index) -> bool:
        """Whether a reduction at this index is the same for a whole row, and so can be computed here."""
        taken = self.by_rows and self.innermost(index) is self.top
        self.took_statistic |= taken
        return taken

    def scalar(self, dtype: str, value: object) -> Code:
        """A number passed as an argument, so that kernels that differ only in it are one program."""
        ctype, name = C_TYPES[dtype], f"s{len(self._scalars)}"
        number = NUMPY_TYPES["f32" if is_float(dtype) else "u8" if ctype == "uchar" else dtype].type(value)
        self._scalars.append((f"{ctype} {name}", number))
        return Code(name, self.body)

    def load(self, view: View, index: Index) -> Code:
        storage, ctype = view.storage, C_TYPES[view.dtype]
        if is_scalar(view) and storage.content is not None:
            return self.scalar(view.dtype, storage.content.item())
        pointer, at = self._pointer(storage), self.position(index, view.strides, view.offset)
        if storage.element in NIBBLES:
            nibble = f"({pointer}[{{0}} / 2] >> {{0}} % 2 * 4 & 15)"
            return self.let(ctype, nibble if storage.element == "u4" else f"({nibble} ^ 8) - 8", at)
        if is_float(storage.element):
            return self.let(ctype, f"LOAD({storage.element}, {pointer}, {{}})", at)
        return self.let(ctype, f"{pointer}[{{}}]", at)

    def store(self, scope: Scope, view: View, index: Index, value: Code) -> None:
        pointer, element = self._pointer(view.storage), view.storage.element
        at = self.text(self.position(index, view.strides, view.offset))
        if is_float(element):
            scope.lines.append(f"STORE({element}, {pointer}, {at}, {value.name});")
        else:
            scope.lines.append(f"{pointer}[{at}] = {value.name};")

    def loop(self, parent: Scope, length: Operand, body: Callable[[Code], None], shared: bool) -> None:
        """Run the body for each of range(length). A shared loop is divided among the row's lanes."""
        counter = Code(next(self._names), Scope(parent))
        body(counter)
        start, step = ("lane", self.lanes) if shared and self.lanes > 1 else ("0", 1)
        name = counter.name
        counter.scope.close(f"for (extent {name} = {start}; {name} < {self.text(length)}; {name} += {step})")

    def fold(
        self,
        index: Index,
        length: Operand,
        ctype: str,
        start: Operand,
        combine: str,
        term: Callable[[Code], Code],
        shared: bool = False,
    ) -> Code:
        """Combine term(0), ..., term(length - 1), which may depend on `index` as well."""
        total = self.variable([*index, length], ctype, start)

        def accumulate(counter: Code) -> None:
            value = term(counter)
            counter.scope.lines.append(f"{total.name} = {combine.format(total.name, value.name)};")

        self.loop(total.scope, length, accumulate, shared)
        if shared and self.lanes > 1:
            self._combine_lanes(total, ctype, combine)
        return total

    def choose(
        self,
        index: Index,
        at: Operand,
        ctype: str,
        ranges: Sequence[tuple[int, int, Callable[[Code], Code]]],
    ) -> Code:
        """For the (begin, end, body) whose range holds `at`, body(at - begin). Zero if there is none."""
        result = self.variable([*index, at], ctype, 0)
        for begin, end, body in ranges:
            # What depends on a variable of the branch stays in it, so no read strays out of bounds.
            inside = Code(next(self._names), Scope(result.scope))
            here, first = self.text(at), self.text(begin)
            inside.scope.lines.append(f"extent {inside.name} = {here} - {first};")
            value = body(inside)
            inside.scope.lines.append(f"{result.name} = {value.name};")
            inside.scope.close(f"if ({here} >= {first} && {here} < {self.text(end)})")
        return result

    def finish(self, work_items: int) -> tuple[str, list[Storage | np.generic]]:
        """The kernel's text, and its arguments."""
        wide = max(self._largest, work_items) >= 2**31 - 1024  # a loop's counter overshoots by its step
        extent = np.int64 if wide else np.int32
        parameters = [
            (declaration, value if isinstance(value, Storage) else extent(value))
            for _, declaration, value in self._parameters.values()
        ] + self._scalars
        lines = [
            *(f"local {ctype} exchange_{ctype}[{self.group}];" for ctype in self._exchanges),
            f"const int item = get_local_id(0), lane = item & {self.lanes - 1};",
            *self.body.lines,
        ]
        source = (
            f"typedef {'long' if wide else 'int'} extent;\n"
            f"kernel void fused({', '.join(declaration for declaration, _ in parameters)}) {{\n"
            + "".join(f"    {line}\n" for line in lines)
            + "}\n"
        )
        return source, [value for _, value in parameters]

    def _pointer(self, storage: Storage) -> str:
        self._largest = max(self._largest, storage.size)
        element = storage.element
        pointee = element if is_float(element) else "uchar" if element in NIBBLES else C_TYPES[element]
        return self._parameter(f"global {pointee} *restrict {{}}", storage)

    def _parameter(self, declaration: str, value: Storage | Length) -> str:
        if id(value) not in self._parameters:
            name = f"p{len(self._parameters)}"
            self._parameters[id(value)] = name, declaration.format(name), value
        return self._parameters[id(value)][0]

    def _combine_lanes(self, total: Code, ctype: str, combine: str) -> None:
        if ctype not in self._exchanges:
            self._exchanges.append(ctype)
        mine, other = f"exchange_{ctype}[item]", f"exchange_{ctype}[item + gap]"
        total.scope.lines += [
            f"{mine} = {total.name};",
            BARRIER,
            f"for (int gap = {self.lanes // 2}; gap > 0; gap /= 2) {{",
            f"    if (lane < gap) {mine} = {combine.format(mine, other)};",
            f"    {BARRIER}",
            "}",
            f"{total.name} = exchange_{ctype}[item - lane];",
            BARRIER,
        ]
