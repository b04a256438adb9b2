"""Count the hot loops of an 8B model's kernels, as Intel's GPU compiler builds them. Nothing is timed.

python -m benchmarks.intel                      every row, then a summary and an estimate of speed
python -m benchmarks.intel bmg int4 gemv        the rows that have all these words
python -m benchmarks.intel bmg prefill --keep out
"""

import argparse
import sys
from functools import cache
from pathlib import Path

from benchmarks.intel import tables
from benchmarks.intel.cases import CASES, Case
from benchmarks.intel.chips import CHIPS, Chip
from benchmarks.intel.compiler import BuildError, build, current_ocloc
from benchmarks.intel.counts import Uncountable, hot_turn
from benchmarks.intel.products import count_products
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.targets import TARGETS


def count(chip: Chip, case: Case, ocloc: str, keep: Path | None) -> tables.Count:
    launches = case.bind(_device(chip.target))
    built = {
        source: build(source, chip.device, ocloc, keep and keep / str(number))
        for number, source in enumerate(dict.fromkeys(launch.program.source for launch in launches))
    }
    launched = [
        {each.name: each for each in built[launch.program.source]}[launch.name] for launch in launches
    ]
    turn = hot_turn(max(launched, key=lambda kernel: sum(count_products(kernel))))
    spilled_bytes = max(each.spilled_bytes for kernels in built.values() for each in kernels)
    return tables.Count(turn.without_masks() if case.masks else turn, spilled_bytes)


@cache
def _device(target: str) -> DryRun:
    return DryRun(TARGETS[target])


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

    print(tables.head(tables.DETAILS))
    counts: dict[Chip, dict[str, tables.Count]] = {chip: {} for chip, _ in rows}
    for chip, name in rows:
        keep = arguments.keep and arguments.keep / "-".join([chip.device, *name.split()])
        try:
            counted = count(chip, CASES[name], arguments.ocloc, keep)
            print(tables.details(chip, name, counted), flush=True)
            counts[chip][name] = counted
        except (BuildError, Uncountable) as error:
            print(f"{chip.device} {name}: {error}", file=sys.stderr)
    if {name for _, name in rows} == set(CASES):
        print(f"\n{tables.summary(counts)}\n\n{tables.estimates(counts)}")
    return int(sum(map(len, counts.values())) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
