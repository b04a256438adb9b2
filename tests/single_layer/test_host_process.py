"""pagedcl in somebody's process: pyopencl stays as it was, and no cache folder is needed."""

import os
import subprocess
import sys

PROGRAM = """
import os, sys
import numpy as np, pagedcl
from pagedcl.cl_kernels.launch import Launch, replay

device = pagedcl.get_device(backend="portable")
total = device.zeros(4)
program = device.build("kernel void count(global int *total) { ++*total; }")
replay(device.queue, [Launch(program, "count", [total], (1,))] * 3)
assert device.download(total, (1,), np.int32)[0] == 3
assert "PYOPENCL_NO_CACHE" not in os.environ
assert "pyopencl.invoker" not in sys.modules  # which opens pyopencl's disk cache
"""
HOST_KERNEL = """
import pyopencl as cl
cl.Kernel(program, "count")
"""


def start(code, home):
    ours = ("PYOPENCL_", "PAGEDCL_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def test_no_home_is_needed(tmp_path):
    (tmp_path / "file").touch()
    finish(start(PROGRAM, tmp_path / "file" / "home"))


def test_the_hosts_kernels_still_use_pyopencls_cache(tmp_path):
    finish(start(PROGRAM + HOST_KERNEL, tmp_path))
    assert list((tmp_path / "cache" / "pytools").glob("*invoker*"))


def test_processes_may_share_an_empty_cache(tmp_path):
    for process in [start(PROGRAM, tmp_path) for _ in range(3)]:
        finish(process)
    assert len(list((tmp_path / "cache" / "pagedcl" / "programs").iterdir())) == 1
