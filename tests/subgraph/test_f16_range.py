"""Models whose values lie far outside f16's range, run in f16 beside the CPU plugin in f32."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from pagedcl.cl_kernels.checks.reference import TOLERANCE
from pagedcl.cl_kernels.linear.intel.tiling import strip_lanes
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.loading import load_model
from tests.exports import VOCABULARY, model_path
from tests.models.folders import config_of, tensors_of, write_checkpoint
from tests.oracle import conversation, decoder_inputs, on_cpu, on_device, relative_error

HIDDEN, INNER, GROUP, CHANNEL = 64, 128, 32, 5
ROWS = (1, 9, 2000) if pagedcl.get_device().caps.is_gpu else (1, 9)  # GEMV, GEMM and Hopper's GEMM
ACTIVATIONS = {
    "gated": lambda gate, up: ops.swish(gate) * up,
    "gated, not fused": lambda gate, up: ops.mish(gate) * up,
    "gelu": lambda gate, up: ops.gelu(up, "erf"),
    "squared relu": lambda gate, up: ops.relu(up) * ops.relu(up),
}


def random_weights():
    rng = np.random.default_rng(0)
    shapes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    weights = {name: rng.normal(0, shape[1] ** -0.5, shape) for name, shape in shapes.items()}
    return weights | {"norm": rng.uniform(0.5, 2, HIDDEN)}


def stored(matrix, kind):
    if kind == "f32":
        return ops.constant(matrix.astype(np.float32))
    groups = matrix.reshape(len(matrix), -1, GROUP)
    scales = (np.abs(groups).max(axis=-1, keepdims=True) / 7).astype(np.float32)
    codes = np.rint(groups / scales).astype(int) + 8
    codes = ov.op.Constant(ov.Type.u4, ov.Shape(codes.shape), codes.ravel().tolist())
    return ops.reshape(
        ops.multiply(ops.subtract(ops.convert(codes, "f32"), np.float32(8)), scales),
        np.array(matrix.shape),
        False,
    )


def mlp(weights, activation="gated", kind="f32", norm=True):
    x = y = ops.parameter([-1, HIDDEN], np.float32)
    if norm:
        variance = ops.reduce_mean(ops.power(x, np.float32(2)), [-1], keep_dims=True)
        inverse = ops.divide(np.float32(1), ops.sqrt(ops.add(variance, np.float32(1e-6))))
        y = ops.multiply(x * inverse, weights["norm"].astype(np.float32))
    gate, up = (ops.matmul(y, stored(weights[name], kind), False, True) for name in ("gate", "up"))
    down = ops.matmul(ACTIVATIONS[activation](gate, up), stored(weights["down"], kind), False, True)
    return ov.Model([down], [x])


def assert_right(model, magnitude=1.0):
    """Each row has a magnitude of its own, down to a thousandth of this one."""
    rng, ours, reference = np.random.default_rng(1), on_device(model, "f16"), on_cpu(model)
    for rows in ROWS:
        x = rng.standard_normal((rows, HIDDEN)) * magnitude * np.geomspace(1, 1e-3, rows)[:, None]
        x = x.astype(np.float32)
        assert relative_error(ours(x)[0], reference(x)[0]) < TOLERANCE["f16"]


@pytest.mark.parametrize("kind", ["f32", "u4"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("product", [2e5, 1e8])
def test_one_large_channel_leaves_the_others_their_share(product, activation, kind):
    weights = random_weights()
    weights["gate"][CHANNEL] *= product**0.5
    weights["up"][CHANNEL] *= product if activation == "gelu" else product**0.5
    weights["down"][:, CHANNEL] /= product  # in 4 bits that is the zero point itself
    assert_right(mlp(weights, activation, kind))


@pytest.mark.parametrize("kind", ["f32", "u4"])
@pytest.mark.parametrize("factor", [1e-9, 1e9])
@pytest.mark.parametrize("name", ["norm", "gate", "up", "down"])
def test_a_whole_weight_may_be_large_or_tiny(name, factor, kind):
    weights = random_weights()
    weights[name] *= factor
    assert_right(mlp(weights, kind=kind))


@pytest.mark.parametrize("kind", ["f32", "u4"])
@pytest.mark.parametrize(("norm", "magnitude"), [(False, 1e-7), (False, 1e7), (True, 1e-3), (True, 1e7)])
def test_the_residual_stream_may_be_large_or_tiny(norm, magnitude, kind):
    assert_right(mlp(random_weights(), kind=kind, norm=norm), magnitude)


@pytest.mark.parametrize(("large", "small"), [("norm", ["gate", "up"]), ("up", ["down"])])
def test_channels_too_far_apart_for_f16_are_multiplied_in_f32(large, small):
    weights = random_weights()
    weights[large][CHANNEL] *= 1e13
    for name in small:
        weights[name][:, CHANNEL] /= 1e13
    assert_right(mlp(weights))


@pytest.mark.parametrize("kind", ["f32", "u4"])
def test_a_row_that_reaches_the_proved_bound_fits(kind):
    weights = random_weights()
    weights["up"] = weights["gate"] = weights["gate"] * 100
    model = mlp(weights, kind=kind)
    x = (weights["gate"] * weights["norm"]).astype(np.float32)
    assert relative_error(on_device(model, "f16")(x)[0], on_cpu(model)(x)[0]) < TOLERANCE["f16"]


def test_a_proved_bound_spares_the_second_product_a_pass_over_its_rows(device):
    weights = random_weights()
    weights["up"][CHANNEL] *= 50_000
    request = on_device(mlp(weights), "f16", PERF_COUNT=True).create_infer_request()
    request.infer(np.ones((9, HIDDEN), np.float32))
    always_prepares = strip_lanes(device, PieceFormat("f16", "f16")) and not device.backend.reads_2d(
        device.caps
    )
    passes = " ".join(each.exec_type for each in request.profiling_info).count("prepare_rows")
    assert passes == 1 + bool(always_prepares)


def llama_with(folder, change):
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors_of("llama").items()}
    change(lambda name: tensors[f"model.layers.0.{name}.weight"])
    return write_checkpoint(folder, config_of("llama"), tensors)


@pytest.mark.parametrize("gain", [1e3, 3e4])
def test_a_llama_with_a_large_gated_product(tmp_path, gain):
    def change(weight):
        weight("mlp.gate_proj")[CHANNEL] *= gain
        weight("mlp.up_proj")[CHANNEL] *= gain

    source = load_model(llama_with(tmp_path, change))
    ours, reference = on_device(source.graph, "f16"), on_cpu(source.graph)
    logits = [conversation(each.create_infer_request(), VOCABULARY) for each in (ours, reference)]
    assert relative_error(*logits) < TOLERANCE["f16"]

    prompt = list(range(3, 20))
    llm = pagedcl.LLM(tmp_path, config={"INFERENCE_PRECISION_HINT": "f16"}, num_blocks=8)
    ids = prompt + llm.generate([prompt], 6, temperature=0, ignore_eos=True)[0].token_ids
    request = reference.create_infer_request()
    exact = request.infer(decoder_inputs(request, [ids], [[1] * len(ids)]))[0][0, len(prompt) - 1 : -1]
    assert exact.argmax(axis=-1).tolist() == ids[len(prompt) :]


@pytest.mark.parametrize("kv_dtype", ["f16", "i8"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_key_beyond_f16_is_not_taken_for_a_masked_one(sign, kv_dtype):
    """Without RoPE, such a key has the score -inf beside every query of the other sign."""
    model = ov.Core().read_model(model_path("gpt2"))
    for node in model.get_ops():
        if node.get_type_name() == "Add" and "h.0.attn.c_attn" in node.get_friendly_name():
            bias = np.zeros((3, node.get_output_partial_shape(0)[-1].get_length() // 3), np.float32)
            bias[:2, CHANNEL] = -3 * sign, 1e5 * sign
            node.input(0).replace_source_output(ops.constant(bias.reshape(1, -1)).output(0))
    request = on_device(model, "f16", KV_CACHE_PRECISION=kv_dtype).create_infer_request()
    with pytest.raises(pagedcl.ModelError, match="not finite"):
        request.infer(decoder_inputs(request, [range(9)], [[1] * 9]))
