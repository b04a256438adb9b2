"""One small model in each of NNCF's modes (see make_formats.py), and products that miss the tuned kernels."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pagedcl.transformations import describe_weight
from tests.exports import unpack
from tests.oracle import kinds, on_cpu, on_device, relative_error
from tests.subgraph.graphs import f32, i64

MODES = (
    "int8_sym", "int8_asym", "int4_sym", "int4_asym", "int3_sym", "int2_sym", "nf4", "fp4", "mxfp4", "nvfp4",
    "fp8_e4m3", "mxfp8_e4m3", "cb4", "codebook", "codebook_of_bytes", "adaptive_codebook",
)  # fmt: skip
IDS = np.array([[0, 1, 2], [3, 2, 1]])


def read(mode):
    return ov.Core().read_model(unpack("formats/nncf") / f"{mode}.xml")


@pytest.mark.parametrize("mode", MODES)
def test_each_weight_is_described_as_the_cpu_plugin_decompresses_it(mode):
    model = read(mode)
    products = {op.get_friendly_name(): op for op in model.get_ops() if op.get_type_name() == "MatMul"}
    assert len(products) == 4
    for name, product in products.items():
        value, transposed = product.input_value(1), "columns" in name
        weight = describe_weight(value, transposed, stacked="stack" in name)
        assert weight.code_type or (mode == "adaptive_codebook" and name != "rows")
        exact = on_cpu(ov.Model([value], []))([])[0]
        assert relative_error(weight.floats(), exact.swapaxes(-1, -2) if transposed else exact) < 1e-3


@pytest.mark.parametrize("mode", ["int3_sym", "nf4", "nvfp4", "mxfp8_e4m3", "codebook"])
def test_a_model_gives_the_cpu_plugins_results(mode):
    ours = on_device(read(mode), "f16")
    assert kinds(ours.executable.model)["Linear"] >= 1
    for result, exact in zip(ours(IDS).values(), on_cpu(read(mode))(IDS).values(), strict=True):
        assert relative_error(result, exact) < 1e-2


def product_with(weight):
    x = ops.parameter([-1, 512], np.float32)
    return ov.Model([ops.matmul(x, weight, False, True, name="big")], [x])


def test_a_large_product_on_generated_kernels_is_named():
    scaled_by_input = ops.multiply(ops.convert(np.ones((512, 512), np.int8), "f32"), f32(np.ones((1, 512))))
    with pytest.warns(UserWarning, match="MatMul 'big' will be slow"):
        on_device(product_with(scaled_by_input))


def test_large_codes_that_become_floats_are_named():
    in_eights = ops.multiply(ops.convert(np.ones((512, 64, 8), np.int8), "f32"), f32(np.ones((512, 64, 1))))
    with pytest.warns(UserWarning, match="'big' are kept as floats"):
        on_device(product_with(ops.reshape(in_eights, i64([512, 512]), False)))
