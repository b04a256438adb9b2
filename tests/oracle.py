"""OpenVINO's CPU plugin as the reference for whole models, and a conversation to compare them on."""

from collections import Counter
from functools import cache

import numpy as np
import openvino as ov

import pagedcl
from tests.subgraph.graphs import EXACT


@cache
def core():
    return pagedcl.Core()


def on_cpu(model):
    return core().compile_model(model, "CPU", EXACT)


def on_device(model, precision="f32", **config):
    config = {"INFERENCE_PRECISION_HINT": precision, "OCL_CPU_FALLBACK": False} | config
    return core().compile_model(model, "OCL", config)


def relative_error(actual, expected):
    """The worst row's distance from the expected one, over that one's length."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def kinds(model: ov.Model):
    """How many nodes there are of each type."""
    return Counter(op.get_type_name() for op in model.get_ops())


def count_nodes(model: ov.Model, type_name):
    return kinds(model)[type_name]


def decoder_inputs(request, ids, mask, beam=None):
    """What optimum-intel would pass for these new tokens, given the mask over the past and the new."""
    ids, mask = np.asarray(ids, np.int64), np.asarray(mask, np.int64)
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :],
        "beam_idx": np.asarray(range(len(ids)) if beam is None else beam, np.int32),
    }
    return {port.any_name: inputs[port.any_name] for port in request.model_inputs}


def conversation(request, vocabulary, seed=0):
    """The logits of the unpadded tokens of a left-padded prefill, decode steps, beam reorders and a reset."""
    random, logits = np.random.default_rng(seed), []

    def step(mask, new, beam=None):
        inputs = decoder_inputs(request, random.integers(0, vocabulary, (len(mask), new)), mask, beam)
        logits.append(request.infer(inputs)[0][mask[:, -new:] == 1].copy())

    mask = (np.arange(15) >= np.array([[0], [4], [14]])).astype(np.int64)
    step(mask, 15)
    # The first row crosses into its second block; then rows are repeated, dropped and swapped.
    for beam, new in [([0, 1, 2], 1), ([0, 1, 2], 1), ([1, 0, 0], 1), ([2, 1, 0], 1), ([1, 1, 2], 3)]:
        mask = np.pad(mask[beam], [(0, 0), (0, new)], constant_values=1)
        step(mask, new, beam)
    request.reset_state()
    step(np.ones((1, 9), np.int64), 9)
    step(np.ones((1, 10), np.int64), 1)
    return np.concatenate(logits)
