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
from benchmarks.intel.products import count_products, dpas_rows
from benchmarks.intel.trips import count_trips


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
        return sum(times * count_products(self.kernel)[at] for at, times in self.runs.items())

    def streamed_bytes(self, rows: int, bits: int) -> int:
        """Of the weights or the cache, whose elements of `bits` are each multiplied with `rows` others.

        The assembly does not say which loads those are. The products and the loads each give an upper
        bound, and this is the lower of the two.
        """
        multiplying = [self.kernel.code[at] for at in self.runs if count_products(self.kernel)[at]]
        if self.dpas:  # rows that pad a dpas meet the same elements
            elements = self.products // max(rows, *map(dpas_rows, multiplying))
        else:  # a few products apply scales, so count whole runs of 16 for each lane
            run = 16 * max(each.lanes for each in multiplying)
            elements = round(self.products / rows / run) * run or self.products // rows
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


def hot_turn(kernel: Kernel) -> Turn:
    """The hot loop is the one with the most products a turn, and the cheapest of those.

    A loop of a fixed number of trips is a part of the loop around it, and counts that many times.
    """
    products = count_products(kernel)

    def turn(loop: Loop) -> Turn:
        runs = dict.fromkeys(range(*loop), 1)
        for inner in filter(loop.holds, kernel.loops):
            runs |= {at: runs[at] * (trips[inner] or 1) for at in range(*inner)}
        return Turn(kernel, runs)

    trips = {loop: count_trips(kernel, loop) for loop in kernel.loops}
    multiplying = [loop for loop in kernel.loops if any(products[slice(*loop)])]
    if not multiplying:
        raise Uncountable(f"{kernel.name} has no loop that multiplies")
    open_ended = [loop for loop in multiplying if trips[loop] is None] or multiplying

    def own_products(loop: Loop) -> int:
        inner = [each for each in open_ended if loop.holds(each) and trips[each] is None]
        runs = turn(loop).runs.items()
        return sum(n * products[at] for at, n in runs if not any(a <= at < b for a, b in inner))

    hot = max(open_ended, key=lambda loop: (own_products(loop), -turn(loop).other_cycles))
    if unknown := [inner for inner in kernel.loops if hot.holds(inner) and trips[inner] is None]:
        raise Uncountable(
            f"the hot loop of {kernel.name} holds a loop of {unknown[0].end - unknown[0].start} instructions "
            "whose trips the assembly does not state: unroll it, or count it from one constant to another"
        )
    return turn(hot)
