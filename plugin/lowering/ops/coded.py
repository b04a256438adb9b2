"""Converting constants of the 4- and 8-bit float types, by looking each code up in a table."""

import numpy as np
import openvino as ov

from pagedcl.cl_kernels.device import Device
from pagedcl.errors import ModelError
from pagedcl.lowering import host
from pagedcl.lowering.elements import CODED, is_float
from pagedcl.lowering.kernel import Code, Index, Kernel
from pagedcl.lowering.nodes import LoweringRule, Node
from pagedcl.lowering.tensors import Computed, Known, Tensor, View
from pagedcl.lowering.trace import Trace


def _converts_coded_constant(op: ov.Node) -> bool:
    return (
        op.get_type_name() == "Convert"
        and op.get_input_element_type(0).get_type_name() in CODED
        and op.input_value(0).get_node().get_type_name() == "Constant"
        and is_float(op.get_element_type().get_type_name())
    )


def _value_of_each_code(node: Node, device: Device, precision: str) -> Known:
    element = node.op.get_input_element_type(0)
    codes = np.arange(2**element.bitwidth, dtype=np.uint8)
    tensor = ov.Tensor(element, codes.shape)
    tensor.data.view(np.uint8)[:] = codes if element.bitwidth == 8 else codes[::2] | codes[1::2] << 4
    tables = host.evaluate(node, [Known(tensor, codes.shape, constant=True)])
    if tables is None:
        raise ModelError(f"OpenVINO cannot evaluate Convert {node.name!r}")
    return tables[0]


def _decode(trace: Trace, node: Node, constant: View) -> Tensor:
    codes = View(constant.storage, constant.shape, "u8", constant=True)

    def read(kernel: Kernel, index: Index) -> Code:
        return kernel.read(node.prepared, [kernel.read(codes, index)])

    return Computed(codes.shape, node.dtype, read, codes, node.prepared)


DECODE = LoweringRule(_decode, accepts=_converts_coded_constant, prepare=_value_of_each_code)
