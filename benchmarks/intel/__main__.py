"""Count the hot loops of an 8B model's kernels, as Intel's GPU compiler builds them. Nothing is timed.

python -m benchmarks.intel                      every row
python -m benchmarks.intel bmg int4 gemv        the rows that have all these words
python -m benchmarks.intel bmg prefill --keep out
"""

import argparse
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.intel.cases import CASES, Case
from benchmarks.intel.chips import CHIPS, Chip
from benchmarks.intel.compiler import BuildError, build, current_ocloc
from benchmarks.intel.counts import Turn, Uncountable, count_products, hot_turn
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.targets import TARGETS

_COLUMNS = [
    "Chip", "Layer", "Registers", "Spill", "`dpas`", "Other cycles", "R", "Bytes a `dpas`", "Cycles a byte",
    "Of the budget",
]  # fmt: skip


class Count(NamedTuple):
    turn: Turn
    in_memory: int  # bytes that should be in registers, in any of the layer's kernels


def count(chip: Chip, case: Case, ocloc: str, keep: Path | None) -> Count:
    launches = case.bind(_device(chip.target))
    built = {
        source: build(source, chip.device, ocloc, keep and keep / str(number))
        for number, source in enumerate(dict.fromkeys(launch.program.source for launch in launches))
    }
    launched = [
        {each.name: each for each in built[launch.program.source]}[launch.name] for launch in launches
    ]
    turn = hot_turn(max(launched, key=count_products))
    in_memory = max(each.spilled_bytes + each.private_bytes for kernels in built.values() for each in kernels)
    return Count(turn.without_masks() if case.masks else turn, in_memory)


def cells(chip: Chip, case: Case, count: Count) -> list[object]:
    turn = count.turn
    row: list[object] = [turn.kernel.registers, count.in_memory, turn.dpas, turn.other_cycles]
    row += [f"{turn.overhead:.2f}", turn.loaded_bytes // turn.dpas] if turn.dpas else ["", ""]
    if not case.streams_for:
        return [*row, "", ""]
    cycles = turn.other_cycles / turn.streamed_bytes(case.streams_for, case.bits)
    return [*row, f"{cycles:.2f}", f"{cycles / chip.budget:.0%}"]


@cache
def _device(target: str) -> DryRun:
    return DryRun(TARGETS[target])


def _print_row(cells: list) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="of a row's first two columns")
    parser.add_argument("--ocloc", default=current_ocloc(), help="default: $PAGEDCL_OCLOC, or ocloc")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each row's source and assembly there")
    arguments = parser.parse_args()
    rows = [
        (chip, name)
        for chip in CHIPS
        for name in CASES
        if set(arguments.words) <= {chip.device, *name.split()}
    ]
    if not rows:
        parser.error(
            f"the chips are {', '.join(chip.device for chip in CHIPS)}; the layers are {', '.join(CASES)}"
        )

    _print_row(_COLUMNS)
    _print_row(["---"] * len(_COLUMNS))
    failed = False
    for chip, name in rows:
        keep = arguments.keep and arguments.keep / "-".join([chip.device, *name.split()])
        try:
            _print_row(
                [
                    chip.device,
                    name,
                    *cells(chip, CASES[name], count(chip, CASES[name], arguments.ocloc, keep)),
                ]
            )
        except (BuildError, Uncountable) as error:
            print(f"{chip.device} {name}: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
