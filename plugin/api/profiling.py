"""The counterpart of ov.ProfilingInfo."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import openvino as ov

from pagedcl.lowering.nodes import Node
from pagedcl.runtime.executable import Timings


@dataclass(frozen=True)
class ProfilingInfo:
    """One node's share of the last run. Work fused into another node's kernel counts there."""

    status: Any
    node_name: str
    node_type: str
    exec_type: str
    real_time: timedelta
    cpu_time: timedelta = timedelta()


def profile(nodes: Iterable[Node], timings: Timings, has_run: bool) -> list[ProfilingInfo]:
    statuses, entries = ov.ProfilingInfo.Status, []
    without_kernels = statuses.OPTIMIZED_OUT if has_run else statuses.NOT_RUN
    for node in nodes:
        kernels = timings.get(node, [])
        status = statuses.EXECUTED if kernels else without_kernels
        names = "+".join(dict.fromkeys(name for name, _ in kernels)) or "undef"
        time = timedelta(seconds=sum(seconds for _, seconds in kernels))
        entries.append(ProfilingInfo(status, node.name, node.type, names, time))
    return entries
