"""The counterpart of ov.InferRequest."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino as ov

from pagedcl.errors import InputError
from pagedcl.lowering.elements import NUMPY_TYPES, array_of, tensor_of
from pagedcl.runtime.executable import Timings
from pagedcl.runtime.ports import Results, as_array, check_shape, find_port, port_name
from pagedcl.runtime.session import Session

if TYPE_CHECKING:
    from pagedcl.runtime.compiled_model import CompiledModel


@dataclass(frozen=True)
class ProfilingInfo:
    """One node's share of the last run. Work fused into another node's kernel counts there."""

    status: Any
    node_name: str
    node_type: str
    exec_type: str
    real_time: timedelta
    cpu_time: timedelta = timedelta()


class VariableState:
    """A variable of one request. Reading `state` gives a copy."""

    def __init__(self, request: "InferRequest", name: str) -> None:
        self.name = name
        self._request = request
        self._compiled = request.get_compiled_model()
        self._info = self._compiled.variables[name]

    @property
    def state(self) -> ov.Tensor:
        with self._compiled.lock:
            value = self._request.idle_session().get_state(self.name)
        if value is None:
            return _blank(self._info.data_type, self._info.data_shape)
        return tensor_of(value.astype(NUMPY_TYPES[self._info.data_type.get_type_name()], copy=False))

    @state.setter
    def state(self, value: ov.Tensor | np.ndarray) -> None:
        array = as_array(f"the state {self.name!r}", value, self._info.data_type, copy=True)
        check_shape(f"the state {self.name!r}", array.shape, self._info.data_shape)
        with self._compiled.lock:
            self._request.idle_session().set_state(self.name, array)

    def reset(self) -> None:
        with self._compiled.lock:
            self._request.idle_session().set_state(self.name, None)


class InferRequest:
    """Tensors, state and at most one run in progress. Inputs keep their values from run to run."""

    def __init__(self, compiled: "CompiledModel") -> None:
        self.model_inputs, self.model_outputs = compiled.inputs, compiled.outputs
        self.userdata: Any = None
        self.latency = 0.0  # of the last run, in milliseconds
        self._compiled = compiled
        self._session: Session = compiled.runtime.new_session()
        self._inputs: dict[int, ov.Tensor | np.ndarray] = {}
        self._outputs: list[np.ndarray] = []
        self._output_tensors: dict[int, ov.Tensor] = {}  # those that the caller holds, filled by each run
        self._timings: Timings = {}
        self._callback: Callable[[Any], None] | None = None
        self._busy = threading.Lock()
        self._submitting = threading.Lock()
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "pagedcl-request")
        self._worker_thread: threading.Thread | None = None
        self._pending: concurrent.futures.Future[None] | None = None

    def infer(
        self,
        inputs: Any = None,
        share_inputs: bool = False,
        share_outputs: bool = False,
        *,
        decode_strings: bool = True,
    ) -> Results:
        self._run(*self._begin(inputs, share_inputs))
        return self.results

    def start_async(self, inputs: Any = None, userdata: Any = None, share_inputs: bool = False) -> None:
        """Errors of the run, and of the callback, are raised by `wait`."""
        given, arrays = self._begin(inputs, share_inputs)
        self.userdata = self.userdata if userdata is None else userdata

        def run() -> None:
            self._worker_thread = threading.current_thread()
            self._run(given, arrays)
            if self._callback:
                self._callback(self.userdata)

        with self._submitting:  # or the callback could start another run before this one is recorded
            self._pending = self._worker.submit(run)

    def wait(self) -> None:
        self._wait(None)

    def wait_for(self, timeout: int) -> bool:
        """Whether the run ended within this many milliseconds."""
        return self._wait(time.monotonic() + timeout / 1000)

    def cancel(self) -> None:
        """Drop a run that has not begun. One that has begun runs to its end."""
        if self._pending and not self._pending.cancelled() and self._pending.cancel():
            self._pending = None
            self._busy.release()

    def set_callback(self, callback: Callable[[Any], None], userdata: Any = None) -> None:
        self._callback, self.userdata = callback, userdata

    def get_compiled_model(self) -> "CompiledModel":
        return self._compiled

    def query_state(self) -> list[VariableState]:
        return [VariableState(self, name) for name in self._compiled.variables]

    def reset_state(self) -> None:
        with self._compiled.lock:
            self.idle_session().reset()

    def idle_session(self) -> Session:
        if self._busy.locked():
            raise InputError("the infer request is busy: wait for it first")
        return self._session

    @property
    def results(self) -> Results:
        outputs = self._outputs or [array_of(tensor) for tensor in self.output_tensors]
        return Results(dict(zip(self.model_outputs, outputs, strict=True)))

    @property
    def input_tensors(self) -> list[ov.Tensor]:
        return [self.get_input_tensor(position) for position in range(len(self.model_inputs))]

    @property
    def output_tensors(self) -> list[ov.Tensor]:
        return [self.get_output_tensor(position) for position in range(len(self.model_outputs))]

    def get_input_tensor(self, index: Any = None) -> ov.Tensor:
        position = find_port(self.model_inputs, index, "input")
        port, value = self.model_inputs[position], self._inputs.get(position)
        if not isinstance(value, ov.Tensor):
            value = (
                _blank(port.get_element_type(), port.get_partial_shape()) if value is None else _owned(value)
            )
            self._inputs[position] = value
        return value

    def get_output_tensor(self, index: Any = None) -> ov.Tensor:
        position = find_port(self.model_outputs, index, "output")
        self.idle_session()
        if position not in self._output_tensors:
            port = self.model_outputs[position]
            blank = _blank(port.get_element_type(), port.get_partial_shape())
            self._output_tensors[position] = _owned(self._outputs[position]) if self._outputs else blank
        return self._output_tensors[position]

    def get_tensor(self, key: Any) -> ov.Tensor:
        is_input, position = self._find(key)
        return self.get_input_tensor(position) if is_input else self.get_output_tensor(position)

    def set_input_tensor(self, *index_and_tensor: Any) -> None:
        *index, tensor = index_and_tensor
        self.set_input_tensors({index[0] if index else None: tensor})

    def set_output_tensor(self, *index_and_tensor: Any) -> None:
        *index, tensor = index_and_tensor
        self.set_output_tensors({index[0] if index else None: tensor})

    def set_input_tensors(self, tensors: Mapping[Any, ov.Tensor]) -> None:
        self.idle_session()
        self._inputs |= self._checked(tensors, share=True)

    def set_output_tensors(self, tensors: Mapping[Any, ov.Tensor]) -> None:
        self.idle_session()
        found = {find_port(self.model_outputs, key, "output"): tensor for key, tensor in tensors.items()}
        for position, tensor in found.items():
            port = self.model_outputs[position]
            if not isinstance(tensor, ov.Tensor) or tensor.element_type != port.get_element_type():
                raise InputError(
                    f"{port_name(port)} needs a tensor of {port.get_element_type().get_type_name()}"
                )
            check_shape(port_name(port), tensor.shape, port.get_partial_shape())
        self._output_tensors |= found

    def set_tensor(self, key: Any, tensor: ov.Tensor) -> None:
        is_input, position = self._find(key)
        (self.set_input_tensors if is_input else self.set_output_tensors)({position: tensor})

    def set_tensors(self, tensors: Mapping[Any, ov.Tensor]) -> None:
        for key, tensor in tensors.items():
            self.set_tensor(key, tensor)

    def get_profiling_info(self) -> list[ProfilingInfo]:
        """Empty unless the model was compiled with PERF_COUNT."""
        if not self._compiled.config.profiling:
            return []
        status, profile = ov.ProfilingInfo.Status, []
        for node in self._compiled.executable.graph.nodes:
            kernels = self._timings.get(node, [])
            names = "+".join(dict.fromkeys(name for name, _ in kernels))
            seconds = timedelta(seconds=sum(seconds for _, seconds in kernels))
            ran = status.EXECUTED if kernels else status.OPTIMIZED_OUT if self._outputs else status.NOT_RUN
            profile.append(ProfilingInfo(ran, node.name, node.type, names or "undef", seconds))
        return profile

    profiling_info = property(get_profiling_info)

    def _find(self, key: Any) -> tuple[bool, int]:
        """Whether the key names an input, and its position among the inputs or the outputs."""
        if isinstance(key, ov.Output | ov.ConstOutput) and key.get_node().get_type_name() == "Result":
            return False, find_port(self.model_outputs, key, "output")
        position, inputs = (
            find_port([*self.model_inputs, *self.model_outputs], key, "tensor"),
            self.model_inputs,
        )
        return (True, position) if position < len(inputs) else (False, position - len(inputs))

    def _checked(self, inputs: Any, share: bool) -> dict[int, ov.Tensor | np.ndarray]:
        """The inputs by position, from any of the forms that `infer` takes."""
        if isinstance(inputs, list | tuple) and (len(self.model_inputs) > 1 or _holds_tensors(inputs)):
            inputs = dict(enumerate(inputs))
        elif not isinstance(inputs, Mapping):
            inputs = {} if inputs is None else {None: inputs}
        checked = {}
        for key, value in inputs.items():
            position = find_port(self.model_inputs, key, "input")
            array = self._array(position, value, copy=not share and not isinstance(value, ov.Tensor))
            checked[position] = value if isinstance(value, ov.Tensor) else array
        return checked

    def _array(self, position: int, value: Any, copy: bool = False) -> np.ndarray:
        if position in self._compiled.opaque_inputs:
            return np.broadcast_to(np.float32(0), tuple(getattr(value, "shape", ())))
        port = self.model_inputs[position]
        array = as_array(port_name(port), value, port.get_element_type(), copy)
        check_shape(port_name(port), array.shape, port.get_partial_shape())
        return array

    def _begin(self, inputs: Any, share: bool) -> tuple[dict[int, Any], list[np.ndarray]]:
        """Check the inputs, and mark the request busy."""
        given, arrays = self._checked(inputs, share), []
        for position, port in enumerate(self.model_inputs):
            value = given.get(position, self._inputs.get(position))
            if value is None and position not in self._compiled.optional_inputs:
                raise InputError(f"the input {port_name(port)} has no value")
            arrays.append(self._array(position, value) if isinstance(value, ov.Tensor) else np.asarray(value))
        if not self._busy.acquire(blocking=False):
            raise InputError("the infer request is busy: wait for it first")
        return given, arrays

    def _run(self, given: dict[int, Any], arrays: list[np.ndarray]) -> None:
        try:
            start, timings = time.perf_counter(), Timings()
            with self._compiled.lock:
                outputs = self._session.run(arrays, timings if self._compiled.config.profiling else None)
            self._inputs |= given
            self._timings, self.latency = timings, 1000 * (time.perf_counter() - start)
            self._outputs = [
                output.astype(NUMPY_TYPES[port.get_element_type().get_type_name()], copy=False)
                for output, port in zip(outputs, self.model_outputs, strict=True)
            ]
            for position, tensor in self._output_tensors.items():
                _fill(tensor, self._outputs[position], port_name(self.model_outputs[position]))
        finally:
            self._busy.release()

    def _wait(self, deadline: float | None) -> bool:
        while (pending := self._pending) and threading.current_thread() is not self._worker_thread:
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
            if not concurrent.futures.wait([pending], timeout).done:
                return False
            if self._pending is pending:  # otherwise the callback has started another run
                self._pending = None
            pending.result()
        return True


def _holds_tensors(items: list | tuple) -> bool:
    return len(items) == 1 and isinstance(items[0], np.ndarray | ov.Tensor)


def _blank(element: ov.Type, shape: ov.PartialShape) -> ov.Tensor:
    sizes = [dim.get_min_length() for dim in shape] if shape.rank.is_static else [0]
    return _owned(np.zeros(sizes, NUMPY_TYPES.get(element.get_type_name(), np.float32)))


def _owned(array: np.ndarray) -> ov.Tensor:
    """A copy in memory of OpenVINO's, which can therefore change its shape."""
    return (
        tensor_of(array)
        if array.dtype == NUMPY_TYPES["bf16"]
        else ov.Tensor(np.require(array, None, ["C", "W"]))
    )


def _fill(tensor: ov.Tensor, array: np.ndarray, name: str) -> None:
    try:
        tensor.shape = array.shape
    except RuntimeError as error:
        raise InputError(
            f"the tensor that was set for {name} is too small for {list(array.shape)}"
        ) from error
    array_of(tensor)[...] = array
