"""Launches, which a server makes by the thousand."""

import linecache

import numpy as np

from pagedcl.cl_kernels import Launch
from pagedcl.cl_kernels.launch import replay


def test_launches_keep_their_own_arguments_and_leave_no_modules_behind(device):
    program = device.build("kernel void add(global int *total, int amount) { *total += amount; }")
    total = device.zeros(4)
    launches = [Launch(program, "add", (total, np.int32(amount)), (1,)) for amount in range(50)]
    replay(device.queue, launches)
    modules = len(linecache.cache)
    replay(device.queue, launches * 2)
    assert device.download(total, (1,), np.int32)[0] == 3 * sum(range(50))
    assert len(linecache.cache) < modules + 5
