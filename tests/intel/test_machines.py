"""Simulated machines: Windows, integrated GPUs, AMD's, and several GPUs under Ray."""

import ctypes
import ctypes.util
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from pagedcl.cl_kernels.device import discovery, drivers, native, watchdog
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cli import main
from pagedcl.loading import load_model
from pagedcl.runtime.host_pages import HostPages
from pagedcl.server.ray_gpus import require_counted, reserved_device
from tests.exports import model_path
from tests.models.folders import config_of, tensors_of, write_chat_model, write_checkpoint

INTEL = TARGETS["xe2"]
AMD = replace(INTEL, name="Radeon", driver="AMD", extensions=frozenset({"cl_amd_device_attribute_query"}))
NVIDIA = replace(INTEL, name="GeForce", driver="CUDA", extensions=frozenset(), nvidia_arch=89)
PROCESSOR = replace(INTEL, name="processor", is_gpu=False, is_cpu=True)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mappings_of(path):
    """The permissions and the resident kilobytes of each."""
    pattern = rf"^\S+ (\S+) .* {re.escape(str(path.resolve()))}\n(?:.*\n)*?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    return [(permissions, int(kilobytes)) for permissions, kilobytes in found]


def product(weights):
    x = ops.parameter([1, weights.shape[1]], np.float32)
    return ov.Model([ops.matmul(x, ops.constant(weights), False, True)], [x])


@on_linux
def test_core_keeps_no_copy_of_the_weights_file(tmp_path):
    weights = np.random.default_rng(0).random((2048, 1024), np.float32)
    ov.save_model(product(weights), tmp_path / "model.xml", compress_to_fp16=False)
    model = pagedcl.Core().read_model(tmp_path / "model.xml")
    compiled = pagedcl.Core().compile_model(model, "OCL", {"INFERENCE_PRECISION_HINT": "f32"})
    [(_, resident)] = mappings_of(tmp_path / "model.bin")
    assert resident < 256
    assert not compiled.executable.device.uploader.pool.held_blocks
    np.testing.assert_allclose(compiled(np.ones((1, 1024), np.float32))[0][0], weights.sum(axis=1), rtol=1e-5)
    assert any(np.array_equal(op.data, weights) for op in model.get_ops() if op.get_type_name() == "Constant")


def test_weights_that_no_file_holds_are_kept(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(1 << 20))
    changed = np.memmap(tmp_path / "zeros", np.float32, "c", shape=(512, 512))
    changed[:] = 1
    for array in (changed, np.ones((512, 512), np.float32)):
        HostPages(ov.Model([ov.op.Constant(array, shared_memory=True)], [])).drop(1, 1)
        assert array.all()


@on_linux
def test_weights_are_mapped_read_only(tmp_path):
    write_checkpoint(tmp_path / "checkpoint", config_of("qwen3"), tensors_of("qwen3"))
    shutil.copytree(model_path("llama_int4").parent, tmp_path / "ir")
    for file in ("checkpoint/model.safetensors", "ir/openvino_model.bin"):
        source = load_model((tmp_path / file).parent)
        assert source.graph and [each[:2] for each, _ in mappings_of(tmp_path / file)] == ["r-"]


