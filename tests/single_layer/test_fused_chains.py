"""Random graphs of small ops against float64, since the fuser's faults lie in how ops combine."""

import copy
import random
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset15 as op
import pytest

from pagedcl.api.compiled_model import CompiledModel
from pagedcl.config import Config

SIZES = [(2, 5), (1, 1), (3, 2)]  # of the input's first two axes


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def random_step(rng, node):
    """An op on the node, and the same op on an array."""
    rank = len(node.get_output_partial_shape(0))
    axis, order = rng.randrange(rank), rng.sample(range(rank), rank)
    steps = [
        (lambda: op.tanh(node), np.tanh),
        (lambda: op.transpose(node, order), lambda x: x.transpose(order)),
        (lambda: op.softmax(node, axis), lambda x: softmax(x, axis)),
        (lambda: op.softmax(node, -1), lambda x: softmax(x, -1)),
        (lambda: node - op.reduce_mean(node, [axis], True), lambda x: x - x.mean(axis, keepdims=True)),
        (lambda: node * op.reduce_max(node, [-1], True), lambda x: x * x.max(-1, keepdims=True)),
        (lambda: op.concat([node, op.sin(node)], axis), lambda x: np.concatenate([x, np.sin(x)], axis)),
        (
            lambda: op.slice(node, [-1], [-(2**40)], [-2], [axis]),
            lambda x: np.flip(x, axis).take(range(0, x.shape[axis], 2), axis),
        ),
        (lambda: op.gather(node, [-1, 0, 0], axis), lambda x: x.take([-1, 0, 0], axis)),
        (lambda: op.reshape(node, [0, -1], True), lambda x: x.reshape(len(x), -1)),
        (lambda: op.reshape(node, [-1, 1], False), lambda x: x.reshape(-1, 1)),
        (lambda: op.tile(op.unsqueeze(node, 0), [2] + [1] * rank), lambda x: np.stack([x, x])),
        (lambda: node + op.reduce_min(node, [0], False), lambda x: x + x.min(0)),
    ]
    build, compute = rng.choice(steps)
    return build(), compute


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph(seed, device):
    rng = random.Random(seed)
    node = parameter = op.parameter([-1, -1, 6], np.float32)
    arrays = inputs = [
        np.random.default_rng(seed).normal(size=(*size, 6)).astype(np.float32) for size in SIZES
    ]
    for _ in range(7):
        node, compute = random_step(rng, node)
        arrays = [compute(array.astype(np.float64)) for array in arrays]

    target = copy.copy(device)
    target.caps = replace(device.caps, is_gpu=seed % 2 == 1)  # whether a work-group shares each row
    compiled = CompiledModel(ov.Model([node], [parameter]), target, Config(cpu_fallback=False))
    programs = set()
    for given, expected in zip(inputs, arrays, strict=True):
        np.testing.assert_allclose(compiled(given)[0], expected, rtol=1e-4, atol=1e-5)
        programs.add(len(device.programs))
    assert len(programs) == 1
