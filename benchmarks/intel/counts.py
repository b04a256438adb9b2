"""The cycles that one turn of a kernel's hot loop takes on one vector engine, by a model.

    dpas        16 cycles (8 on Xe-HPC), also with fewer than 8 rows
    arithmetic  a cycle for each register that its widest operand covers; `math` takes four times that
    others      a cycle for a message or a branch

Latency, waiting at barriers and bank conflicts are left out. Both sides of a branch count.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.intel.assembly import Instruction, Kernel, Loop
from benchmarks.intel.trips import count_trips

_DPAS_DEPTH_BYTES = 32
_PRODUCTS_A_LANE = {"mad": 1, "mac": 1, "dp4a": 4}


class Uncountable(Exception):
    """A figure would be a guess."""


@dataclass(frozen=True)
class Turn:
    """One turn of the hot loop: each instruction with how often it runs."""

    kernel: Kernel
    runs: dict[int, int]

    def total(self, measure: Callable[[Instruction], int]) -> int:
        return sum(times * measure(self.kernel.code[at]) for at, times in self.runs.items())

    @property
    def dpas(self) -> int:
        return self.total(lambda each: each.is_matrix_product)

    @property
    def matrix_cycles(self) -> int:
        return self.dpas * (8 if self.kernel.platform.startswith("PVC") else 16)

    @property
    def other_cycles(self) -> int:
        return self.total(self._cycles)

    @property
    def overhead(self) -> float:
        """R: if nothing overlaps, the matrix unit is busy 1 / (1 + R) of the time."""
        return self.other_cycles / self.matrix_cycles

    @property
    def loaded_bytes(self) -> int:
        """Into registers, from any memory."""
        return self.kernel.register_bytes * self.total(lambda each: each.loaded_registers)

    @property
    def products(self) -> int:
        """Those of the matrix unit alone, if it is used."""
        uses_xmx = bool(self.dpas)
        return self.total(lambda each: _products(each) * (each.is_matrix_product == uses_xmx))

    def streamed_bytes(self, rows: int, bits: int) -> int:
        """Of the weights or the cache, whose elements of `bits` are each multiplied with `rows` others.

        The assembly does not say which loads those are. The products and the loads each give an upper
        bound, and this is the lower of the two.
        """
        if self.dpas:
            elements = self.total(
                lambda each: _products(each) // max(rows, _dpas_rows(each)) * each.is_matrix_product
            )
        else:  # a few products apply scales, so count whole runs of 16 for each lane
            run = 16 * max(self.kernel.code[at].lanes for at in self.runs if _products(self.kernel.code[at]))
            elements = self.products // rows // run * run or self.products // rows
        loaded = self.kernel.register_bytes * self.total(lambda each: each.loaded_registers * each.is_global)
        if not loaded:
            raise Uncountable(f"the hot loop of {self.kernel.name} loads nothing from a buffer")
        return min(elements * bits // 8, loaded)

    def without_masks(self) -> "Turn":
        """Attention's step where all keys are seen: it jumps over the code that selects among scores.

        That is whatever a branch can skip and has selections, but no product, exponential or message.
        """
        code, runs = self.kernel.code, dict(self.runs)
        for at in self.runs:
            target = self.kernel.target(at)
            skipped = code[at + 1 : target] if target in self.runs and code[at].predicate else []
            selections = sum(each.op in ("sel", "mov") and bool(each.predicate) for each in skipped)
            if selections >= 8 and not any(
                each.op in ("dpas", "math") or each.is_message for each in skipped
            ):
                runs = {other: times for other, times in runs.items() if not at < other < target}
        return Turn(self.kernel, runs)

    def _cycles(self, instruction: Instruction) -> int:
        if instruction.op in ("dpas", "sync", "nop"):
            return 0
        if instruction.is_message or instruction.is_control:
            return 1
        destination, *sources = instruction.operand_bytes or [4]
        stride = re.search(r"<(\d)>", " ".join(instruction.operands))
        widest = max(2, destination * int(stride[1] if stride else 1), *sources)
        registers = max(1, instruction.lanes * widest // self.kernel.register_bytes)
        return registers * (4 if instruction.op == "math" else 1)


def count_products(kernel: Kernel) -> int:
    """In its whole text. That tells a layer's main kernel from those around it."""
    return sum(map(_products, kernel.code))


def hot_turn(kernel: Kernel) -> Turn:
    """The hot loop is the one with the most products a turn, and the cheapest of those.

    A loop of a fixed number of trips is a part of the loop around it, and counts that many times.
    """
    uses_xmx = any(each.is_matrix_product for each in kernel.code)

    def products(instruction: Instruction) -> int:
        return _products(instruction) if instruction.is_matrix_product == uses_xmx else 0

    def turn(loop: Loop) -> Turn:
        runs = dict.fromkeys(range(*loop), 1)
        for inner in filter(loop.holds, kernel.loops):
            runs |= {at: runs[at] * (trips[inner] or 1) for at in range(*inner)}
        return Turn(kernel, runs)

    trips = {loop: count_trips(kernel, loop) for loop in kernel.loops}
    multiplying = [loop for loop in kernel.loops if any(map(products, kernel.code[slice(*loop)]))]
    if not multiplying:
        raise Uncountable(f"{kernel.name} has no loop that multiplies")
    open_ended = [loop for loop in multiplying if trips[loop] is None] or multiplying

    def own_products(loop: Loop) -> int:
        inner = [each for each in open_ended if loop.holds(each) and trips[each] is None]
        runs = turn(loop).runs.items()
        return sum(n * products(kernel.code[at]) for at, n in runs if not any(a <= at < b for a, b in inner))

    hot = max(open_ended, key=lambda loop: (own_products(loop), -turn(loop).other_cycles))
    if unknown := [inner for inner in kernel.loops if hot.holds(inner) and trips[inner] is None]:
        raise Uncountable(
            f"the hot loop of {kernel.name} holds a loop of {unknown[0].end - unknown[0].start} instructions "
            "whose trips the assembly does not state: unroll it, or count it from one constant to another"
        )
    return turn(hot)


def _dpas_rows(instruction: Instruction) -> int:
    """dpas.8xROWS"""
    return int(instruction.modifiers.rpartition("x")[2]) if instruction.op == "dpas" else 1


def _products(instruction: Instruction) -> int:
    if instruction.is_matrix_product:
        depth = _DPAS_DEPTH_BYTES // (2 if instruction.operands[-1].endswith("f") else 1)
        return instruction.lanes * _dpas_rows(instruction) * depth
    factors = [each.partition("<")[0] for each in instruction.operands[-2:]]
    if instruction.lanes == 1 or len(set(factors)) == 1:  # an address, or the square that a norm adds up
        return 0
    return instruction.lanes * _PRODUCTS_A_LANE.get(instruction.op, 0)
