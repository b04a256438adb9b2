"""Everything that generation needs from a model's folder."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openvino as ov

from pagedcl import transformations
from pagedcl.errors import ModelError
from pagedcl.loading.families.llama import build_llama
from pagedcl.loading.families.llama_config import LlamaConfig
from pagedcl.loading.families.weights import Weight
from pagedcl.loading.formats.checkpoint import SHARD_INDEX, SINGLE_FILE, read_checkpoint
from pagedcl.loading.formats.files import MappedFiles, read_json
from pagedcl.loading.locate import locate
from pagedcl.loading.tokenizer import Tokenizer
from pagedcl.read_errors import explaining_read_errors

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass
class ModelSource:
    """A decoder's graph and what comes with it. The graph is valid for as long as this object lives."""

    graph: ov.Model
    config: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    # The memory that the graph's constants point into.
    weights: Mapping[str, Weight] = field(default_factory=dict, repr=False)
    files: MappedFiles = field(default_factory=MappedFiles, repr=False)

    @classmethod
    def from_weights(cls, config: Mapping[str, Any], weights: Mapping[str, Weight]) -> "ModelSource":
        """A Llama-family model from the content of its config.json and its tensors."""
        return cls(build_llama(LlamaConfig.parse(config), weights), config, weights=weights)

    @property
    def trained_context(self) -> int | None:
        """The most tokens that the config allows in one sequence."""
        lengths = [self.config.get(key) for key in _CONTEXT_KEYS]
        return next((length for length in lengths if isinstance(length, int) and length > 0), None)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids = self.generation_config.get("eos_token_id", self.config.get("eos_token_id"))
        ids = list(ids) if isinstance(ids, list) else [ids]
        if self.tokenizer:  # a chat model's configs often name only its base model's end
            ids.append(self.tokenizer.eos_token_id)
        return frozenset(id for id in ids if isinstance(id, int))


def load_model(name: str | os.PathLike[str]) -> ModelSource:
    """Open a folder or hub id that holds an IR, an ONNX decoder or a Llama-family checkpoint."""
    folder, file = locate(name, check=_llama_config)
    files = MappedFiles()
    if config := _llama_config(folder, file.name):
        graph = build_llama(config, read_checkpoint(folder, files))
    else:
        graph = _read_graph(file, files)
    return ModelSource(
        graph,
        read_json(folder / "config.json"),
        read_json(folder / "generation_config.json"),
        Tokenizer(folder) if (folder / "tokenizer.json").exists() else None,
        files=files,
    )


def _llama_config(folder: Path, file_name: str) -> LlamaConfig | None:
    """How to build a graph for this file, if it is a checkpoint."""
    if file_name not in (SINGLE_FILE, SHARD_INDEX):
        return None
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has a checkpoint but no config.json")
    return LlamaConfig.parse(read_json(folder / "config.json"))


def _read_graph(file: Path, files: MappedFiles) -> ov.Model:
    core = ov.Core()
    transformations.register_ops(core)
    if file.suffix == ".xml":
        # Map the weights here, where their pages can be dropped. A failure is explained by the reading below.
        with contextlib.suppress(ModelError, OSError), explaining_read_errors(file):
            weights = ov.Tensor(files.open(file.with_suffix(".bin")), shared_memory=True)
            return core.read_model(file.read_bytes(), weights)
    with explaining_read_errors(file):
        return core.read_model(file)
