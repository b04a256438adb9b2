"""The package as a whole: its installation, and finding a driver."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(code, folder, **environment):
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("OCL_", "PAGEDCL_DEVICE"))
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=kept | environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_subpackage_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    found = {
        ".".join([name, *path.parent.relative_to(ROOT / folder).parts])
        for name, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(settings["packages"])


def test_the_kernels_work_without_openvino_or_a_home(tmp_path):
    code = """
import sys
sys.modules["openvino"] = None
import numpy as np, pagedcl
print(pagedcl.sdpa(*np.ones((3, 1, 1, 2, 16), np.float16)).mean())
"""
    (tmp_path / "file").touch()
    assert run_python(code, tmp_path, PAGEDCL_CACHE_DIR=str(tmp_path / "file" / "cache")) == "1.0\n"


def test_importing_openvino_first_hides_no_device(tmp_path):
    code = "import pagedcl; print([caps.driver for caps in pagedcl.list_devices().values()])"
    assert run_python(f"import openvino; {code}", tmp_path) == run_python(code, tmp_path)


def test_without_a_device_the_error_says_what_to_install(tmp_path):
    code = """
from importlib import metadata
metadata.files = lambda name: []  # as without the cpu extra
import pagedcl
try:
    pagedcl.get_device()
except pagedcl.DeviceError as error:
    print(error)
"""
    assert "pip install '.[cpu]'" in run_python(code, tmp_path, OCL_ICD_VENDORS=str(tmp_path))


def test_a_damaged_program_in_the_cache_is_built_again(tmp_path):
    source = "kernel void probe(global int *x) { *x = 1; }"
    code = f"import pagedcl; print(pagedcl.get_device().build({source!r}).kernel_names)"
    assert run_python(code, tmp_path, PAGEDCL_CACHE_DIR=str(tmp_path)) == "probe\n"
    stored = {path: path.read_bytes() for path in (tmp_path / "programs").iterdir()}
    assert stored
    for path, content in stored.items():
        path.write_bytes(content[: len(content) // 2])
    assert run_python(code, tmp_path, PAGEDCL_CACHE_DIR=str(tmp_path)) == "probe\n"
