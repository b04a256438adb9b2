"""A model with its weights on a device, which can be bound to input shapes and then replayed."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import openvino as ov
import pyopencl as cl

from pagedcl import transformations
from pagedcl.cl_kernels.arrays import check_range
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.config import Config
from pagedcl.lowering.graph import Graph, Progress
from pagedcl.lowering.nodes import Node
from pagedcl.lowering.tensors import View
from pagedcl.lowering.trace import Dispatch, PagedLayer, Trace
from pagedcl.runtime.arena import Arena, Slot, peak_bytes
from pagedcl.runtime.host_pages import HostPages

Timings = dict[Node | None, list[tuple[str, float]]]  # each kernel's name and seconds, by node


@dataclass
class Program:
    """The launches for one set of shapes. Its outputs last until any program of the model runs again."""

    launches: list[Launch]
    nodes: list[Node | None]  # that of each launch
    outputs: list[View]
    new_state: dict[str, View]
    replayable: bool  # whether it is right for other inputs of the same shapes
    slots: set[Slot]


class Executable:
    """Takes over the model, which it fuses in place. One thread at a time may bind or run."""

    def __init__(
        self, model: ov.Model, device: Device, config: Config, progress: Progress | None = None
    ) -> None:
        weakref.finalize(self, transformations.release, model).atexit = False
        transformations.fuse(model)
        self.model = model
        self.device = device
        self.precision = config.dtype(device)
        self.kv_dtype = config.kv_dtype(device)
        self.graph = Graph(model, config.cpu_fallback)
        pages = HostPages(model)

        def loaded(done: int, total: int) -> None:
            pages.drop(done, total)
            if progress:
                progress(done, total)

        self.weight_bytes = self.graph.load(device, self.precision, loaded)
        device.uploader.pool.free_held()  # the buffers that the weights passed through
        self._arena = Arena(device)

    def bind(
        self,
        inputs: Mapping[int, View],
        state: Mapping[str, View] | None = None,
        paging: Mapping[Node, PagedLayer] | None = None,
        timings: Timings | None = None,
    ) -> Program:
        """The inputs must hold their values already: if a shape depends on them, part of the model runs."""
        trace = Trace(self.device, self.precision, partial(self._run_now, timings), state or {}, paging or {})
        outputs = trace.walk(self.graph, inputs)
        slots = self._arena.place(trace.dispatches, {view.storage for view in outputs})
        bound = [(launch, dispatch.node) for dispatch in trace.dispatches for launch in dispatch.bind()]
        trace.dispatches.clear()  # they refer to the trace: that cycle would hold buffers until a collection
        launches, nodes = [launch for launch, _ in bound], [node for _, node in bound]
        return Program(launches, nodes, outputs, trace.new_state, trace.replayable, slots)

    def scratch_bytes(self, inputs: Mapping[int, View], paging: Mapping[Node, PagedLayer]) -> int:
        """What the intermediate results of these inputs would take."""
        trace = Trace(self.device, self.precision, partial(self._run_now, None), {}, paging)
        outputs = trace.walk(self.graph, inputs)
        return peak_bytes(trace.dispatches, {view.storage for view in outputs})

    def run(self, program: Program, timings: Timings | None = None) -> None:
        """Enqueue the program. Only with `timings` to fill does this wait for it."""
        self._enqueue(program.launches, program.nodes, timings)

    def _run_now(self, timings: Timings | None, dispatches: list[Dispatch]) -> None:
        """Nobody knows yet which results later dispatches will read, so each gets a buffer to itself."""
        dispatches.reverse()
        while dispatches:
            dispatch = dispatches.pop()
            for storage in dispatch.storages:
                if storage.buffer is None:
                    storage.buffer = self.device.allocate(storage.nbytes, "an intermediate result")
            launches = dispatch.bind()
            self._enqueue(launches, [dispatch.node] * len(launches), timings)

    def _enqueue(self, launches: list[Launch], nodes: list[Node | None], timings: Timings | None) -> None:
        if timings is None:
            replay(self.device.queue, launches)
            return
        self.device.queue.finish()
        events = [launch.enqueue(self._timed_queue) for launch in launches]
        self._timed_queue.finish()
        for launch, node, event in zip(launches, nodes, events, strict=True):
            timings.setdefault(node, []).append(
                (launch.name, 1e-9 * (event.profile.end - event.profile.start))
            )

    @cached_property
    def _timed_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def check_lookups(values: np.ndarray, name: str, rows: int | None) -> None:
    """Refuse indices outside their table. Only ids and positions may not count from its end."""
    if rows is not None:
        check_range(values, name, 0 if name.endswith(("_ids", "_positions")) else -rows, rows)
