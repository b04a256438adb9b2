"""Norms, RoPE and the cache write on the way to attention, against float64."""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.checks.cases import DECODES, RAGGED
from pagedcl.cl_kernels.checks.raw_step import RawStep
from pagedcl.cl_kernels.checks.reference import TOLERANCE, row_error
from tests.single_layer.attention_reference import BACKENDS, assert_rows_close
from tests.tables import sampled

LAYERS = {
    "llama": ((8, 2, 128, 128), {"rotary": 128}),
    "gemma, i8": ((2, 1, 64, 64), {"rotary": 64, "normed": 3, "kv_dtype": "i8", "sliding_window": 40}),
    "partly turned, u4": ((6, 2, 256, 64), {"rotary": 64, "normed": 2, "kv_dtype": "u4"}),
    "interleaved, f32": ((2, 2, 24, 40), {"rotary": 8, "interleaved": True, "dtype": "f32", "block_size": 4}),
    "no RoPE, f8": ((3, 3, 80, 80), {"kv_dtype": "f8e4m3", "dtype": "bf16"}),
}
ON_A_GPU = pagedcl.get_device().caps.is_gpu  # where kernels are quick to build
SAMPLE = {(layer, "portable") for layer in list(LAYERS)[1:4]} | {
    ("llama", "xmx16-emulated"),
    ("gemma, i8", "subgroups-intel"),
    ("no RoPE, f8", "mma-emulated"),
    *((layer, backend) for layer in LAYERS for backend in BACKENDS if ON_A_GPU),
}


def check_raw_step(device, lengths, *sizes, **options):
    """Returns the names of the launches."""
    step, kv_dtype = RawStep(device, lengths, *sizes, **options), options.get("kv_dtype")
    out, launches = step.run_raw()
    assert_rows_close(out, step.exact(from_cache=kv_dtype is not None)[0], TOLERANCE[step.dtype])
    stored, exact = step.cache.read(step.new), step.tokens(step.new)
    step.cache.write(*exact, step.new)  # which shows what the cache's type costs by itself
    for ours, best, each in zip(stored, step.cache.read(step.new), exact, strict=True):
        wide = each.astype(np.float64)
        assert_rows_close(ours, wide, row_error(best, wide) + TOLERANCE[step.dtype])
    return [launch.name for launch in launches]


@pytest.mark.parametrize(("layer", "backend"), sampled(LAYERS, BACKENDS, always=SAMPLE))
def test_decode_prepares_its_own_heads_and_other_steps_take_one_launch(layer, backend):
    (sizes, options), device = LAYERS[layer], pagedcl.get_device(backend=backend)
    decode = check_raw_step(device, DECODES, *sizes, workers=5, **options)
    mixed = check_raw_step(device, RAGGED[:4], *sizes, workers=5, **options)
    assert mixed[:2] == ["prepare_heads", "paged_attention"]
    assert "prepare_heads" not in decode or (backend == "portable" and ON_A_GPU)  # its tiles have few rows


def test_a_group_of_more_heads_than_a_tile_has_rows_is_prepared_before_attention(device):
    assert check_raw_step(device, DECODES, 72, 1, 16, 16, rotary=16)[0] == "prepare_heads"