@pytest.fixture
def windll(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(ctypes, "windll", mock.Mock(), raising=False)
    return ctypes.windll


def test_windows_is_told_to_page_the_weights_out(windll):
    HostPages(product(np.ones((512, 256), np.float32))).drop(1, 1)
    [call] = windll.kernel32.VirtualUnlock.call_args_list
    assert call.args[1].value == 4 * 512 * 256


def test_windows_asks_the_loader_in_pyopencls_wheel(tmp_path, monkeypatch):
    loader = tmp_path / "pyopencl.libs" / "opencl-9c0d8560.dll"
    loader.parent.mkdir()
    loader.touch()
    loader.with_name("msvcp140-a4c2229b.dll").touch()
    extension = str(tmp_path / "pyopencl" / "_cl.cp312-win_amd64.pyd")
    monkeypatch.setattr(native, "inspect", mock.Mock(getfile=lambda _: extension))
    monkeypatch.setattr(ctypes.util, "find_library", lambda _: "System32/OpenCL.dll")
    monkeypatch.setattr(ctypes, "PyDLL", lambda path: object() if path == extension else mock.Mock(path=path))
    monkeypatch.setattr(ctypes, "CDLL", str)
    assert native.find_library.__wrapped__().quick.path == str(loader)


@pytest.mark.parametrize("devices", [{}, {"OCL.0": INTEL}])
@pytest.mark.parametrize("is_administrator", [False, True])
def test_an_administrator_learns_why_the_cpu_extra_is_missing(windll, monkeypatch, devices, is_administrator):
    windll.shell32.IsUserAnAdmin.return_value = is_administrator
    monkeypatch.setattr(drivers, "_cpu_runtime", lambda: Path("intelocl64.dll"))
    monkeypatch.setattr(discovery, "list_devices", lambda: devices)
    with pytest.raises(pagedcl.DeviceError) as caught:
        discovery.find_device("CPU")
    assert ("Run as administrator" in str(caught.value)) == is_administrator


def test_a_clock_of_0_is_not_taken_for_a_slow_gpu():
    lunar_lake = replace(INTEL, compute_units=64, clock_mhz=1950, shares_host_memory=True)
    unknown = replace(lunar_lake, clock_mhz=0)
    assert watchdog.tokens_per_step(DryRun(unknown), "f16") == 1024
    assert watchdog.tokens_per_step(DryRun(lunar_lake), "f16") == 1024
    assert unknown.speed_rank > replace(lunar_lake, compute_units=8).speed_rank


@pytest.mark.parametrize("is_gpu", [False, True])
def test_a_gpu_on_the_portable_back_end_is_pointed_out(monkeypatch, capsys, tmp_path, is_gpu):
    monkeypatch.setenv("PAGEDCL_BACKEND", "portable")
    device = pagedcl.get_device()
    caps = replace(AMD, is_gpu=is_gpu, is_cpu=not is_gpu)
    monkeypatch.setattr("pagedcl.cli.devices.list_devices", lambda: {device.id: caps, "OCL.9": INTEL})
    assert main(["devices"]) == 0
    assert capsys.readouterr().out.count("runs on the portable back end") == is_gpu

    monkeypatch.setattr("pagedcl.config.get_device", lambda *_, **__: DryRun(caps))
    assert main(["generate", str(write_chat_model(tmp_path)), "hello", "--max-new-tokens=1"]) == 0
    assert ("Radeon runs on the portable back end" in capsys.readouterr().err) == is_gpu


@pytest.fixture
def reserve(monkeypatch):
    """As Ray does it: the number goes in one variable."""

    def reserve(number, variable, *devices):
        for name in ("HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(variable, str(number))
        return reserved_device([number], {f"OCL.{index}": caps for index, caps in enumerate(devices)})

    return reserve


@pytest.mark.parametrize(
    ("variable", "devices", "expected"),
    [
        ("HIP_VISIBLE_DEVICES", [INTEL, AMD, AMD], ["OCL.1", "OCL.2"]),
        ("CUDA_VISIBLE_DEVICES", [INTEL, INTEL, PROCESSOR], ["OCL.0", "OCL.1"]),  # counted by --num-gpus
        ("CUDA_VISIBLE_DEVICES", [INTEL, replace(INTEL, driver="rusticl"), INTEL], ["OCL.0", "OCL.2"]),
        ("ZE_AFFINITY_MASK", [INTEL, INTEL], ["OCL.0", "OCL.1"]),  # a driver that ignores it
        ("ZE_AFFINITY_MASK", [INTEL], ["OCL.0", "OCL.0"]),  # each replica sees only its own
        ("CUDA_VISIBLE_DEVICES", [INTEL, NVIDIA], ["OCL.1", "OCL.1"]),  # the same
    ],
)
def test_each_replica_gets_a_gpu_of_its_own(reserve, variable, devices, expected):
    assert [reserve(number, variable, *devices) for number in (0, 1)] == expected


@pytest.mark.parametrize("devices", [[AMD], [PROCESSOR, PROCESSOR], []])
def test_a_replica_without_a_gpu_of_its_own_is_refused(reserve, devices):
    with pytest.raises(pagedcl.DeviceError, match="Ray reserved its GPU 1"):
        reserve(1, "HIP_VISIBLE_DEVICES", *devices)


def test_intel_gpus_need_dpctl_to_be_counted(monkeypatch):
    monkeypatch.setattr("pagedcl.server.ray_gpus.find_spec", lambda _: None)
    require_counted({"OCL.0": NVIDIA, "OCL.1": INTEL})
    with pytest.raises(pagedcl.DeviceError, match=r"dpctl.*--num-gpus=2"):
        require_counted({"OCL.0": INTEL, "OCL.1": INTEL, "OCL.2": PROCESSOR})
