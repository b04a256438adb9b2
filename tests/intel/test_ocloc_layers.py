"""Experts, the newer formats and recurrent layers of real models, through Intel's GPU compiler."""

from functools import partial

import numpy as np
import pytest

from pagedcl.cl_kernels.checks.recurrent_step import KnownLayer
from pagedcl.cl_kernels.experts import ClampedGate, Experts, Router, Routing
from pagedcl.cl_kernels.launch import Rows
from pagedcl.cl_kernels.linear import Linear
from pagedcl.cl_kernels.recurrent import StatePlan
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cli.programs import Programs, dry_run_on
from pagedcl.weight import CODE_TYPES, Weight
from tests.intel.test_ocloc import CHIPS, spills
from tests.tables import sampled

pytestmark = pytest.mark.ocloc

# The type of the codes, the size of a group (0: a whole row), and a codebook.
FORMATS = {
    "f16": None,
    "int8": ("u8", 0, None),
    "int4": ("u4", 128, None),
    "nf4": ("nf4", 128, None),
    "mxfp4": ("f4e2m1", 32, None),
    "fp8": ("f8e4m3", 0, None),
    "codebook": ("u4", 128, np.linspace(-2, 3, 16, dtype=np.float32) ** 3),
}
TOKENS = (1, 2, 4, 8, 16, 32, 256, 2048)


def weight(format, outputs, inputs):
    if not FORMATS[format]:
        return Weight(np.broadcast_to(np.float16(1), (outputs, inputs)))
    code_type, group_size, codebook = FORMATS[format]
    codes = np.broadcast_to(np.uint8(1), (outputs, inputs // (2 if len(CODE_TYPES[code_type]) == 16 else 1)))
    return Weight(codes, code_type, np.ones((1, inputs // (group_size or inputs)), np.float16), 0, codebook)


def rows(device, width, dtype="f32"):
    return Rows(device.allocate(16), dtype, width)


def norm(width):
    return np.ones(width, np.float32), 1e-6


def mlp(device, format):
    """Llama-3-8B's."""
    up = Linear(device, [weight(format, 14336, 4096)] * 2, "f16", norm=norm(4096), gate="silu")
    down = Linear(device, [weight(format, 4096, 14336)], "f16")
    x, between = rows(device, 4096), rows(device, 14336, "f16")
    for tokens in TOKENS:
        up.bind(tokens, x, between, x.buffer)
        down.bind(tokens, between, x, x.buffer, x)


def experts(device, format, count=128, top_k=8, hidden=2048, width=768, **options):
    """By default, Qwen3-30B-A3B's."""
    up, down = [weight(format, width, hidden)] * count, [weight(format, hidden, width)] * count
    layer = Experts(device, up, up, down, top_k, "f16", norm=norm(hidden), **options)
    x, ids, weights = rows(device, hidden), rows(device, top_k, "i32"), rows(device, top_k)
    for tokens in TOKENS:
        layer.bind(tokens, x, ids, weights, x, x.buffer, x)


def gpt_oss(device):
    biases = dict.fromkeys(["gate_bias", "up_bias", "down_bias"], np.ones((32, 2880), np.float32))
    experts(device, "mxfp4", 32, 4, 2880, 2880, gate=ClampedGate(7.0), **biases)


def routers(device):
    """Those of Qwen3-30B-A3B, gpt-oss and DeepSeek-V3."""
    grouped = Routing(256, 8, "sigmoid", "sum", 1e-20, 2.5, groups=8, top_groups=4, group_score="top2")
    for routing in Routing(128, 8, normalise="sum"), Routing(32, 4, "logits", "softmax"), grouped:
        router = Router(device, routing, np.ones(256, np.float32) if routing is grouped else None)
        router.bind(1, rows(device, routing.experts), rows(device, 8, "i32"), rows(device, 8))


def recurrent(device):
    """Those of Qwen3.5, LFM2 and Granite 4."""
    for layer, _ in [
        KnownLayer.convolution(device, 8192, 4, history=4),
        KnownLayer.convolution(device, 2048, 3, silu=False, history=3),
        KnownLayer.delta_rule(device, 32, 16, 128, 128),
        KnownLayer.selective_scan(device, 48, 1, 64, 128),
    ]:
        for tokens in 1, 2048:
            matrices = [rows(device, width) for width in layer.widths]
            layer.bind(StatePlan(device, tokens, 1), layer.new_states(1), *matrices)


LAYERS = {
    **{f"{format} mlp": partial(mlp, format=format) for format in ("nf4", "mxfp4", "fp8", "codebook")},
    **{f"{format} experts": partial(experts, format=format) for format in FORMATS},
    "gpt-oss experts": gpt_oss,
    "routers": routers,
    "recurrent": recurrent,
}
SAMPLE = {("recurrent", "mtl"), ("recurrent", "bmg"), ("nf4 mlp", "mtl"), ("gpt-oss experts", "ptl")}


@pytest.mark.parametrize(("layer", "chip"), sampled(LAYERS, CHIPS, always=SAMPLE))
def test_no_program_spills(layer, chip):
    device, programs = dry_run_on(TARGETS[CHIPS[chip]]), Programs()
    LAYERS[layer](device)
    programs.add_new((program.kernel_name, source) for source, program in device.asked_for.items())
    assert programs and spills(programs, chip) == {}
