"""The benchmark of growth: its jobs, its table and its cap on memory."""

import re
import sys

import pytest

from benchmarks import scaling_jobs


@pytest.mark.parametrize("name", scaling_jobs.JOBS)
def test_each_job_gets_the_right_result(name):
    assert scaling_jobs.JOBS[name].prepare()(2)


def test_a_job_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(scaling_jobs.TextStream, "add", lambda *_, last: "")
    assert not scaling_jobs.stray_bytes()(2)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_table_and_the_cap(capsys):
    from benchmarks import scaling

    assert scaling.main(["--only=stray-bytes", "--shrink=100"]) == 0
    assert re.search(r"U\+FFFD \| 100 (\| [\d.]+ ){5}\| right \|\n$", capsys.readouterr().out)
    assert scaling.row("empty-messages", 10**8, 64 * scaling.MIB)[-1] == "FAILED: MemoryError"
