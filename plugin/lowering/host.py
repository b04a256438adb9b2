"""Evaluating nodes on the host, with OpenVINO's reference implementations."""

from collections.abc import Sequence

import openvino as ov

from pagedcl.lowering.lengths import Length
from pagedcl.lowering.nodes import Node, Value
from pagedcl.lowering.tensors import Known


def evaluate(node: Node, inputs: Sequence[Known]) -> list[Known] | None:
    """The node's outputs, or None if OpenVINO cannot compute them here."""
    results = [ov.Tensor(port.get_element_type(), [0]) for port in node.op.outputs()]
    try:
        if not node.op.evaluate(ov.TensorVector(results), ov.TensorVector([each.value for each in inputs])):
            return None
    except RuntimeError:
        return None
    constant = all(each.constant for each in inputs)
    return [known(result, value, constant) for result, value in zip(results, node.outputs, strict=True)]


def known(tensor: ov.Tensor, value: Value, constant: bool = False) -> Known:
    shape = list(tensor.shape)
    return Known(tensor, shape if constant else value.settle([Length(size) for size in shape]), constant)
