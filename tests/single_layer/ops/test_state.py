"""ReadValue and Assign keep a value of any type, bit for bit, from one run to the next."""

import numpy as np
import openvino as ov
import pytest

from pagedcl.lowering.elements import tensor_of
from tests.oracle import on_device
from tests.single_layer.ops.harness import ELEMENTS, Draw, Op, assert_same, parameters_for

READ_VALUE = Op("ReadValue-6", np.copy)
CHECKED = [READ_VALUE, *(Op(name, np.copy) for name in ("Assign-6", "ReadValue-3", "Assign-3"))]


def delay(version, like):
    """A model that answers with the input of the run before, and at first with its own."""
    [x] = parameters_for(READ_VALUE, [like])
    if version == 3:
        earlier = ov.opset3.read_value(x, "last")
        keep = ov.opset3.assign(ov.opset3.select(np.array(True), x, earlier), "last")
    else:
        earlier = ov.opset6.read_value(x, "last", x.get_element_type(), x.get_partial_shape())
        keep = ov.opset6.assign(x, "last")
    return ov.Model([ov.opset6.result(earlier)], [keep], [x])


@pytest.mark.parametrize(("version", "element"), [(3, "f32"), *((6, element) for element in ELEMENTS)])
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_variable_holds_what_was_assigned(precision, version, element):
    draw = Draw("state", element, extreme=True)
    values = [draw.values(size) for size in ((9, 3, 0, 20, 1, 5) if version == 6 else (9, 9, 9))]
    request = on_device(delay(version, values[0]), precision).create_infer_request()
    for given, expected in zip(values, [values[0], *values], strict=False):
        assert_same(READ_VALUE, request.infer([tensor_of(given)])[0], expected, given, "on the device")


def test_f16_precision_does_not_round_a_running_total_that_a_product_reads():
    x = ov.opset6.parameter([1, 16], np.float32)
    total = ov.opset6.read_value(np.full((1, 16), 2048, np.float32), "total", "f32", [1, 16]) + x
    product = ov.opset6.matmul(total, np.eye(16, dtype=np.float32), False, False)
    model = ov.Model([ov.opset6.result(product)], [ov.opset6.assign(total, "total")], [x])
    request = on_device(model, "f16").create_infer_request()
    for _ in range(8):
        request.infer([np.full((1, 16), 0.5, np.float32)])
    assert request.query_state()[0].state.data.tolist() == [[2052] * 16]
