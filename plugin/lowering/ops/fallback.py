"""Running a node that has no lowering on OpenVINO's CPU plugin."""

from functools import cache

import openvino as ov
import openvino.opset13 as opset

from pagedcl.cl_kernels.device import Device
from pagedcl.errors import InputError, ModelError
from pagedcl.lowering import host
from pagedcl.lowering.nodes import LoweringRule, Node
from pagedcl.lowering.tensors import Tensor
from pagedcl.lowering.trace import Trace
from pagedcl.transformations.evaluate import NUMPY_TYPES


@cache
def _core() -> ov.Core:
    return ov.Core()


def _compile_alone(node: Node, device: Device, precision: str) -> ov.CompiledModel:
    """The node as a model of its own, whose inputs are those of the node that are not constants."""
    if unknown := [value.dtype for value in node.outputs if value.dtype not in NUMPY_TYPES]:
        raise ModelError(
            f"{node.type} {node.name!r} has an output of type {unknown[0]}, which is not supported"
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
    tensors = [trace.fetch(tensor).value for tensor in varying]
    try:
        request.infer(tensors)
    except RuntimeError as error:
        raise InputError(str(error).strip()) from error
    return [
        host.known(tensor, value) for tensor, value in zip(request.output_tensors, node.outputs, strict=True)
    ]


FALLBACK = LoweringRule(_run_on_cpu, prepare=_compile_alone)
