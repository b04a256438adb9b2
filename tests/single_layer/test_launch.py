"""Launches, which a server makes by the thousand, by each way to the OpenCL library."""

import ctypes.util
import linecache
import warnings

import numpy as np
import pyopencl as cl
import pytest

import pagedcl
from pagedcl.cl_kernels import Launch
from pagedcl.cl_kernels.device import native
from pagedcl.cl_kernels.launch import replay

ADD = """
kernel void add(global int *total, global const int *optional, int amount, int2 pair) {
    *total += amount + pair.y + (optional ? *optional : 0);
}
"""
PAIR = np.int32([7, 0]).tobytes()


@pytest.fixture(params=["through pyopencl's extension", "by name", "not found"])
def program(request, device, monkeypatch):
    if request.param != "through pyopencl's extension":
        path = ctypes.util.find_library("OpenCL") if request.param == "by name" else None
        monkeypatch.setattr(native, "_library_paths", lambda: [path])
    native.find_library.cache_clear()
    assert (native.find_library() is None) == (request.param == "not found")
    yield device.build(f"// {request.param}{ADD}")  # one of its own, as a program lends out one kernel
    native.find_library.cache_clear()


def add(program, total, amount, local_size=None):
    return Launch(program, "add", (total, None, np.int32(amount), PAIR), (1,), local_size)


def test_launches_keep_their_own_arguments_and_leave_no_modules_behind(device, program):
    total = device.zeros(4)
    launches = [add(program, total, amount) for amount in range(50)]
    replay(device.queue, launches)
    modules = len(linecache.cache)
    replay(device.queue, launches * 2)
    assert device.download(total, (1,), np.int32)[0] == 3 * sum(range(50))
    assert len(linecache.cache) < modules + 5


def test_an_argument_may_change_between_null_and_a_buffer(device, program):
    total, hundred = device.zeros(4), device.upload(np.int32([100]))
    launch = add(program, total, 1)
    for optional in (None, None, hundred, None, hundred):
        launch.rebind((total, optional, np.int32(1), PAIR))
        replay(device.queue, [launch])
    assert device.download(total, (1,), np.int32)[0] == 205


def test_a_launch_can_be_timed(device, program):
    queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    event = add(program, device.upload(np.int32([0])), 1).enqueue(queue)
    event.wait()
    assert event.profile.end >= event.profile.start > 0


def test_a_refused_launch_is_an_error_that_names_the_kernel(device, program):
    total = device.zeros(4)
    with pytest.raises(pagedcl.DeviceError, match=r"add.*INVALID_ARG_SIZE"):
        replay(device.queue, [Launch(program, "add", (total, None, np.int64(1), PAIR), (1,))])
    with pytest.raises(pagedcl.DeviceError, match=r"add.*INVALID_WORK_(GROUP|ITEM)_SIZE"):
        replay(device.queue, [add(program, total, 1, local_size=(1 << 20,))])


def test_programs_that_are_built_in_parallel_run_and_report_their_errors(device):
    total, filters = device.zeros(4), list(warnings.filters)
    with device.programs.building_in_parallel():
        programs = [device.build(f"// in parallel, {number}{ADD}") for number in range(2)]
        broken = device.build("not OpenCL C")
        replay(device.queue, [add(programs[0], total, 1)])  # which waits for its program
    assert all(isinstance(program, native.PendingProgram) for program in programs)
    assert programs[1].wait() is device.build(f"// in parallel, 1{ADD}")
    replay(device.queue, [add(programs[1], total, 10)])
    assert device.download(total, (1,), np.int32)[0] == 11
    with pytest.raises(pagedcl.DeviceError, match="failed to build"):
        replay(device.queue, [add(broken, total, 1)])
    assert warnings.filters == filters
