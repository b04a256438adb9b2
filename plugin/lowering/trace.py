"""Walks a graph for given input shapes, and records the dispatches that compute it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.attention.heads import NewHeads
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.errors import InputError
from pagedcl.lowering import host, movement
from pagedcl.lowering.elements import full_type, tensor_of
from pagedcl.lowering.fuser import Assignment, fuse
from pagedcl.lowering.lengths import is_fixed
from pagedcl.lowering.nodes import Dataflow, Node, Value
from pagedcl.lowering.tensors import Computed, Known, Reshaped, Storage, Tensor, View
from pagedcl.transformations.evaluate import NUMPY_TYPES

MOST_COMPLEXITY = 80  # OpenCL promises room for only 128 arguments


class PagedLayer(NamedTuple):
    """How a runner binds a node to its plan, and to its cache or states."""

    bind: Callable[..., list[Launch]]  # given the Rows of its inputs, then of its output
    bind_heads: Callable[[NewHeads, Rows, cl.Buffer], list[Launch]] | None = None  # see PagedAttention's


class Dispatch(NamedTuple):
    """The launches for one node or fused kernel, before their tensors have buffers."""

    node: Node | None  # None: the copy of an output
    storages: Sequence[Storage]
    bind: Callable[[], list[Launch]]  # called once each storage has its buffer


class Trace:
    """Rules build expressions, and call `store` for those that must be in memory.

    Nothing runs while tracing, unless a rule needs a value that only the device has. Then `run_now` is
    handed the dispatches so far, and the trace is good for this one run.
    """

    def __init__(
        self,
        device: Device,
        precision: str,
        run_now: Callable[[list[Dispatch]], None],
        state: Mapping[str, View],
        paging: Mapping[Node, PagedLayer],
    ) -> None:
        self.device = device
        self.precision = precision
        self.state = state
        self.paging = paging
        self.new_state: dict[str, View] = {}
        self.dispatches: list[Dispatch] = []
        self.replayable = True
        self._run_now = run_now
        self._node: Node | None = None

    def walk(self, graph: Dataflow, inputs: Mapping[int, View]) -> list[View]:
        """The graph's outputs, contiguous, and with floats in f32."""
        tensors: dict[Value, Tensor] = {graph.inputs[position]: view for position, view in inputs.items()}
        tensors |= graph.on_device
        for self._node in graph.nodes:
            node = self._node
            try:
                results = self._lower(node, [_find(value, tensors) for value in node.inputs])
            except InputError as error:
                raise InputError(f"the inputs do not fit {node.type} {node.name!r}: {error}") from error
            for value, result in zip(node.outputs, results, strict=True):
                tensors[value] = self._settle(value, result)
        outputs = []
        for value in graph.outputs:
            self._node, tensor = graph.producers.get(value), _find(value, tensors)
            outputs.append(self.contiguous(tensor, full_type(tensor.dtype)))
        return outputs

    def add_dispatch(self, views: Sequence[View | Storage], bind: Callable[[], list[Launch]]) -> None:
        storages = [each.storage if isinstance(each, View) else each for each in views]
        for storage in storages:
            storage.upload(self.device)
        self.dispatches.append(Dispatch(self._node, storages, bind))

    def assign(self, assignments: Sequence[Assignment]) -> None:
        """Add one kernel that makes all these assignments."""
        if not any(each.value.size for each in assignments):
            return
        source, arguments, work_items, group_size = fuse(assignments, self.device.caps, self.store)
        program = self.device.build("include/elements.cl", source)

        def bind() -> list[Launch]:
            bound = [each.buffer if isinstance(each, Storage) else each for each in arguments]
            return [Launch(program, "fused", bound, (work_items,), (group_size,))]

        self.add_dispatch([each for each in arguments if isinstance(each, Storage)], bind)

    def copy(self, tensors: Sequence[Tensor], element: str | None = None) -> list[View]:
        """New contiguous copies, made by one kernel."""
        sources = [each.source if isinstance(each, Reshaped) else each for each in tensors]
        views = [View.empty(source.shape, source.dtype, element) for source in sources]
        self.assign([Assignment(view, source) for view, source in zip(views, sources, strict=True)])
        return [View(view.storage, each.shape, each.dtype) for view, each in zip(views, tensors, strict=True)]

    def store(self, tensor: Tensor) -> View:
        """The tensor in memory. From now on it is read from there."""
        if isinstance(tensor, View):
            return tensor
        if tensor.stored is None and tensor.channels_last and not tensor.has_statistic:
            [view] = self.copy([movement.transpose(tensor, [0, *range(2, tensor.rank), 1])])
            tensor.stored = self.store(movement.channels_first(view))
        elif tensor.stored is None:
            [tensor.stored] = self.copy([tensor])
        return tensor.stored

    def reusable(self, tensor: Tensor) -> Tensor:
        """The tensor in a form that is cheap to read many times."""
        return tensor if tensor.constant and not tensor.has_statistic else self.store(tensor)

    def contiguous(self, tensor: Tensor, element: str) -> View:
        tensor = tensor.stored or tensor
        if isinstance(tensor, View) and tensor.storage.element == element and movement.is_contiguous(tensor):
            return tensor
        return self.copy([tensor], element)[0]

    def by_rows(self, tensors: Sequence[Tensor], elements: Collection[str], matrix: bool) -> list[View]:
        """Views with contiguous rows in one of these types; what must be copied gets the first.

        The rows of a `matrix` are evenly spaced too, whatever its rank.
        """

        def ready(tensor: Tensor) -> View | None:
            view = tensor.stored or tensor
            if not isinstance(view, View) or view.storage.element not in elements:
                return None
            rows_ready = is_fixed(view.strides[-1], 1) or is_fixed(view.shape[-1], 1)
            spaced = movement.is_dense(view, range(view.rank - 1)) and min(view.strides) >= 0
            return view if rows_ready and (spaced or not matrix) else None

        views = [ready(tensor) for tensor in tensors]
        missing = [tensor for tensor, view in zip(tensors, views, strict=True) if view is None]
        copies = iter(self.copy(missing, next(iter(elements))))
        return [view or next(copies) for view in views]

    def fetch(self, tensor: Tensor) -> Known:
        """The tensor on the host, which may mean running all that leads to it."""
        if isinstance(tensor, Known):
            return tensor
        view = self.contiguous(tensor, full_type(tensor.dtype))
        self.add_dispatch([view], lambda: [])  # no launch: this only sees that it has a buffer
        self._run_now(self.dispatches)
        self.replayable = False
        array = download(self.device, view).astype(NUMPY_TYPES[tensor.dtype], copy=False)
        return Known(tensor_of(array), tensor.shape, constant=False)

    def _lower(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if node.on_host and node.type != "ShapeOf":
            known = [each for each in inputs if isinstance(each, Known)]
            if len(known) == len(inputs) and (results := host.evaluate(node, known)):
                return results
        inputs = [
            self.fetch(each) if position in node.rule.host_inputs else each.stored or each
            for position, each in enumerate(inputs)
        ]
        while sum(each.complexity for each in inputs) > MOST_COMPLEXITY:
            expressions = [position for position, each in enumerate(inputs) if isinstance(each, Computed)]
            if not expressions:
                break
            largest = max(expressions, key=lambda position: inputs[position].complexity)
            inputs[largest] = self.store(inputs[largest])
        result = node.rule.lower(self, node, *inputs)
        return [result] if isinstance(result, Tensor) else result

    def _settle(self, value: Value, tensor: Tensor) -> Tensor:
        shape = value.settle(tensor.shape)
        if list(map(type, shape)) != list(map(type, tensor.shape)):
            tensor = movement.remap(tensor, shape, [movement.Walk(axis) for axis in range(tensor.rank)])
        if value.readers < 2 or not isinstance(tensor, Computed):
            return tensor
        return self.copy([tensor], self.precision)[0] if value.narrow else self.reusable(tensor)


def _find(value: Value, tensors: Mapping[Value, Tensor]) -> Tensor:
    return value.known if value.known and value not in tensors else tensors[value]


def download(device: Device, view: View, rows: int | None = None) -> np.ndarray:
    """Read a contiguous view, or its first rows, in the type that it is stored in."""
    dtype, shape = NUMPY_TYPES[view.storage.element], view.shape if rows is None else (rows, *view.shape[1:])
    return device.download(view.storage.upload(device), shape, dtype, int(view.offset) * dtype.itemsize)
