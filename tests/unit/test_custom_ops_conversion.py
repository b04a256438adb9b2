"""What to_custom_gpu_ops makes, and what it refuses. tests/subgraph/test_custom_ops.py runs the kernels."""

import re
import sys
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino._offline_transformations import compress_model_transformation
from openvino.passes import ConvertFP32ToFP16

import pagedcl
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.custom_ops import PagedRequest, register_gpu_ops
from pagedcl.custom_ops.target import ANY_GPU
from pagedcl.transformations import sdpa_to_paged_attention
from pagedcl.transformations.graph import new_input, run_passes
from tests.exports import model_path
from tests.oracle import kinds
from tests.subgraph.gpu_plugin import GpuPlugin
from tests.subgraph.graphs import stateful_attention

NAMES = ("query", "key", "value")
H100 = replace(ANY_GPU, name="H100", nvidia_arch=90, local_memory=227 << 10)


def sdpa_model(shape=(1, 2, 3, 16), element_type=ov.Type.f32):
    inputs = [new_input(name, element_type, shape) for name in NAMES]
    node = ops.scaled_dot_product_attention(*inputs)
    node.set_friendly_name("attention\n#error from a name")
    node.output(0).set_names({"out"})
    return ov.Model([node], inputs)


def test_the_interface_is_kept_and_the_argument_is_unchanged(tmp_path):
    model = sdpa_model((2, 3, 16), ov.Type.f16)
    converted, config = pagedcl.to_custom_gpu_ops(model, str(tmp_path / "new"))
    assert "ScaledDotProductAttention" in set(kinds(model)) - set(kinds(converted))
    for old, new in zip(model.inputs + model.outputs, converted.inputs + converted.outputs, strict=True):
        assert (new.names, new.shape, new.element_type) == (old.names, old.shape, old.element_type)
    assert config.keys() == {"CONFIG_FILE", "INFERENCE_PRECISION_HINT"}
    # A node's name goes into the source.
    assert not any("\n" in node.get_friendly_name() for node in converted.get_ops())


def test_a_paged_model_has_fixed_capacities(tmp_path):
    paged = sdpa_to_paged_attention(stateful_attention(sizes=(24, 8)))
    room = {"precision": "f32", "num_blocks": 5, "block_size": 32, "max_sequences": 3, "max_blocks": 9}
    model, config = pagedcl.to_custom_gpu_ops(paged, tmp_path, **room)
    assert {port.any_name: list(port.shape) for port in model.inputs if port.any_name not in NAMES} == {
        "past_lens": [3],
        "subsequence_begins": [4],
        "block_indices": [9],
        "block_indices_begins": [4],
        "key_cache.0": [6, 2, 32, 32],
        "value_cache.0": [6, 2, 32, 16],
    }
    assert paged.input("past_lens").partial_shape.is_dynamic
    assert config["CACHE_DIR"] == ""
    with pytest.raises(pagedcl.InputError, match="CACHE_DIR"):
        PagedRequest(model, config | {"CACHE_DIR": str(tmp_path)})
    with pytest.raises(pagedcl.InputError, match="step_sizes"):
        PagedRequest(model, config, step_sizes=[4, 0])
    with pytest.raises(pagedcl.ModelError, match="to_custom_gpu_ops"):
        PagedRequest(paged, config)
    with pytest.raises(pagedcl.CapacityError, match="in one buffer"):
        pagedcl.to_custom_gpu_ops(paged, tmp_path, num_blocks=2**26)


@pytest.mark.parametrize(
    ("caps", "options", "ports", "row_bytes"),
    [
        (TARGETS["xe2"], {}, "f16", 64),
        (TARGETS["xe2"], {"kv_precision": "i8"}, "f16", 32 + 4),
        (TARGETS["xe2"], {"precision": "f32"}, "f32", 128),
        (TARGETS["xe2"], {"precision": "f32", "kv_precision": "f16"}, "f32", 64),
        (H100, {}, "f32", 64),
    ],
)
def test_the_types_of_ports_and_caches(tmp_path, caps, options, ports, row_bytes):
    paged = sdpa_to_paged_attention(stateful_attention(sizes=(32, 32)))
    model, config = pagedcl.to_custom_gpu_ops(paged, tmp_path, device=DryRun(caps), **options)
    cache = model.input("key_cache.0")
    assert config["INFERENCE_PRECISION_HINT"] == cache.element_type.get_type_name() == ports
    assert cache.shape[3] * cache.element_type.size == row_bytes
    assert not any("wgmma.mma_async" in path.read_text() for path in tmp_path.iterdir())


def test_a_layer_with_biased_keys_keeps_an_f16_cache(tmp_path):
    model = ov.Core().read_model(model_path("qwen2"))
    product = next(
        node
        for node in model.get_ordered_ops()
        if re.search("0.self_attn.k_proj.*Add", node.get_friendly_name())
    )
    bias = np.zeros(product.get_input_shape(1), np.float32)
    bias[..., 3] = 150
    product.input(1).replace_source_output(ops.constant(bias).output(0))
    with pytest.warns(UserWarning, match="1 of the layers keep an f16 cache"):
        converted, _ = pagedcl.to_custom_gpu_ops(
            sdpa_to_paged_attention(model), tmp_path, precision="f16", kv_precision="i8"
        )
    caches = [converted.input(f"key_cache.{layer}") for layer in range(2)]
    assert [cache.shape[3] * cache.element_type.size for cache in caches] == [2 * 16, 16 + 4]


