"""The counterpart of ov.CompiledModel."""

import threading
from functools import cached_property
from typing import Any, NoReturn

import openvino as ov

from pagedcl import transformations
from pagedcl.api.block_session import BlockModel, is_cache
from pagedcl.api.dense_session import DenseModel
from pagedcl.api.infer_request import InferRequest
from pagedcl.api.ports import Results, find_port
from pagedcl.api.stateful_session import StatefulModel
from pagedcl.api.variable_state import VariableState
from pagedcl.cl_kernels.device import Device
from pagedcl.config import Config, look_up_property
from pagedcl.errors import InputError, ModelError
from pagedcl.runtime.executable import Executable
from pagedcl.transformations.adopt_paged import PAGED_TYPES
from pagedcl.transformations.evaluate import NUMPY_TYPES
from pagedcl.transformations.graph import port_name
from pagedcl.transformations.lifetime import own_ops


class CompiledModel:
    """Its requests may be used from different threads. They take turns on the device."""

    def __init__(self, model: ov.Model, device: Device, config: Config) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.runtime = _choose_runtime(model, device, config)
        self.executable = self.runtime.executable
        self.inputs = [_stand_in(port) for port in model.inputs]
        self.outputs = [_stand_in(port) for port in model.outputs]
        self._name = model.get_friendly_name()
        self.variables = {each.get_info().variable_id: each.get_info() for each in model.get_variables()}
        self.optional_inputs: set[int] = set()
        self.opaque_inputs: set[int] = set()
        if isinstance(self.runtime, BlockModel):
            self.optional_inputs = set(range(len(self.inputs))) - set(self.runtime.positions.values())
            self.opaque_inputs = set(self.runtime.caches.values())
        for position, port in enumerate([*self.inputs, *self.outputs]):
            element = port.get_element_type().get_type_name()
            if element not in NUMPY_TYPES and position not in self.opaque_inputs:
                raise ModelError(f"{port_name(port)!r} has the type {element}, which is not supported")

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(port_name, ports)) for ports in (self.inputs, self.outputs))
        return f"<CompiledModel on {self.executable.device.id}: ({inputs}) -> ({outputs})>"

    def __call__(
        self, inputs: Any = None, share_inputs: bool = True, share_outputs: bool = False, **options: Any
    ) -> Results:
        """Infer with a request that the model keeps for this, state included."""
        with self.lock:
            return self._own_request.infer(inputs, share_inputs, share_outputs, **options)

    def create_infer_request(self) -> InferRequest:
        return InferRequest(self)

    def infer_new_request(self, inputs: Any = None) -> Results:
        return self.create_infer_request().infer(inputs)

    def query_state(self) -> list[VariableState]:
        return self._own_request.query_state()

    def reset_state(self) -> None:
        self._own_request.reset_state()

    def input(self, index: Any = None, *, tensor_name: str | None = None) -> ov.Output:
        return self.inputs[find_port(self.inputs, tensor_name or index, "input")]

    def output(self, index: Any = None, *, tensor_name: str | None = None) -> ov.Output:
        return self.outputs[find_port(self.outputs, tensor_name or index, "output")]

    def get_runtime_model(self) -> ov.Model:
        """A copy of the model that runs, after the rewrite and the fusions."""
        return own_ops(self.executable.model.clone())

    def get_property(self, property: Any) -> Any:
        device = self.executable.device
        values = self.config.properties(device) | {
            "NETWORK_NAME": self._name,
            "EXECUTION_DEVICES": [device.id],
            "OPTIMAL_NUMBER_OF_INFER_REQUESTS": 1,
            "LOADED_FROM_CACHE": False,
        }
        return look_up_property(values, property, writable=())

    def set_property(self, properties: Any) -> NoReturn:
        raise InputError(f"the settings of a compiled model are fixed; pass {properties!r} to compile_model")

    def export_model(self, *arguments: Any) -> NoReturn:
        raise ModelError("a model compiled for OCL cannot be exported; its kernels are cached in CACHE_DIR")

    def release_memory(self) -> None:
        """Free the intermediate buffers, and the KV cache if no request holds any of it."""
        with self.lock:
            self.runtime.release_memory()

    @cached_property
    def _own_request(self) -> InferRequest:
        return InferRequest(self)


def _choose_runtime(
    model: ov.Model, device: Device, config: Config
) -> DenseModel | StatefulModel | BlockModel:
    if any(map(is_cache, model.inputs)) and any(op.get_type_name() in PAGED_TYPES for op in model.get_ops()):
        rewrite = transformations.page_attention(model)
        return BlockModel(model, Executable(rewrite.model, device, config), rewrite.context_limit)
    if not config.paged_attention or not model.get_variables():
        return DenseModel(Executable(model.clone(), device, config))
    rewrite = transformations.page_attention(model)
    if rewrite.paged and len(rewrite.outputs) == len(model.outputs):  # no output is the cache itself
        return StatefulModel(model, rewrite, Executable(rewrite.model, device, config))
    return DenseModel(Executable(model.clone(), device, config))


def _stand_in(port: ov.Output) -> ov.Output:
    """A port like this one, which neither holds the model in memory nor changes with it."""
    node = ov.op.Parameter(port.get_element_type(), port.get_partial_shape())
    node.output(0).get_tensor().set_names(port.get_names())
    if port.get_node().get_type_name() == "Result":
        node = ov.op.Result(node.output(0))
    node.set_friendly_name(port.get_node().get_friendly_name())
    return node.output(0)
