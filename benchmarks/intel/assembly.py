"""Reading the assembly that Intel's GPU compiler dumps for a kernel."""

import re
from dataclasses import dataclass
from typing import NamedTuple

TYPE_BYTES = {
    type: size
    for size, types in {1: "b ub", 2: "w uw hf bf", 4: "d ud f", 8: "q uq df"}.items()
    for type in types.split()
}
_LINE = re.compile(
    r"""\s* (?:\( W?&? (?P<predicate>[^)]*) \))?
        \s* (?P<op>[a-z][a-z0-9_]*) (?P<modifiers>(?:\.\w+)*) (?:\.?\((?!\d+\|)[^)]*\))?
        \s* (?:\( (?P<lanes>\d+) \|M\d+ \))?
        \s* (?:\( (?P<condition>eq|ne|lt|le|gt|ge) \) (?P<flag>f\d\.\d))?
        (?P<operands>[^{]*)""",
    re.VERBOSE,
)
_JUMPS = ("jmpi", "goto", "while")
_CONTROL = (*_JUMPS, "join", "if", "else", "endif", "break", "cont", "call", "ret")


@dataclass(frozen=True)
class Instruction:
    """(predicate) op.modifiers (lanes) (condition)flag operands // remark"""

    predicate: str
    op: str
    modifiers: str
    lanes: int
    condition: str
    flag: str
    operands: tuple[str, ...]
    remark: str

    @classmethod
    def parse(cls, line: str) -> "Instruction":
        code, _, remark = line.partition("//")
        if not (match := _LINE.match(code)):
            raise ValueError(f"not an instruction: {line}")
        fields = match.groupdict("")
        fields |= {"lanes": int(fields["lanes"] or 1), "operands": tuple(fields["operands"].split())}
        return cls(**fields, remark=remark)

    @property
    def is_control(self) -> bool:
        return self.op in _CONTROL

    @property
    def is_message(self) -> bool:
        """Loads, stores, prefetches, fences and barriers."""
        return self.op.startswith(("send", "load", "store"))

    @property
    def is_matrix_product(self) -> bool:
        """On Arc A the compiler adds idle ones, of a register with itself."""
        registers = set(re.findall(r"\br\d+", " ".join(self.operands)))
        return self.op == "dpas" and len(registers) > 1

    @property
    def operand_bytes(self) -> list[int]:
        """Of one element of each operand, the destination first."""
        return [TYPE_BYTES[type] for each in self.operands if (type := each.rpartition(":")[2]) in TYPE_BYTES]

    @property
    def loaded_registers(self) -> int:
        if self.op.startswith("load"):
            length = re.fullmatch(r"r\d+:(\d+)", self.operands[0])  # a prefetch has no destination
        else:
            length = None if "fence" in self.remark else re.search(r"rd:(\d+)", self.remark)
        return int(length[1]) if length else 0

    @property
    def is_global(self) -> bool:
        """Whether a message goes to buffers, and not to local or scratch memory."""
        return not re.search(
            r"slm|spill|fill|scratch| ss\[", " ".join([self.modifiers, *self.operands, self.remark])
        )


class Loop(NamedTuple):
    """The instructions from `start` to before `end`, the last of which jumps back."""

    start: int
    end: int

    def holds(self, other: "Loop") -> bool:
        return self != other and self.start <= other.start and other.end <= self.end


class Kernel:
    def __init__(self, text: str) -> None:
        def stated(pattern: str) -> str:
            match = re.search(rf"^//\.{pattern}", text, re.MULTILINE)
            return match[1] if match else ""

        self.name = stated(r"kernel (\S+)")
        self.platform = stated(r"platform (\S+)")
        self.registers = int(stated(r"thread_config numGRF=(\d+)") or 128)
        self.register_bytes = 64 if self.platform.startswith(("PVC", "XE2", "XE3")) else 32

        self.code: list[Instruction] = []
        self._labels: dict[str, int] = {}
        for line in map(str.strip, text.splitlines()):
            if re.fullmatch(r"\w+:", line):
                self._labels[line[:-1]] = len(self.code)
            elif line and not line.startswith("//"):
                self.code.append(Instruction.parse(line))
        # Private memory holds the arrays that the compiler could not keep in registers. The size of a large
        # one is not stated, so its loads stand for it.
        in_memory = stated(r"spill size (\d+)"), stated(r"private memory size (\d+)")
        loaded = sum(each.loaded_registers for each in self.code if "address space: private" in each.remark)
        self.spilled_bytes = sum(int(size or 0) for size in in_memory) or loaded * self.register_bytes
        backward = {
            to: at + 1 for at in range(len(self.code)) if (to := self.target(at)) is not None and to <= at
        }
        self.loops = [Loop(*each) for each in sorted(backward.items())]

    def target(self, at: int) -> int | None:
        """Where this instruction jumps to. `goto` names first where to wait for the other lanes."""
        instruction = self.code[at]
        return self._labels.get(instruction.operands[-1]) if instruction.op in (*_JUMPS, "break") else None
