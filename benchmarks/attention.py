"""Attention alone, on shuffled 16-token pages, beside whichever peers are installed.

    python -m benchmarks.attention                     # seventeen cases, then the variants
    python -m benchmarks.attention --sweep             # odd lengths, head sizes and group sizes
    python -m benchmarks.attention --shrink 16 -o out  # shorter sequences, for a small device

Every output is checked against float64. The folder gets the table, the chart and the raw figures.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

import pagedcl
from benchmarks import attention_runners as runners
from benchmarks.attention_cases import CASES, LATENT_CASES, SWEEP, VARIED_CASES, Case, Data
from benchmarks.attention_report import Ceilings, Row, draw_chart, format_table
from pagedcl.cl_kernels import Device

TOLERANCE = {None: 1e-2, "i8": 4e-2}


def variants(case: Case) -> dict[str, dict]:
    """Options whose cost is measured beside the plain case. The window hides nothing: same work."""
    options = {
        "window": {"sliding_window": sum(case.lengths[0])},
        "ALiBi": {"alibi_slopes": 2 ** np.linspace(-0.25, -8, case.heads)},
        "soft cap of 30": {"softcap": 30.0},
        "soft cap of 3": {"softcap": 3.0},  # the scores reach this one, so the check sees it
    }
    return options | ({"i8 cache": {"kv_dtype": "i8"}} if case.lengths[0][1] == 1 else {})


def measure(device: Device, case: Case, varied: bool, compare: bool, rounds: int | None = None) -> Row:
    data = Data(case)
    cache = runners.filled_cache(runners.paged_attention(device, data), data)
    ours = {"paged": (runners.paged(device, data, cache), {})}
    if compare and case.is_uniform:
        ours["dense"] = runners.dense(device, data), {}
    for name, options in variants(case).items() if varied else ():
        ours[name] = runners.paged(device, data, None if "kv_dtype" in options else cache, **options), options
    peers = {}
    for name, set_up in runners.peers(device, data) if compare else ():
        try:
            peers[name] = set_up(), {}
        except Exception as error:  # a peer that lacks a case must not cost us the others
            print(f"{case.name}: {name} did not run: {str(error)[:200]}", file=sys.stderr)

    everyone = ours | peers
    rounds = rounds or (121 if compare and device.caps.is_gpu else 21)  # a GPU's clock wanders under load
    times = runners.time_together([runner for runner, _ in everyone.values()], rounds)
    seconds = dict(zip(everyone, times, strict=True))
    for name, (runner, options) in everyone.items():
        error = data.error(runner.output(), options)
        if not error <= TOLERANCE[options.get("kv_dtype")]:
            raise SystemExit(f"{case.name}: the output of {name} is off by {error:.2g}")
    return Row(
        case.name, case.kv_bytes, case.flops,
        ours={name: seconds[name] for name in ours}, peers={name: seconds[name] for name in peers},
    )  # fmt: skip


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--sweep", action="store_true", help="look for cliffs instead; no peers run")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--shrink", type=int, default=1, help="divide every length by this")
    parser.add_argument("--rounds", type=int, help="of taking turns; by default 121 on a GPU")
    parser.add_argument("--bandwidth", type=float, help="the device's GB/s, for the floor (an H100: 3150)")
    parser.add_argument("--tflops", type=float, help="its f16 TFLOP/s, for the floor (an H100: 798)")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/attention"))
    options = parser.parse_args(argv)

    device = pagedcl.get_device(options.device)
    known = Ceilings(3150, 798) if "H100" in device.caps.name else Ceilings(0, 0)
    ceilings = Ceilings(options.bandwidth or known.gigabytes, options.tflops or known.teraflops)
    rows = []
    for case in SWEEP if options.sweep else CASES + LATENT_CASES:
        if options.only in case.name:
            varied, compare = case in VARIED_CASES, not options.sweep
            rows.append(measure(device, case.shrunk(options.shrink), varied, compare, options.rounds))
            print(f"{rows[-1].name}: {rows[-1].ours['paged'] * 1e6:,.0f} us", file=sys.stderr)
    if not rows:
        parser.error(f"no case has {options.only!r} in its name")

    table = f"{device.caps.name}, back end {device.backend.name}\n\n{format_table(rows, ceilings)}"
    print(table)
    options.output.mkdir(parents=True, exist_ok=True)
    stem = options.output / ("sweep" if options.sweep else "attention")
    stem.with_suffix(".md").write_text(table, encoding="utf-8")
    record = {"format": 1, "device": device.caps.name, "rows": [asdict(row) for row in rows]}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    if any(row.peers for row in rows):
        draw_chart(rows, device.caps.name, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
