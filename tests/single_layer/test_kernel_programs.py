"""The samples and benchmarks that use the kernel library."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks import attention as attention_benchmark
from benchmarks import attention_runners

SAMPLES = Path(__file__).parents[2] / "samples"


def test_the_sample_with_unequal_heads(capsys):
    runpy.run_path(str(SAMPLES / "unequal_heads.py"))
    printed = capsys.readouterr().out
    assert "(40, 1024)" in printed
    assert float(printed.split()[-1]) < 5e-3


def test_the_sample_that_draws_a_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["draw_plan.py", str(tmp_path / "plan.png")])
    items = runpy.run_path(str(SAMPLES / "draw_plan.py"))["items"]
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
