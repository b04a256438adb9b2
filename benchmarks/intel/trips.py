"""How many turns a loop takes, found by following the integers that the assembly states."""

import operator
import re

from benchmarks.intel.assembly import TYPE_BYTES, Instruction, Kernel, Loop

_MOST_TRIPS = 1024
_ARITHMETIC = {
    "mov": lambda value: value, "add": operator.add, "add3": lambda *values: sum(values), "mul": operator.mul,
    "shl": operator.lshift, "shr": operator.rshift, "and": operator.and_, "or": operator.or_,
}  # fmt: skip


def count_trips(kernel: Kernel, loop: Loop) -> int | None:
    """None if that depends on the kernel's arguments or on the work-item. Early exits are not taken."""
    values = _Constants(kernel.register_bytes)
    since = max((outer.start for outer in kernel.loops if outer.holds(loop)), default=0)
    for instruction in kernel.code[since : loop.start]:
        values.execute(instruction)
    for trips in range(1, _MOST_TRIPS + 1):
        decided = False
        for at in range(*loop):
            instruction, target = kernel.code[at], kernel.target(at)
            values.execute(instruction)
            is_last = at == loop.end - 1
            if target is None or not instruction.predicate or not (is_last or target >= loop.end):
                continue
            if (taken := values.holds(instruction.predicate)) is not None:
                if taken != is_last:
                    return trips
                decided = True
        if not decided:
            break
    return None


class _Constants:
    """The registers and flags whose values are known, and the same in all lanes."""

    def __init__(self, register_bytes: int) -> None:
        self._register_bytes = register_bytes
        self._values: dict[int, int] = {}  # by the address of their first byte in the register file
        self._flags: dict[str, bool] = {}

    def holds(self, predicate: str) -> bool | None:
        value = self._flags.get(predicate.lstrip("~")[:4])
        return None if value is None else value != predicate.startswith("~")

    def execute(self, instruction: Instruction) -> None:
        if instruction.is_control or not instruction.operands:
            return
        destination, *sources = instruction.operands
        inputs = [self._read(each) for each in sources]
        known = None not in inputs and not instruction.predicate
        self._flags.pop(instruction.flag or destination[:4], None)
        if known and instruction.op == "cmp":
            self._flags[instruction.flag] = getattr(operator, instruction.condition)(*inputs)
        if (start := self._address(destination)) is None:
            return
        if instruction.is_message:
            size = instruction.loaded_registers * self._register_bytes
        else:
            size = instruction.lanes * instruction.operand_bytes[0]
        self._values = {at: value for at, value in self._values.items() if not start <= at < start + size}
        if known and instruction.op in _ARITHMETIC:
            self._values[start] = _ARITHMETIC[instruction.op](*inputs)

    def _read(self, operand: str) -> int | None:
        if number := re.fullmatch(r"(-?\d+|0x[0-9A-F]+):\w+", operand):
            return int(number[1], 0)
        address = self._address(operand)
        return None if address is None else self._values.get(address)

    def _address(self, operand: str) -> int | None:
        if not (match := re.match(r"r(\d+)(?:\.(\d+))?", operand)):
            return None
        element_bytes = TYPE_BYTES.get(operand.rpartition(":")[2], 0)
        return int(match[1]) * self._register_bytes + int(match[2] or 0) * element_bytes
