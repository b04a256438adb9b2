"""`patch_openvino` and `pagedcl exec`. A patch lasts, so each test has a process of its own."""

import os
import subprocess
import sys

import openvino as ov
import pytest

from pagedcl.cli import main
from tests.models.examples import example, shell
from tests.subgraph.test_runtime_interface import sum_and_product

PROGRAM = """
import numpy as np, openvino as ov, pytest
from openvino import AsyncInferQueue, CompiledModel, Core, InferRequest, compile_model

early = Core()  # as optimum-intel makes one when it is imported
import pagedcl
pagedcl.Core()
assert "OCL" not in Core().available_devices
with pytest.raises(RuntimeError, match="OCL"):
    early.compile_model("model.xml", "OCL")

pagedcl.patch_openvino()
pagedcl.patch_openvino()
assert early.available_devices.count("OCL") == pagedcl.Core().available_devices.count("OCL") == 1
model, x = early.read_model("model.xml"), np.ones((2, 3), np.float32)
for device in "OCL", "CPU":
    for compile in early.compile_model, ov.Core().compile_model, compile_model:
        compiled = compile(model, device)
        assert compiled.get_property("EXECUTION_DEVICES")[0].startswith(device)
        assert isinstance(compiled, CompiledModel) and not isinstance(compiled, InferRequest)
        assert isinstance(compiled.create_infer_request(), InferRequest)
    queue, sums = AsyncInferQueue(model=compiled, jobs=2), {}
    assert isinstance(queue, AsyncInferQueue) and len(queue) == 2
    queue.set_callback(lambda request, n: sums.update({n: request.get_output_tensor(0).data.sum()}))
    for n in range(5):
        queue.start_async([x, n * x], n)
    queue.wait_all()
    assert sums == {n: 6 + 6 * n for n in range(5)}
"""


@pytest.fixture
def folder(tmp_path):
    ov.save_model(sum_and_product(), tmp_path / "model.xml")
    return tmp_path


def python(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=300
    )


def test_names_and_cores_from_before_the_patch_know_ocl_after_it(folder):
    done = python(folder, "-c", PROGRAM)
    assert done.returncode == 0, done.stderr


def test_exec_runs_a_script_and_benchmark_app(folder, device):
    (folder / "beside.py").write_text("import openvino as ov\nDEVICES = ov.Core().available_devices")
    (folder / "app.py").write_text("import sys, beside\nprint(__name__, sys.argv, 'OCL' in beside.DEVICES)")
    options = {"-d OCL": "-d OCL -niter 4 -nireq 2 -data_shape a[2,3],b[2,3] -pc"}
    printed = shell(example("plugin.md", "pagedcl exec", options), folder)
    assert printed.startswith("__main__ ['app.py', '--device', 'OCL'] True\n")
    assert f"Execution Devices:['{device.id}']" in printed and "Throughput:" in printed


def test_a_script_keeps_its_flags_and_its_traceback(folder):
    (folder / "an app.py").write_text("import sys\nopen(sys.argv[1])")
    done = python(folder, "-m", "pagedcl", "exec", "an app.py", "--help")
    assert done.returncode == 1
    assert 'an app.py", line 2' in done.stderr and "FileNotFoundError" in done.stderr


@pytest.mark.parametrize("program", ["no-such-program", "python", sys.executable, "run.sh", os.curdir])
def test_exec_refuses_what_is_not_python(program, tmp_path, monkeypatch, capsys):
    (tmp_path / "run.sh").write_text("#!/bin/sh\npython app.py\n")
    monkeypatch.chdir(tmp_path)
    assert main(["exec", program]) == 1
    assert f"{program} is neither a Python script" in capsys.readouterr().err
