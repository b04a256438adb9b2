"""The samples and benchmarks that use the kernel library, and its programs' defines."""

import json
import re
import sys

import numpy as np
import pytest

import pagedcl
from benchmarks import attention as attention_benchmark
from benchmarks import attention_runners
from benchmarks.attention_report import Ceilings, Row, format_table
from pagedcl.cl_kernels.attention.config import KernelConfig, Variant
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.pieces import PieceFormat
from tests.models.examples import run_sample, sample


def test_the_sample_with_unequal_heads(capsys):
    run_sample(sample("unequal_heads.py"))
    printed = capsys.readouterr().out
    assert "(40, 1024)" in printed
    assert float(printed.split()[-1]) < 5e-3


def test_the_sample_that_draws_a_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["draw_plan.py", str(tmp_path / "plan.png")])
    items = run_sample(sample("draw_plan.py"))["items"]
    assert (items["part"][items["sequence"] == 0] >= 0).all()
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def run_benchmark(folder):
    attention_benchmark.main(["--only", "decode, 8 x", "--shrink", "256", "-o", str(folder)])


def test_the_benchmark_reports_us_beside_a_peer(tmp_path):
    run_benchmark(tmp_path)
    [row] = json.loads((tmp_path / "attention.json").read_text())["rows"]
    assert row["ours"].keys() == {"paged", "dense"}
    assert row["name"] in (tmp_path / "attention.md").read_text()
    assert (tmp_path / "attention.png").exists() == bool(row["peers"])


def test_the_benchmark_refuses_a_wrong_output(tmp_path, monkeypatch):
    monkeypatch.setattr(attention_runners, "replay", lambda queue, launches: None)
    monkeypatch.setattr(attention_runners, "time_together", lambda runners, rounds: [1.0] * len(runners))
    monkeypatch.setattr(attention_runners, "peers", lambda device, data: [])
    with pytest.raises(SystemExit, match="paged is off"):
        run_benchmark(tmp_path)


def test_a_wandering_clock_does_not_hide_a_small_difference():
    seconds = np.linspace(90, 110, 11)[:, None] * [1, 0.995]
    seconds[:2, 1] *= 1.3  # two disturbed bursts, which would move a plain median by 4%
    assert attention_runners.typical_times(seconds) == pytest.approx([100, 99.5])


def test_the_table_of_variants():
    rows = [
        Row("first", 1, 1, {"paged": 4.0, "dense": 3.0, "cap": 5.0}, {"peer": 10.0}),
        Row("second", 1, 1, {"paged": 4.0, "window": 3.999}, {}),
        Row("plain", 1, 1, {"paged": 4.0}, {}),
    ]
    *_, heading, _, first, second = format_table(rows, Ceilings(0, 0)).splitlines()
    assert heading.endswith("| cap | window |")
    assert (first, second) == ("| first | +25% (2.00) |  |", "| second |  | +0% |")


@pytest.mark.parametrize(("name", "value"), [("ALIBI", None), ("KEY_GROUPS", 3)])
def test_a_missing_or_wrong_define_is_named(device, name, value):
    config = KernelConfig(device, Geometry(1, 1, 16, 16, "f32", PieceFormat("f32", "f32")), wide=False)
    source = config.source(Variant(Scoring(None, config.geometry, causal=True).switches))
    line = "" if value is None else f"#define {name} {value}"
    with pytest.raises(pagedcl.DeviceError, match=name):
        device.compile(source._replace(text=re.sub(f"#define {name} .*", line, source.text)))
