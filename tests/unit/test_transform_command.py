"""pagedcl transform"""

import json
import resource
import shutil
import signal
from pathlib import Path

import onnx
import openvino as ov
import pytest

import pagedcl
from pagedcl.cli import main
from pagedcl.custom_ops import register_gpu_ops
from tests.exports import model_path, unpack
from tests.subgraph.gpu_plugin import read_layers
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


def test_custom_ops_are_saved_with_their_files(capsys, tmp_path):
    target = tmp_path / "new földer" / "a&b 'v1.2'.xml"
    status, lines = transform(
        capsys, model_path("deepseek_v3"), "-o", target, "--custom-ops", "--num-blocks", 7
    )
    assert status == 0
    config = json.loads(lines[-1].removeprefix("compile it for GPU with "))
    assert Path(config["CONFIG_FILE"]) == target.with_name("a&b 'v1.2'.layers.xml")
    core = ov.Core()
    register_gpu_ops(core)
    model, layers = core.read_model(target), read_layers(Path(config["CONFIG_FILE"]))
    assert model.input("key_cache.1").shape[0] == 7 + 1
    custom = [node for node in model.get_ops() if node.get_type_name() in layers]
    assert len(custom) == 1 + 2 * 3
    for node in custom:
        source = target.with_name(layers[node.get_type_name()].find("Kernel/Source").get("filename"))
        assert f"VARIANT == {node.attributes['variant']}\n" in source.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--num-blocks", 4], "needs --custom-ops"),
        (["--custom-ops", "--block-size", 24], "power of two"),
        (["--custom-ops", "--device", "no such device"], "no OpenCL device"),
    ],
)
def test_bad_custom_options_write_nothing(capsys, tmp_path, options, message):
    status, lines = transform(capsys, model_path("gpt2"), "-o", tmp_path / "new" / "out.xml", *options)
    assert status == 1 and message in lines[-1]
    assert not list(tmp_path.iterdir())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(capsys, folder, cause, *arguments):
    before = contents(folder)
    status, lines = transform(capsys, *arguments)
    assert status == 1 and cause in lines[-1]
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("data", "options"),
    [("model.bin", []), ("model.xml", []), ("model.layers.write_cache.cl", ["--custom-ops"])],
)
def test_the_external_data_of_an_onnx_model_is_not_overwritten(capsys, tmp_path, data, options):
    source = tmp_path / "model.onnx"
    onnx.save(onnx.load(model_path("gpt2_onnx")), source, save_as_external_data=True, location=data)
    assert_refused(capsys, tmp_path, "overwrite the input", source, "-o", tmp_path / "model.xml", *options)


def test_no_file_of_the_input_is_overwritten_under_another_name(capsys, tmp_path):
    source = Path(shutil.copy(model_path("gpt2"), tmp_path / "in.xml"))
    shutil.copy(model_path("gpt2").with_suffix(".bin"), tmp_path / "out.bin")
    (tmp_path / "in.bin").symlink_to("out.bin")
    (tmp_path / "in.layers.xml").write_text("<CustomLayer/>")
    for target in "out.xml", "in.layers.xml":
        assert_refused(capsys, tmp_path, "overwrite the input", source, "-o", tmp_path / target)


def test_the_weights_of_another_model_are_not_overwritten(capsys, tmp_path):
    (tmp_path / "pytorch_model.bin").write_text("weights")
    assert_refused(
        capsys, tmp_path, "not part of an IR", model_path("gpt2"), "-o", tmp_path / "pytorch_model.xml"
    )


def test_a_failure_leaves_the_earlier_output_whole(capsys, tmp_path, monkeypatch):
    arguments = model_path("gpt2"), "-o", tmp_path / "out.xml", "--custom-ops"
    assert transform(capsys, *arguments, "--num-blocks", 7)[0] == 0

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # as Python starts; a driver's compiler makes it fatal
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # as a full disk would, it stops the last bytes
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "out.bin").stat().st_size - 1, limits[1]))
    try:
        assert_refused(capsys, tmp_path, "cannot write", *arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def replace(path, target, real=Path.replace):
        if target == tmp_path / "out.xml" and path.parent.name != "replaced":
            raise PermissionError("in use")
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert_refused(capsys, tmp_path, "in use", *arguments)


def test_escapes_in_a_name_are_spelled_out(capsys, tmp_path):
    status, lines = transform(capsys, model_path("gpt2"), "-o", tmp_path / "\x1b[2J.xml")
    assert status == 0 and lines[-1].endswith("\\x1b[2J.xml")
