"""`pagedcl tune`, its file, `pagedcl selftest`, and the comparison in `pagedcl bench`."""

import json
import math
import re
from functools import partial
from pathlib import Path

import pytest

import pagedcl
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.tiling import AttentionProblem
from pagedcl.cl_kernels.checks import cases
from pagedcl.cl_kernels.device.tuned import Tuning
from pagedcl.cl_kernels.linear.tiling import LinearProblem
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.cl_kernels.tuning import search, workloads
from pagedcl.cli import gpu_plugin, main
from tests.exports import unpack
from tests.intel import needs_emulation

FORMAT_1 = Path(__file__).with_name("tuning_format_1.json")
F16 = PieceFormat("f16", "f16")
LAYER = LinearProblem(F16, 0, 64, 64, False, 1)
DECODE = AttentionProblem(Geometry(4, 2, 64, 64, "f16", F16, 16), wide=False)


@pytest.fixture
def fresh(device, monkeypatch, tmp_path):
    """A device of its own with nothing tuned, and one candidate a problem."""
    monkeypatch.setenv("PAGEDCL_CACHE_DIR", str(tmp_path / "caché dir"))
    monkeypatch.setenv("PAGEDCL_BACKEND", device.backend.name)
    fresh = pagedcl.get_device()
    fresh.programs = device.programs
    neighbours = search._neighbours
    monkeypatch.setattr(
        search, "_neighbours", lambda d, problem, _: list(neighbours(d, problem, d.tuning.asked[problem]))[:1]
    )
    return fresh


def measured(monkeypatch, *speedups):
    monkeypatch.setattr(search, "measure_speedup", lambda *_, turns=iter(speedups): next(turns))  # noqa: B008


@pytest.mark.parametrize("problem", [LAYER, DECODE], ids=["linear", "attention"])
def test_a_faster_tiling_is_kept_and_used(fresh, monkeypatch, problem):
    before = search._make_workload(fresh, problem).bind()[0].program
    measured(monkeypatch, 2, 2)
    finding = search.tune(fresh, problem, math.inf)
    assert finding.changes
    assert fresh.tuning.winners[str(problem)].items() >= finding.changes.items()
    assert search._make_workload(fresh, problem).bind()[0].program is not before


@pytest.mark.parametrize("speedups", [(0.5,), (1.01,), (2, 0.9)], ids=["slower", "noise", "lucky once"])
def test_an_earlier_winner_that_is_not_faster_is_dropped(fresh, monkeypatch, speedups):
    measured(monkeypatch, 2, 2, *speedups)
    assert search.tune(fresh, LAYER, math.inf).changes
    assert not search.tune(fresh, LAYER, math.inf).changes
    assert not fresh.tuning.winners


def test_a_wrong_tiling_never_wins(fresh, monkeypatch):
    bind = workloads.LinearWorkload.bind  # the candidate is fast because it does nothing
    monkeypatch.setattr(
        workloads.LinearWorkload, "bind", lambda self: [] if fresh.tuning.winners else bind(self)
    )
    measured(monkeypatch, 2, 2)
    assert search.tune(fresh, LAYER, math.inf) == ({}, 1, 1, 1)
    assert not fresh.tuning.winners


def test_the_command_tunes_a_models_layers(fresh, capsys):
    assert main(["tune", str(unpack("llama")), "--seconds=0", "--prompt-tokens=9", "--precision=f32"]) == 0
    assert re.search(r"attention, .*\(1 tried\)\n(.*out of time\n)+stored in", capsys.readouterr().out)
    assert fresh.record("tuning").path.exists()
    assert Tuning(fresh.record("tuning")).winners == fresh.tuning.winners


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[1]", "is damaged"),
        (lambda text: text.replace('"held": 8', '"held": 3'), "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "has format 2"),
    ],
)
def test_a_damaged_file_is_ignored_with_a_warning(fresh, damage, reason):
    record = fresh.record("tuning")
    record.path.parent.mkdir(parents=True)
    record.path.write_text(damage(FORMAT_1.read_text()))
    with pytest.warns(UserWarning, match=reason):
        assert not Tuning(record).winners


def test_a_file_of_an_earlier_release_opens_and_is_checked_once(fresh):
    record = fresh.record("tuning")
    record.path.parent.mkdir(parents=True)
    record.path.write_text(FORMAT_1.read_text(), "utf-8-sig", newline="\r\n")  # as an editor may save it
    fresh.tuning = Tuning(record, partial(search.winner_works, fresh))
    assert len(fresh.tuning.winners) == 2
    assert search._make_workload(fresh, LAYER).bind()[0].local_size == (2,)
    with pytest.warns(UserWarning, match="no longer works"):  # its work-group is too large
        workload = search._make_workload(fresh, DECODE)
    assert workload.is_right(workload.bind())

    reopened = Tuning(record, lambda problem: pytest.fail("checked twice"))
    assert reopened.choose(LAYER, fresh.tuning.asked[LAYER]).work_group == 2


@needs_emulation
@pytest.mark.parametrize("rows", [1, 20])
def test_every_neighbour_of_a_tiling_for_strips_is_right(monkeypatch, rows):
    device = pagedcl.get_device(backend="xmx16-emulated")
    monkeypatch.setattr(device, "tuning", Tuning())
    monkeypatch.setattr(search, "measure_speedup", lambda *_: 1)
    finding = search.tune(device, LinearProblem(PieceFormat("u4", "f16"), 32, 512, 64, True, rows), math.inf)
    assert finding.tried >= 4
    assert not finding.wrong


@needs_emulation
def test_what_was_tuned_for_a_kernel_that_is_gone_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("PAGEDCL_CACHE_DIR", str(tmp_path))
    device = pagedcl.get_device(backend="xmx8-emulated")
    record = device.record("tuning")
    record.path.parent.mkdir(parents=True)
    record.path.write_text(FORMAT_1.read_text())
    device.tuning = Tuning(record, partial(search.winner_works, device))
    workload = search._make_workload(device, LAYER)
    assert workload.is_right(workload.bind())
    assert device.tuning.choose(LAYER, built_in := device.tuning.asked[LAYER]) == built_in


def test_selftest_reports_each_case(device, capsys, monkeypatch):
    assert main(["selftest", "--quick"]) == 0
    report = capsys.readouterr().out
    assert device.caps.driver in report
    assert len(re.findall(r" ok +error", report)) == len(cases.FIRST_USE)
    monkeypatch.setattr(cases, "row_error", lambda *_: math.inf)
    assert main(["selftest", "--quick", "--backend", device.backend.name]) == 1
    assert capsys.readouterr().out.endswith(f"{len(cases.FIRST_USE)} FAILED\n")


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [("CPU", r"prefill .* tokens/s.*\ndecode .* tokens/s"), (None, "nothing to compare"), ("NONE", "failed")],
)
def test_the_comparison_with_openvinos_plugin(monkeypatch, plugin, expected):
    monkeypatch.setattr(gpu_plugin, "find_gpu", lambda *_: plugin)
    assert re.search(expected, "\n".join(gpu_plugin.compare(str(unpack("llama")), "", "f32", 9, 2, 2, 1)))
