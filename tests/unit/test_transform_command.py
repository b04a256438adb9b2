"""pagedcl transform"""

import shutil

import openvino as ov
import pytest

import pagedcl
from pagedcl.cli import main
from tests.exports import model_path, unpack
from tests.subgraph.graphs import stateful_attention


def transform(capsys, *arguments):
    status = main(["transform", *map(str, arguments)])
    printed = capsys.readouterr()
    return status, (printed.out + printed.err).splitlines()


def kinds(path):
    return [node.get_type_name() for node in pagedcl.Core().read_model(path).get_ops()]


def test_reports_each_layer_and_saves(capsys, tmp_path):
    target = tmp_path / "new földer" / "paged model.xml"
    status, lines = transform(capsys, model_path("gpt_oss"), "-o", target)
    assert status == 0
    assert lines[:3] == [
        "layer 0: 4 heads, 2 KV heads, K size 16, V size 16, window 8, sinks; paged",
        "layer 1: 4 heads, 2 KV heads, K size 16, V size 16, sinks; paged",
        "every layer is paged, verified up to 1,048,576 tokens",
    ]
    assert kinds(target).count("PagedAttention") == 2
    assert sorted(path.name for path in target.parent.iterdir()) == ["paged model.bin", "paged model.xml"]
    assert transform(capsys, target) == (0, lines[:3])


def test_takes_onnx(capsys, tmp_path):
    assert transform(capsys, model_path("gpt2_onnx"), "-o", tmp_path / "out.xml")[0] == 0
    assert kinds(tmp_path / "out.xml").count("PagedAttention") == 2


def test_says_why_a_layer_was_left(capsys, tmp_path):
    ov.save_model(stateful_attention("dilated"), tmp_path / "in.xml")
    status, lines = transform(capsys, tmp_path / "in.xml", "-o", tmp_path / "out.xml")
    assert status == 0 and "left as SDPA: its mask is not causal" in lines[0]
    assert "ScaledDotProductAttention" in kinds(tmp_path / "out.xml")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("openvino_model.xml", "openvino_model.xml", "overwrite the input"),
        ("openvino_model.xml", "out.bin", "ends in .xml"),
        ("missing.xml", "out.xml", "missing.xml"),
    ],
)
def test_bad_paths_change_nothing(capsys, tmp_path, source, target, message):
    folder = shutil.copytree(unpack("mpt"), tmp_path / "model")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, lines = transform(capsys, folder / source, "-o", folder / target)
    assert status == 1 and message in lines[0]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