def test_a_plugin_that_runs_f32_ports_in_f16_is_refused(tmp_path):
    model, _ = pagedcl.to_custom_gpu_ops(sdpa_model(), tmp_path, precision="f32")
    with pytest.raises(pagedcl.ModelError, match="compile with INFERENCE_PRECISION_HINT f32"):
        run_passes(model, ConvertFP32ToFP16())


def test_with_f16_ports_angles_stay_f32(tmp_path):
    """OpenVINO's compression of constants honours the same mark as the plugin's change of precision."""
    positions, query = (
        new_input("positions", ov.Type.i64, [3, 1]),
        new_input("query", ov.Type.f32, [1, 3, 16]),
    )
    factors = [
        ops.constant(np.arange(n, n + 16, dtype="f"), name=name)
        for n, name in enumerate(("of angles", "of a cosine"))
    ]
    cosine = ops.cos(ops.multiply(ops.convert(positions, "f32"), factors[0]))
    rotated = ops.multiply(query, ops.multiply(cosine, factors[1]))
    model = ov.Model([ops.scaled_dot_product_attention(rotated, query, query)], [positions, query])
    converted, _ = pagedcl.to_custom_gpu_ops(model, tmp_path, device=DryRun(TARGETS["xe2"]))
    ov.save_model(converted, tmp_path / "saved.xml", compress_to_fp16=False)
    register_gpu_ops(core := ov.Core())
    for model in (converted, core.read_model(tmp_path / "saved.xml")):
        compress_model_transformation(model)
        kept = {node.get_friendly_name(): node.get_type_name() for node in model.get_ops()}
        assert (kept["of angles"], kept["of a cosine"]) == ("Constant", "Convert")


def test_a_model_with_state_is_warned_of_recompiling(tmp_path):
    with pytest.warns(UserWarning, match="page the model first"):
        assert "PagedclSdpaPrefill" in kinds(pagedcl.to_custom_gpu_ops(stateful_attention(), tmp_path)[0])


def test_lengths_that_disagree_at_run_time_are_refused(device, tmp_path):
    model, config = pagedcl.to_custom_gpu_ops(sdpa_model((1, 2, -1, 16)), tmp_path)
    inputs = {name: np.ones((1, 2, length, 16)) for name, length in zip(NAMES, (1, 5, 4), strict=True)}
    with pytest.raises(pagedcl.ModelError, match="do not match"):
        GpuPlugin(device).compile_model(model, "GPU", config).infer(inputs)


def test_the_files_of_another_model_do_not_build(device, tmp_path):
    model, config = pagedcl.to_custom_gpu_ops(sdpa_model(), tmp_path)
    pagedcl.to_custom_gpu_ops(sdpa_model((1, 2, 3, 32)), tmp_path)
    with pytest.raises(pagedcl.DeviceError, match="written for another model"):
        GpuPlugin(device).compile_model(model, "GPU", config).infer(
            dict.fromkeys(NAMES, np.ones((1, 2, 3, 16)))
        )


def without_attention():
    value = new_input("value", ov.Type.f32, [4])
    return ov.Model([ops.relu(value)], [value])


@pytest.mark.parametrize(
    ("model", "folder", "options", "message"),
    [
        (without_attention, "new", {}, "no ScaledDotProductAttention"),
        (lambda: "model.xml", "new", {}, "read it first"),
        (lambda: sdpa_model((1, -1, 3, 16)), "new", {}, "static number"),
        (lambda: sdpa_model((1, 1, 2, 3, 16)), "new", {}, "four axes"),
        (lambda: sdpa_model((1, 2, 3, 600)), "new", {}, "k_head_size"),
        (sdpa_model, "line\nbreak", {}, "control characters"),
        (sdpa_model, "x" * 300, {}, "cannot be written"),
        (sdpa_model, "new", {"name": "../up"}, "file name"),
        (sdpa_model, "new", {"block_size": 8}, "block_size"),
        (sdpa_model, "new", {"max_sequences": 0}, "max_sequences"),
        (sdpa_model, "new", {"precision": "bf16"}, "precision must be"),
        (
            sdpa_model,
            "new",
            {"precision": "f16", "kv_precision": "f32"},
            "kv_precision must be one of f16, i8",
        ),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, model, folder, options, message):
    with pytest.raises(pagedcl.Error, match=message):
        pagedcl.to_custom_gpu_ops(model(), tmp_path / folder, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="no folder can have such a name")
def test_a_line_break_in_the_working_folder_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "line\nbreak").mkdir()
    monkeypatch.chdir(folder)
    with pytest.raises(pagedcl.InputError, match="control characters"):
        pagedcl.to_custom_gpu_ops(sdpa_model(), "kernels")
