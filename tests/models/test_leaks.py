"""Whichever way a model comes in, it is freed with its last reference."""

import gc
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import openvino as ov
import pytest
from openvino.passes import MatcherPass

import pagedcl
from pagedcl import transformations
from tests.exports import unpack
from tests.oracle import core, count_nodes, decoder_inputs, on_device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(compiled):
    request = compiled.create_infer_request()
    request.infer(decoder_inputs(request, [[1]], [[1]]))


def refused(folder):
    with suppress(pagedcl.InputError):
        pagedcl.to_custom_gpu_ops(core().read_model(folder / "paged.xml"), folder, block_size=3)


def paged(folder):
    return transformations.sdpa_to_paged_attention(core().read_model(folder / "openvino_model.xml"))


USES = {
    "compile": lambda folder: run(on_device(folder / "openvino_model.xml")),
    "compile as written": lambda folder: on_device(folder / "openvino_model.xml", OCL_PAGED_ATTENTION=False),
    "LLM": lambda folder: pagedcl.LLM(folder, num_blocks=1),
    "page": paged,
    "page and compile": lambda folder: on_device(paged(folder)),
    "page and fuse": lambda folder: transformations.fuse(paged(folder)),
    "compile a paged file": lambda folder: on_device(folder / "paged.xml"),
    "LLM of a paged file": lambda folder: pagedcl.LLM(folder / "paged.xml", num_blocks=1),
    "runtime model": lambda folder: on_device(folder / "openvino_model.xml").get_runtime_model(),
    "custom ops": lambda folder: pagedcl.to_custom_gpu_ops(paged(folder), folder),
    "custom ops refused": refused,
}


def held(folder):
    gc.collect()
    return {
        "maps": Path("/proc/self/maps").read_text().count(str(folder)),
        "descriptors": sum(folder in each.resolve().parents for each in Path("/proc/self/fd").iterdir()),
        "ops and passes": sum(issubclass(type(each), ov.Op | MatcherPass) for each in gc.get_objects()),
    }


@pytest.mark.parametrize("use", USES)
def test_nothing_is_left_of_a_model(use, tmp_path):
    shutil.copytree(unpack("llama"), tmp_path, dirs_exist_ok=True)
    ov.save_model(paged(unpack("llama")), tmp_path / "paged.xml")
    before = held(tmp_path)
    USES[use](tmp_path)
    after = held(tmp_path)
    assert {name: after[name] for name in after if after[name] > before[name]} == {}


def test_an_op_outlives_its_model_for_as_long_as_it_is_held():
    node = next(op for op in paged(unpack("bloom")).get_ops() if op.get_type_name() == "PagedAttention")
    gc.collect()
    assert len(node.alibi_slopes) == 4


def test_a_model_outlives_the_object_that_it_came_in():
    model = ov.preprocess.PrePostProcessor(paged(unpack("llama"))).build()
    gc.collect()
    assert count_nodes(transformations.sdpa_to_paged_attention(model), "PagedAttention") == 2
