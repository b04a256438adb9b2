"""The tensors of a safetensors checkpoint, as views of its mapped files."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from pagedcl.cl_kernels.dtypes import FLOAT_TYPES
from pagedcl.errors import ModelError
from pagedcl.loading.formats.files import MappedFiles, read_json

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that the folder's checkpoint should consist of."""
    if (folder / SINGLE_FILE).exists() or not (folder / SHARD_INDEX).exists():
        return [folder / SINGLE_FILE]
    shards = read_json(folder / SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{folder / SHARD_INDEX} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{folder / SHARD_INDEX} names {name!r}, which is not a file in its folder")
    return [folder / name for name in sorted(set(shards.values()))]


def read_checkpoint(folder: Path, files: MappedFiles) -> dict[str, np.ndarray]:
    return {name: tensor for path in checkpoint_files(folder) for name, tensor in _read(path, files).items()}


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
        dtype = FLOAT_TYPES.get(entry["dtype"].lower())
        if dtype is None:
            raise ModelError(f"{name} in {path} is {entry['dtype']}; a checkpoint must be F16, BF16 or F32")
        begin, end = entry["data_offsets"]
        tensors[name] = content[start + begin : start + end].view(dtype).reshape(entry["shape"])
    return tensors
