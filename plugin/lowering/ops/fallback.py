"""Running a node that has no lowering on OpenVINO's CPU plugin."""

from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from pagedcl.cl_kernels.device import Device
from pagedcl.errors import InputError, ModelError
from pagedcl.lowering import host
from pagedcl.lowering.nodes import LoweringRule, Node
from pagedcl.lowering.tensors import Tensor
from pagedcl.lowering.trace import Trace
from pagedcl.transformations.evaluate import NUMPY_TYPES

_TRUNCATES = "the CPU plugin computes integers in i32, which cannot hold"


@cache
def _core() -> ov.Core:
    return ov.Core()


def _beyond_i32(array: np.ndarray) -> list[int]:
    if array.dtype not in (np.uint32, np.int64, np.uint64):
        return []
    return array[array.astype(np.int32) != array].tolist()


def _compile_alone(node: Node, device: Device, precision: str) -> ov.CompiledModel:
    """The node as a model of its own, whose inputs are those of the node that are not constants."""
    if unknown := [value.dtype for value in node.outputs if value.dtype not in NUMPY_TYPES]:
        raise ModelError(
            f"{node.type} {node.name!r} has an output of type {unknown[0]}, which is not supported"
        )
    for array in (value.known.array for value in node.inputs if value.known):
        # The CPU plugin keeps the meaning of a constant that is the limit of i64, such as "to the end".
        if beyond := [each for each in _beyond_i32(array) if abs(each) < np.iinfo(np.int64).max]:
            raise ModelError(
                f"{node.type} {node.name!r} has no OpenCL lowering, and {_TRUNCATES} {beyond[0]}"
            )
    sources, parameters = node.op.input_values(), []
    for port, source, value in zip(node.op.inputs(), sources, node.inputs, strict=True):
        if value.known:
            stand_in = ov.op.Constant(value.known.value, shared_memory=True)
        else:
            parameters.append(
                stand_in := opset.parameter(source.get_partial_shape(), source.get_element_type())
            )
        port.replace_source_output(stand_in.output(0))
    try:
        model = ov.Model([opset.result(port) for port in node.op.outputs()], parameters)
        return _core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    except RuntimeError as error:
        raise ModelError(
            f"neither OpenCL nor the CPU plugin can run {node.type} {node.name!r}: {error}"
        ) from error
    finally:
        node.op.set_arguments(sources)


def _run_on_cpu(trace: Trace, node: Node, *inputs: Tensor) -> list[Tensor]:
    trace.replayable = False  # the op may be random, even if the host knows all its inputs
    request = node.prepared.create_infer_request()
    varying = [tensor for tensor, value in zip(inputs, node.inputs, strict=True) if not value.known]
    fetched = [trace.fetch(tensor) for tensor in varying]
    for each in fetched:
        if beyond := _beyond_i32(each.array):
            raise InputError(f"it has no OpenCL lowering, and {_TRUNCATES} {beyond[0]}")
    try:
        request.infer([each.value for each in fetched])
    except RuntimeError as error:
        raise InputError(str(error).strip()) from error
    return [
        host.known(tensor, value) for tensor, value in zip(request.output_tensors, node.outputs, strict=True)
    ]


FALLBACK = LoweringRule(_run_on_cpu, prepare=_compile_alone)
