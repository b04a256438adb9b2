"""Ridding a model of f16, for which OpenVINO's GPU plugin has no kernels unless the GPU has cl_khr_fp16."""

import numpy as np
import openvino as ov

from pagedcl.transformations.graph import convert, replace


def widen_f16(model: ov.Model) -> None:
    """Makes f16 weights and scales f32, in place. A model that takes or gives f16 stays as it is."""
    nodes = model.get_ordered_ops()
    sources = [node for node in nodes if _has_f16(node.outputs()) and not _has_f16(node.input_values())]
    kinds = {node.get_type_name() for node in sources}
    if not kinds or kinds - {"Constant", "Convert"} or _has_f16(model.outputs):
        return
    for node in sources:
        if node.get_type_name() == "Constant":
            replace(node.output(0), ov.op.Constant(node.data.astype(np.float32)).output(0))
        else:
            replace(node.output(0), convert(node.input_value(0), ov.Type.f32))
    model.validate_nodes_and_infer_types()
    for node in nodes:
        if node.get_type_name() == "Convert" and node.get_input_element_type(0) == node.get_element_type():
            replace(node.output(0), node.input_value(0))


def _has_f16(values: list) -> bool:
    return any(value.get_element_type() == ov.Type.f16 for value in values)
