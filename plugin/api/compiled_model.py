"""The counterpart of ov.CompiledModel."""

import copy
from functools import cached_property
from typing import Any, NoReturn

import openvino as ov

from pagedcl.api.infer_request import InferRequest
from pagedcl.api.loaded_model import LoadedModel
from pagedcl.api.ports import Results, find_port
from pagedcl.api.variable_state import VariableState
from pagedcl.config import look_up_property
from pagedcl.errors import InputError, ModelError
from pagedcl.transformations.graph import port_name
from pagedcl.transformations.lifetime import own_ops


class CompiledModel(LoadedModel):
    """Its requests may be used from different threads. They take turns on the device."""

    __class__ = property(lambda self: ov.CompiledModel)  # for `isinstance`, which optimum-intel asks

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
            "NETWORK_NAME": self.name,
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
        # The copy shares everything. With `self`, a cycle would keep the weights until a garbage collection.
        return InferRequest(copy.copy(self))
