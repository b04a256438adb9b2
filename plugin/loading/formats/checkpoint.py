"""The tensors of a safetensors checkpoint, as views of its mapped files."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from pagedcl.errors import ModelError
from pagedcl.loading.formats.files import MappedFiles, read_json
from pagedcl.transformations.evaluate import NUMPY_TYPES

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_PART = 2**20


def checkpoint_files(main: Path) -> list[Path]:
    """The files that a checkpoint should consist of, given its only file or the index of its shards."""
    if main.name != SHARD_INDEX:
        return [main]
    shards = read_json(main).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{main} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or not name or Path(name).name != name:
            raise ModelError(f"{main} names {name!r}, which is not a file in its folder")
    return [main.with_name(name) for name in sorted(set(shards.values()))]


def read_checkpoint(main: Path, files: MappedFiles) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for path in checkpoint_files(main):
        for name, tensor in _read(path, files).items():
            if not same_tensor(tensors.setdefault(name, tensor), tensor):
                raise ModelError(f"{path} and another shard hold different values of {name}")
    return tensors


def same_tensor(first: np.ndarray, second: np.ndarray) -> bool:
    if first is second:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # By parts, so that nothing of a tensor's size is allocated, and a difference is found early.
    left, right = (tensor.reshape(-1).view(np.uint8) for tensor in (first, second))
    return all(
        np.array_equal(left[at : at + _PART], right[at : at + _PART]) for at in range(0, left.size, _PART)
    )


def _read(path: Path, files: MappedFiles) -> dict[str, np.ndarray]:
    content = files.open(path)
    try:  # the library checks the header against the file, but it would copy each tensor that it returns
        safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or incomplete: {error}") from error
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in ("F16", "BF16", "F32"):
            raise ModelError(f"{name} in {path} is {entry['dtype']}; a checkpoint must be F16, BF16 or F32")
        dtype = NUMPY_TYPES[entry["dtype"].lower()]
        begin, end = entry["data_offsets"]
        tensors[name] = content[start + begin : start + end].view(dtype).reshape(entry["shape"])
    return tensors
