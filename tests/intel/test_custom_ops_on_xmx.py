"""The custom ops as they are written for Intel's GPUs, with f16 ports. No real plugin has run this form."""

import numpy as np
import openvino as ov
import pytest

import pagedcl
from benchmarks.intel.compiler import build_together, current_ocloc
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.custom_ops import PagedRequest
from tests.intel import needs_emulation
from tests.single_layer.attention_reference import TOLERANCE, assert_rows_close, attend
from tests.subgraph.gpu_plugin import GpuPlugin, SourcesOnly
from tests.subgraph.test_custom_ops import (
    BLOCKS,
    check_sdpa,
    checked_steps,
    paged_layer,
    random_arrays,
    run_sdpa,
)


@needs_emulation
@pytest.mark.parametrize(
    ("backend", "kv_precision"), [("xmx8-emulated", None), ("xmx16-emulated", None), ("xmx16-emulated", "i8")]
)
def test_paged_steps(tmp_path, backend, kv_precision):
    device, sizes = pagedcl.get_device(backend=backend), (64, 32)
    options = {"precision": "f16", "kv_precision": kv_precision, "num_blocks": BLOCKS, "device": device}
    model, config = pagedcl.to_custom_gpu_ops(paged_layer(sizes, 300), tmp_path, **options)
    assert config["INFERENCE_PRECISION_HINT"] == "f16"
    assert model.input("key_cache.0").element_type == ov.Type.f16
    request, steps = PagedRequest(model, config, core=GpuPlugin(device)), [(270, 14, 1), (1, 20, 2)]
    tolerance = 4e-2 if kv_precision else TOLERANCE["f16"]
    assert len(list(checked_steps(request, sizes, steps, 300, tolerance))) == 2


@needs_emulation
def test_sdpa_of_a_prompt(tmp_path):
    device = pagedcl.get_device(backend="xmx8-emulated")
    check_sdpa(GpuPlugin(device), tmp_path, (48, 32), 70, 70, "f16", device=device)


@needs_emulation
def test_sdpa_of_a_token_with_a_mask(tmp_path):
    device = pagedcl.get_device(backend="xmx16-emulated")
    arrays = random_arrays((1, 1, 2, 48), (1, 1, 300, 48), (1, 1, 300, 32), (1, 1, 2, 300))
    out = run_sdpa(GpuPlugin(device), tmp_path, arrays, precision="f16", device=device)
    *tensors, mask = (array[0] for array in arrays)
    assert_rows_close(out[0], attend(*tensors, causal=False, mask=mask)[0], TOLERANCE["f16"])


@pytest.mark.ocloc
@pytest.mark.parametrize(("chip", "target"), [("acm-g10", "xe-hpg"), ("bmg", "xe2")])
def test_the_paged_ops_build_with_dpas_and_no_spills(device, tmp_path, chip, target):
    layer, plugin = paged_layer((128, 128), 256), SourcesOnly(device)
    model, config = pagedcl.to_custom_gpu_ops(layer, tmp_path, device=DryRun(TARGETS[target]))
    plugin.compile_model(model, "GPU", config).infer(
        {port.any_name: np.zeros(tuple(port.shape)) for port in model.inputs}
    )
    kernels = build_together(list(plugin.programs), chip, current_ocloc())
    assert not any(kernel.spilled_bytes for kernel in kernels)
    multiplying = {kernel.name for kernel in kernels if any(each.is_matrix_product for each in kernel.code)}
    assert multiplying == {"pagedcl_paged_decode", "pagedcl_paged_prefill"}
