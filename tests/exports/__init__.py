"""Tiny two-layer decoders with random weights, as the real exporters write them. See make_tiny.py."""

import functools
import tarfile
import tempfile
from pathlib import Path

ARCHIVES = Path(__file__).parent / "archives"
NAMES = tuple(sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.glob("*.tar.xz")))
ONNX_NAMES = tuple(name for name in NAMES if name.endswith("_onnx"))
IR_NAMES = tuple(name for name in NAMES if name not in ONNX_NAMES)
VOCABULARY = 128


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="pagedcl-exports-", ignore_cleanup_errors=True)


@functools.cache
def unpack(name):
    """The export's folder, with its config.json. Tests share it, so copy it before changing it."""
    folder = Path(_scratch().name) / name
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def model_path(name):
    return unpack(name) / ("model.onnx" if name in ONNX_NAMES else "openvino_model.xml")
