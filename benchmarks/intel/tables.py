"""The counts as Markdown."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from benchmarks.intel import estimate
from benchmarks.intel.cases import CASES, TOKENS
from benchmarks.intel.chips import Chip
from benchmarks.intel.counts import Turn

DETAILS = [
    "Chip", "Layer", "Registers", "Spill", "`dpas`", "Other cycles", "R", "Bytes a `dpas`", "Cycles a byte",
    "Of the budget",
]  # fmt: skip


class Count(NamedTuple):
    turn: Turn
    spilled_bytes: int  # the most in any of the layer's kernels


Counts: TypeAlias = Mapping[Chip, Mapping[str, Count]]  # by the name of the case


def row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(columns: list[str]) -> str:
    return f"{row(columns)}\n{'|---' * len(columns)}|"


def details(chip: Chip, name: str, count: Count) -> str:
    turn, case = count.turn, CASES[name]
    cells = [chip.device, name, turn.kernel.registers, count.spilled_bytes, turn.dpas, turn.other_cycles]
    cells += [f"{turn.overhead:.2f}", turn.loaded_bytes // turn.dpas] if turn.dpas else ["", ""]
    cycles = case.streams_for and case.cycles_a_byte(turn)
    return row([*cells, *([f"{cycles:.2f}", f"{cycles / chip.budget:.0%}"] if cycles else ["", ""])])


def summary(counts: Counts) -> str:
    """For each layer and chip, the figure that matters most."""

    def cell(chip: Chip, name: str) -> str:
        if name not in counts[chip]:
            return "not counted"
        (turn, spilled_bytes), case = counts[chip][name], CASES[name]
        if case.streams_for:
            figure = f"{case.cycles_a_byte(turn) / chip.budget:.0%}"
        elif turn.dpas:
            figure = f"R {turn.overhead:.2f}, {turn.loaded_bytes // turn.dpas} B"
        else:
            figure = "no XMX"
        return f"{figure}, spills" if spilled_bytes else figure

    rows = [row([name, *(cell(chip, name) for chip in counts)]) for name in CASES]
    return "\n".join([head(["Layer", *(f"`{chip.device}`" for chip in counts)]), *rows])


def estimates(counts: Counts) -> str:
    columns = [
        "Chip",
        "Engines, GHz, GB/s",
        "Prefill, no overlap",
        "Prefill",
        "Decode",
        "Decode, memory alone",
    ]
    lines = [
        f"An estimate, not a measurement: the most tokens/s of an 8B model in int4, at {TOKENS:,} tokens.\n",
        head(columns),
    ]
    for chip, counted in counts.items():
        turns = {name: count.turn for name, count in counted.items()}
        if set(turns) >= estimate.NEEDED:
            speeds = [estimate.prefill_speed(chip, turns, overlap) for overlap in (False, True)]
            speeds += [estimate.decode_speed(chip, turns), estimate.memory_speed(chip)]
            figures = f"{chip.engines}, {chip.gigahertz}, {chip.gigabytes_a_second}"
            lines.append(
                row([f"{chip.name} (`{chip.device}`)", figures, *(f"{each:,.0f}" for each in speeds)])
            )
    return "\n".join(lines)
