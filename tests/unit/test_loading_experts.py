"""Checkpoints with experts are built into graphs. test_like_transformers.py checks what those compute."""

import numpy as np
import pytest

import pagedcl
from benchmarks.model import SHAPES
from benchmarks.random_weights import random_weights
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from tests.models.folders import write_checkpoint
from tests.unit.test_loading import logits

CONFIG = SHAPES["tiny-experts"]
EXPERTS = "model.layers.1.mlp.experts"


def stacked():
    return random_weights(LlamaConfig.parse(CONFIG).tensor_shapes())


def apart():
    """The same weights, with a tensor for each projection of each expert."""
    tensors = stacked()
    for name in [name for name in tensors if ".experts." in name]:
        layer, _, kind = name.rpartition(".")
        projections = ["down"] if kind == "down_proj" else ["gate", "up"]
        for expert, matrix in enumerate(tensors.pop(name)):
            for projection, part in zip(projections, np.split(matrix, len(projections)), strict=True):
                tensors[f"{layer}.{expert}.{projection}_proj.weight"] = part
    return tensors


def test_both_namings_give_the_same_model(tmp_path):
    first, second = (
        load_model(write_checkpoint(tmp_path / f.__name__, CONFIG, f())) for f in (stacked, apart)
    )
    np.testing.assert_allclose(logits(first.graph), logits(second.graph), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "added", "message"),
    [
        ({"num_experts": 5}, None, r"mlp.gate.weight has the shape \(4, 64\)"),
        ({"num_local_experts": 5}, None, r"mlp.gate.weight has the shape \(4, 64\)"),
        ({"num_experts_per_tok": 5}, None, "must not exceed num_experts"),
        ({"mlp_only_layers": "1"}, None, "mlp_only_layers"),
        ({"mlp_only_layers": [1]}, None, "lacks the tensor model.layers.1.mlp.gate_proj.weight"),
        ({"shared_expert_intermediate_size": 32}, None, "shared_expert_intermediate_size"),
        ({}, f"{EXPERTS}.4.up_proj.weight", "experts.4.up_proj.weight that config.json gives no use for"),
        ({}, f"{EXPERTS}.down_proj", "experts.down_proj that config.json gives no use for"),
    ],
)
def test_what_does_not_fit_is_named(options, added, message):
    tensors = apart() | ({added: np.zeros((32, 64), np.float16)} if added else {})
    with pytest.raises(pagedcl.ModelError, match=message):
        ModelSource.from_weights(CONFIG | options, tensors)
