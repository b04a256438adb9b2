"""A paged model keeps its attributes in a saved IR, and a damaged one is refused."""

import numpy as np
import openvino as ov
import pytest

import pagedcl
from pagedcl.transformations import (
    page_attention,
    register_ops,
    sdpa_to_paged_attention,
)
from tests.subgraph.graphs import (
    stateful_attention,
)
from tests.unit.paged_reference import run


def reread(path):
    core = ov.Core()
    register_ops(core)
    return core.read_model(path)


def test_attributes_survive_saving(tmp_path):
    model = sdpa_to_paged_attention(stateful_attention(heads=1, kv_heads=1, sizes=(1, 1), scale=2, window=7))
    ov.save_model(model, tmp_path / "paged.xml", compress_to_fp16=False)
    for each in (model, reread(tmp_path / "paged.xml")):
        tensors = {"query": [1, 1], "key": [0, np.log(3)], "value": [1, 2]}
        inputs = {name: np.float32(values).reshape(2, 1, 1) for name, values in tensors.items()}
        inputs |= {"key_cache.0": [[]], "value_cache.0": [[]], "past_lens": [0], "subsequence_begins": [0, 2]}
        assert run(each, inputs)[0][1].item() == pytest.approx(1.9)
        rewrite = page_attention(each)
        assert (rewrite.layers[0].sliding_window, rewrite.context_limit) == (7, 2**20)


def test_slopes_and_sinks_survive_saving_in_f16(tmp_path):
    slopes, sinks = [0.7071, 0.3, 0.1, 0.01], [0.1, 0.2, 0.3, 0.4]
    ov.save_model(
        sdpa_to_paged_attention(stateful_attention("arithmetic", alibi_slopes=slopes, sinks=sinks)),
        tmp_path / "m.xml",
    )
    (node,) = [
        node for node in reread(tmp_path / "m.xml").get_ops() if node.get_type_name() == "PagedAttention"
    ]
    np.testing.assert_allclose(node.alibi_slopes, slopes, rtol=1e-3)
    np.testing.assert_allclose(node.sinks, sinks, rtol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('format_version="1"', 'format_version="2"', "format version 2"),
        ('format_version="1"', "", "format version 0"),
        ('num_kv_heads="2"', 'num_kv_heads="3"', "multiple of num_kv_heads"),
        ('k_head_size="16"', 'k_head_size="8"', "query is"),
        ('sliding_window="0"', 'sliding_window="-1"', "sliding_window"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, old, new, message):
    path = tmp_path / "paged.xml"
    ov.save_model(sdpa_to_paged_attention(stateful_attention("table")), path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(pagedcl.Error, match=message):
        pagedcl.Core().read_model(path)
