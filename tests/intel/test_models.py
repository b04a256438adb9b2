"""Subgraphs and a whole model in f16, through both emulated XMX widths and the back end for Xe-LP."""

import pytest

from tests.intel import needs_emulation
from tests.models.test_exports import error_in_conversation
from tests.oracle import core
from tests.subgraph.graphs import SLOPES, stateful_attention
from tests.subgraph.test_sdpa_with_state import Pair

pytestmark = needs_emulation


@pytest.fixture(autouse=True, params=["xmx8-emulated", "xmx16-emulated", "subgroups-intel8"])
def backend(request, monkeypatch):
    monkeypatch.setenv("PAGEDCL_BACKEND", request.param)
    assert core().get_property("OCL", "DEVICE_ARCHITECTURE").endswith(request.param)


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("sizes", [(16, 40), (48, 16)], ids=["larger V", "smaller V"])
def test_attention_over_a_state(sizes, paged):
    pair = Pair(stateful_attention(sizes=sizes), paged, "f16")
    assert pair.is_paged == paged
    pair.iterate()


def test_a_window_with_alibi():
    Pair(stateful_attention("arithmetic", window=2, alibi_slopes=SLOPES), precision="f16").iterate()


@pytest.mark.parametrize("name", ["llama", "llama_int4"])
def test_a_whole_model(name):
    assert error_in_conversation(name, "f16") < 2e-2
