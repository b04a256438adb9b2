"""Small inputs that have broken other attention libraries, through a compiled model."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pagedcl import transformations
from tests.oracle import count_nodes, on_device, relative_error
from tests.subgraph.graphs import MASKS, AttentionGraph, f32, i64, stateful_attention

ONE_HEAD = {"heads": 1, "kv_heads": 1, "sizes": (1, 1)}


def counting(length, query=0.0, keys=None):
    """One sequence in which the value of key j is j + 1."""
    shape = (1, 1, length, 1)
    return {
        "query": np.full(shape, query),
        "key": np.reshape(keys or [0] * length, shape),
        "value": np.arange(1, length + 1).reshape(shape),
        "attention_mask": np.ones((1, length), int),
        "beam_idx": [0],
    }


@pytest.mark.parametrize("spelling", MASKS)
def test_a_window_of_two_however_it_is_spelled(spelling):
    compiled = on_device(stateful_attention(spelling, window=2, **ONE_HEAD))
    np.testing.assert_allclose(compiled(counting(4))[0].ravel(), [1, 1.5, 2.5, 3.5], rtol=1e-6)


def test_the_scale_survives_saving(tmp_path):
    model, inputs = stateful_attention(scale=2, **ONE_HEAD), counting(2, query=1, keys=[0, np.log(3)])
    paged = transformations.sdpa_to_paged_attention(model)
    ov.save_model(paged, tmp_path / "paged.xml")
    flat = {name: inputs[name].reshape(2, 1, 1) for name in ("query", "key", "value")}
    tables = {
        "past_lens": [0],
        "subsequence_begins": [0, 2],
        "block_indices": [0],
        "block_indices_begins": [0, 1],
    }
    assert on_device(model)(inputs)[0].ravel() == pytest.approx([1, 1.9])
    for each in (paged, tmp_path / "paged.xml"):
        assert on_device(each)(flat | tables)[0].ravel() == pytest.approx([1, 1.9])


def test_a_fully_masked_row_is_zeros():
    inputs = counting(2) | {"attention_mask": [[0, 0]]}
    compiled = on_device(stateful_attention(**ONE_HEAD), OCL_PAGED_ATTENTION=False)
    assert compiled(inputs)[0].ravel().tolist() == [0, 0]


def test_positions_past_2048_stay_distinct_in_f16():
    frequencies = 10000.0 ** -(np.arange(8) / 8)
    graph = AttentionGraph()
    positions = ops.convert(graph.add_input("position_ids", [-1, -1], np.int64), "f32")
    angles = ops.unsqueeze(positions, i64([1, 3])) * f32(np.tile(frequencies, 2))
    first, second = ops.split(graph.key, i64(-1), 2).outputs()
    graph.key = graph.key * ops.cos(angles) + ops.concat([ops.negative(second), first], -1) * ops.sin(angles)
    compiled = on_device(graph.model(graph.attention(graph.mask())), "f16")
    assert count_nodes(compiled.get_runtime_model(), "PagedAttention") == 1

    key = np.ones((1, 2, 2, 16))
    inputs = {"query": np.ones((1, 4, 2, 16)), "key": key, "value": key, "position_ids": [[2048, 2049]]}
    compiled(inputs | {"attention_mask": [[1, 1]], "beam_idx": [0]})
    [rotated] = [state.state.data[0, 0] for state in compiled.query_state() if state.name == "past_key"]
    exact = np.array([[2048], [2049]]) * frequencies
    expected = np.concatenate([np.cos(exact) - np.sin(exact), np.cos(exact) + np.sin(exact)], axis=-1)
    assert relative_error(rotated, expected) < 1e-3
    assert relative_error(rotated[0], rotated[1]) > 0.1
