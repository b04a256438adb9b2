"""A model on a device, with the way that it runs: what all of its infer requests share."""

import threading

import openvino as ov
from openvino.op.util import VariableInfo

from pagedcl import transformations
from pagedcl.api.block_session import BlockModel, is_cache
from pagedcl.api.dense_session import DenseModel
from pagedcl.api.stateful_session import StatefulModel
from pagedcl.cl_kernels.device import Device
from pagedcl.config import Config
from pagedcl.errors import ModelError
from pagedcl.runtime.executable import Executable
from pagedcl.transformations.adopt_paged import PAGED_TYPES, detach_scores
from pagedcl.transformations.evaluate import NUMPY_TYPES
from pagedcl.transformations.graph import port_name


class LoadedModel:
    def __init__(self, model: ov.Model, device: Device, config: Config) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.runtime = _choose_runtime(model, device, config)
        self.executable = self.runtime.executable
        self.inputs = [_stand_in(port) for port in model.inputs]
        self.outputs = [_stand_in(port) for port in model.outputs]
        self.name = model.get_friendly_name()
        self.variables = _variables_of(model)
        self.optional_inputs: set[int] = set()
        self.opaque_inputs: set[int] = set()
        if isinstance(self.runtime, BlockModel):
            self.optional_inputs = set(range(len(self.inputs))) - set(self.runtime.positions.values())
            self.opaque_inputs = {*self.runtime.caches.values(), *self.runtime.states}
        for position, port in enumerate([*self.inputs, *self.outputs]):
            element = port.get_element_type().get_type_name()
            if element not in NUMPY_TYPES and position not in self.opaque_inputs:
                raise ModelError(f"{port_name(port)!r} has the type {element}, which is not supported")


def _choose_runtime(
    model: ov.Model, device: Device, config: Config
) -> DenseModel | StatefulModel | BlockModel:
    if any(map(is_cache, model.inputs)) and any(op.get_type_name() in PAGED_TYPES for op in model.get_ops()):
        without_scores, scores = detach_scores(model)
        rewrite = transformations.page_attention(without_scores)
        return BlockModel(model, Executable(rewrite.model, device, config), rewrite.context_limit, scores)
    if config.paged_attention and model.get_variables():
        rewrite = transformations.page_attention(model, padded_batches=True)
        if rewrite.paged and len(rewrite.outputs) == len(model.outputs):  # no output is the cache itself
            return StatefulModel(model, rewrite, device, config)
    return DenseModel(Executable(model.clone(), device, config))


def _variables_of(model: ov.Model) -> dict[str, VariableInfo]:
    """One that declares no type has that of its initial value."""
    variables = {each.get_info().variable_id: each.get_info() for each in model.get_variables()}
    if any(info.data_type.is_dynamic() for info in variables.values()):
        for op in model.get_ops():
            if op.get_type_name() == "ReadValue" and op.get_input_size():
                variables[op.get_variable_id()].data_type = op.get_input_element_type(0)
    return variables


def _stand_in(port: ov.Output) -> ov.Output:
    """A port like this one, which neither holds the model in memory nor changes with it."""
    node = ov.op.Parameter(port.get_element_type(), port.get_partial_shape())
    node.output(0).get_tensor().set_names(port.get_names())
    if port.get_node().get_type_name() == "Result":
        node = ov.op.Result(node.output(0))
    node.layout = port.get_node().layout
    node.set_friendly_name(port.get_node().get_friendly_name())
    return node.output(0)
