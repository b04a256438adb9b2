"""The counterpart of ov.InferRequest."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.api.loaded_model import LoadedModel
from pagedcl.api.ports import (
    Results,
    as_array,
    blank_tensor,
    check_shape,
    find_port,
    memory_of,
    owned_tensor,
    resize_tensor,
)
from pagedcl.api.profiling import ProfilingInfo, profile
from pagedcl.api.runs import Runs
from pagedcl.api.session import Session
from pagedcl.api.variable_state import VariableState
from pagedcl.errors import InputError
from pagedcl.runtime.executable import Timings
from pagedcl.transformations.evaluate import NUMPY_TYPES, stored_data
from pagedcl.transformations.graph import port_name


class InferRequest:
    """Tensors, state and at most one run in progress. Inputs keep their values from run to run."""

    __class__ = property(lambda self: ov.InferRequest)  # for `isinstance`

    def __init__(self, compiled: LoadedModel) -> None:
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
        self._runs = Runs()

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
            self._run(given, arrays)
            if self._callback:
                self._callback(self.userdata)

        self._runs.submit(run)

    def wait(self) -> None:
        self._runs.wait()

    def wait_for(self, timeout: int) -> bool:
        """Whether the run ended within this many milliseconds."""
        return self._runs.wait(timeout / 1000)

    def cancel(self) -> None:
        """Drop a run that has not begun. One that has begun runs to its end."""
        self._runs.cancel()

    def set_callback(self, callback: Callable[[Any], None], userdata: Any = None) -> None:
        self._callback, self.userdata = callback, userdata

    def get_compiled_model(self) -> LoadedModel:
        return self._compiled

    def query_state(self) -> list[VariableState]:
        return [VariableState(info, self._idle_session) for info in self._compiled.variables.values()]

    def reset_state(self) -> None:
        with self._idle_session() as session:
            session.reset()

    @property
    def results(self) -> Results:
        outputs = self._outputs or [stored_data(tensor) for tensor in self.output_tensors]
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
        if value is None:
            self._inputs[position] = blank_tensor(port.get_element_type(), port.get_partial_shape())
        elif not isinstance(value, ov.Tensor):
            self._inputs[position] = owned_tensor(value)
        return self._inputs[position]

    def get_output_tensor(self, index: Any = None) -> ov.Tensor:
        position = find_port(self.model_outputs, index, "output")
        self._runs.require_idle()
        if position not in self._output_tensors:
            port = self.model_outputs[position]
            blank = blank_tensor(port.get_element_type(), port.get_partial_shape())
            self._output_tensors[position] = owned_tensor(self._outputs[position]) if self._outputs else blank
        return self._output_tensors[position]

    def get_tensor(self, name: Any = None, *, port: Any = None) -> ov.Tensor:
        is_input, position = self._find(port or name)
        return self.get_input_tensor(position) if is_input else self.get_output_tensor(position)

    def set_input_tensor(self, index: Any = None, tensor: Any = None) -> None:
        """Of a model with one input, the index may be left out."""
        self.set_input_tensors({None: index} if tensor is None else {index: tensor})

    def set_output_tensor(self, index: Any = None, tensor: Any = None) -> None:
        self.set_output_tensors({None: index} if tensor is None else {index: tensor})

    def set_input_tensors(self, inputs: Mapping[Any, ov.Tensor]) -> None:
        self._set(inputs, {})

    def set_output_tensors(self, outputs: Mapping[Any, ov.Tensor]) -> None:
        self._set({}, outputs)

    def set_tensor(self, name: Any = None, tensor: Any = None, *, port: Any = None) -> None:
        self.set_tensors({port or name: tensor})

    def set_tensors(self, inputs: Mapping[Any, ov.Tensor]) -> None:
        """Outputs may be among them."""
        of_inputs: dict[int, ov.Tensor] = {}
        of_outputs: dict[int, ov.Tensor] = {}
        for key, tensor in inputs.items():
            is_input, position = self._find(key)
            (of_inputs if is_input else of_outputs)[position] = tensor
        self._set(of_inputs, of_outputs)

    def get_profiling_info(self) -> list[ProfilingInfo]:
        """Empty unless the model was compiled with PERF_COUNT."""
        if not self._compiled.config.profiling:
            return []
        return profile(self._compiled.executable.graph.nodes, self._timings, has_run=bool(self._outputs))

    profiling_info = property(get_profiling_info)

    @contextmanager
    def _idle_session(self) -> Iterator[Session]:
        with self._compiled.lock:
            self._runs.require_idle()
            yield self._session

    def _find(self, key: Any) -> tuple[bool, int]:
        """Whether the key names an input, and its position among the inputs or the outputs."""
        if isinstance(key, ov.Output | ov.ConstOutput) and key.get_node().get_type_name() == "Result":
            return False, find_port(self.model_outputs, key, "output")
        position = find_port([*self.model_inputs, *self.model_outputs], key, "tensor")
        inputs = len(self.model_inputs)
        return (True, position) if position < inputs else (False, position - inputs)

    def _set(self, inputs: Mapping[Any, ov.Tensor], outputs: Mapping[Any, ov.Tensor]) -> None:
        """Take all of these tensors, or none."""
        self._runs.require_idle()
        found = {find_port(self.model_outputs, key, "output"): tensor for key, tensor in outputs.items()}
        for position, tensor in found.items():
            port = self.model_outputs[position]
            if not isinstance(tensor, ov.Tensor) or tensor.element_type != port.get_element_type():
                raise InputError(f"{port_name(port)} needs a tensor of {port.element_type.get_type_name()}")
            check_shape(port_name(port), tensor.shape, port.get_partial_shape())
        self._inputs |= self._checked(inputs, share=True)
        self._output_tensors |= found

    def _checked(self, inputs: Any, share: bool) -> dict[int, ov.Tensor | np.ndarray]:
        """The inputs by position, from any of the forms that `infer` takes."""
        if isinstance(inputs, list | tuple) and (len(self.model_inputs) != 1 or _holds_tensors(inputs)):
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
            return memory_of(value)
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
        self._runs.begin()
        return given, arrays

    def _run(self, given: dict[int, Any], arrays: list[np.ndarray]) -> None:
        try:
            start, timings = time.perf_counter(), Timings()
            with self._compiled.lock:
                outputs = self._session.run(
                    arrays, timings if self._compiled.config.profiling else None, self._reserve
                )
            self._inputs |= given
            self._timings, self.latency = timings, 1000 * (time.perf_counter() - start)
            self._outputs = [
                output.astype(NUMPY_TYPES[port.get_element_type().get_type_name()], copy=False)
                for output, port in zip(outputs, self.model_outputs, strict=True)
            ]
            for position, tensor in self._output_tensors.items():
                output = self._outputs[position]
                resize_tensor(tensor, output.shape, port_name(self.model_outputs[position]))
                stored_data(tensor)[...] = output
        finally:
            self._runs.end()

    def _reserve(self, shapes: Sequence[Sequence[int]]) -> None:
        for position, tensor in self._output_tensors.items():
            resize_tensor(tensor, shapes[position], port_name(self.model_outputs[position]))


def _holds_tensors(items: list | tuple) -> bool:
    return len(items) == 1 and isinstance(items[0], np.ndarray | ov.Tensor)
