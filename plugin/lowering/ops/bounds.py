"""Refusing positions that lie outside a tensor."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import pyopencl as cl

from pagedcl.cl_kernels.launch import Launch
from pagedcl.errors import InputError
from pagedcl.lowering.elements import NIBBLES
from pagedcl.lowering.nodes import Node
from pagedcl.lowering.ops.elementwise import apply
from pagedcl.lowering.ops.reductions import reduce
from pagedcl.lowering.tensors import Known, Tensor
from pagedcl.lowering.trace import Trace


class _Refusal(Launch):
    """Takes a launch's place, but runs no kernel: it waits for a flag, and raises if that is set."""

    def __init__(self, flag: cl.Buffer, message: str) -> None:
        super().__init__(None, "check_positions", [flag], ())
        self._message = message

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        flag = np.empty(1, np.bool_)
        event = cl.enqueue_copy(queue, flag, self.arguments[0])
        if flag[0]:
            raise InputError(self._message)
        return event

    def _send(self, queue: cl.CommandQueue, handle: object) -> None:
        self.enqueue(queue)


def check_positions(trace: Trace, node: Node, positions: Tensor, sizes: Sequence[int]) -> None:
    """Each position must be in [-size, size). With several sizes, the last axis has a coordinate for each.

    Those that the device computes are checked at every run, except in a paged step: its padding rows hold
    anything, and the host must not wait for it.
    """
    problem = f"a position is outside the size {' x '.join(map(str, sizes))}"
    limits = np.array(sizes, np.int64)
    if isinstance(positions, Known) and positions.dtype not in NIBBLES:
        if ((positions.array < -limits) | (positions.array >= limits)).any():
            raise InputError(problem)
    elif positions.size and not trace.paging:
        known = Known(ov.Tensor(limits), limits.shape, constant=False)
        outside = apply(trace, "boolean", "({0} < 0 ? ~{0} : {0}) >= {1}", positions, known)
        [flag] = trace.copy([reduce(trace, outside, range(outside.rank), "max")])
        message = f"the inputs do not fit {node.type} {node.name!r}: {problem}"
        trace.add_dispatch([flag], lambda: [_Refusal(flag.storage.buffer, message)])
