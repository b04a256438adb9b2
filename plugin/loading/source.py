"""Everything that generation needs from a model's folder."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openvino as ov

from pagedcl import transformations
from pagedcl.errors import ModelError
from pagedcl.loading.families.llama import build_llama
from pagedcl.loading.families.llama_config import LlamaConfig, decoder_config
from pagedcl.loading.families.weights import StoredTensor
from pagedcl.loading.formats.checkpoint import SHARD_INDEX, SINGLE_FILE, read_checkpoint
from pagedcl.loading.formats.files import MappedFiles, is_listed, read_json, whole
from pagedcl.loading.formats.generation_config import read_generation_config
from pagedcl.loading.formats.model_files import adapter_file, refuse_adapter
from pagedcl.loading.locate import locate
from pagedcl.loading.tokenizer import Tokenizer
from pagedcl.loading.vision import text_decoder
from pagedcl.read_errors import explaining_read_errors
from pagedcl.transformations.lifetime import own_ops

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
POOLED_OUTPUT = "sentence_embedding"
_EMBEDDING_OUTPUTS = (POOLED_OUTPUT, "last_hidden_state", "token_embeddings")


@dataclass
class ModelSource:
    """A model's graph and what comes with it. The graph is valid for as long as this object lives."""

    graph: ov.Model
    config: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    # The memory that the graph's constants point into.
    weights: Mapping[str, StoredTensor] = field(default_factory=dict, repr=False)
    files: MappedFiles = field(default_factory=MappedFiles, repr=False)
    folder: Path | None = None

    @classmethod
    def from_weights(cls, config: Mapping[str, Any], weights: Mapping[str, StoredTensor]) -> "ModelSource":
        """A Llama-family model from the content of its config.json and its tensors."""
        graph = build_llama(LlamaConfig.parse(config), weights)
        return cls(graph, decoder_config(config) if "text_config" in config else config, weights=weights)

    @property
    def embedding_outputs(self) -> list[str]:
        """The names of an encoder's outputs, the pooled one first. A model that gives logits has none."""
        names = {name for output in self.graph.outputs for name in output.get_names()}
        return [name for name in _EMBEDDING_OUTPUTS if name in names and "logits" not in names]

    @property
    def trained_context(self) -> int | None:
        """The most tokens that the config allows in one sequence."""
        return _trained_context(self.config)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        given = self.generation_config.get("eos_token_id", self.config.get("eos_token_id"))
        ids = [whole(id) for id in (given if isinstance(given, list) else [given])]
        if not all(id is None or type(id) is int for id in ids):
            raise ModelError(f"the model's eos_token_id must be a token id or a list of them, not {given!r}")
        if self.tokenizer:  # a chat model's configs often name only its base model's end
            ids.append(self.tokenizer.eos_token_id)
        return frozenset(id for id in ids if id is not None)


def load_model(name: str | os.PathLike[str]) -> ModelSource:
    """Open a folder or hub id that holds an IR, an ONNX decoder or a Llama-family checkpoint."""
    folder, file, unfetched = locate(name, check=_llama_config)
    config, files = read_json(folder / "config.json"), MappedFiles()
    if llama := _llama_config(folder, file.name):
        config = decoder_config(config)
        graph = build_llama(llama, read_checkpoint(file, files))
    else:
        if adapter := adapter_file(folder):
            warnings.warn(f"{adapter} is not applied; {file.name} is used as it was exported", stacklevel=2)
        if isinstance(decoder := config.get("text_config"), dict):
            config = decoder | {key: value for key, value in config.items() if value is not None}
        graph = text_decoder(file, lambda path: _read_graph(path, files), config)
    generation_config = read_generation_config(folder, config)
    context, max_length = _trained_context(config), generation_config.get("max_length")
    if context and isinstance(max_length, int | float) and max_length >= context:
        del generation_config["max_length"]  # the context ends an answer there anyway
    tokenizer = Tokenizer(folder) if is_listed(folder / "tokenizer.json") else None
    if tokenizer and "chat_template.jinja" in unfetched:
        tokenizer.chat_template = ""  # it may have one, so a question must not be sent as plain text
    return ModelSource(graph, config, generation_config, tokenizer, files=files, folder=folder)


def _trained_context(config: Mapping[str, Any]) -> int | None:
    for key in _CONTEXT_KEYS:
        if not isinstance(length := whole(config.get(key)), int | None):
            raise ModelError(f"{key} in config.json must be a whole number, not {length!r}")
        if length and length > 0:
            return max(length, _yarn_context(config, length))
    return None


def _yarn_context(config: Mapping[str, Any], length: int) -> int:
    """What YaRN stretches the original context to, or 0. Qwen's configs keep the shorter `length` with it."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or (rope.get("rope_type") or rope.get("type")) != "yarn":
        return 0
    key = "original_max_position_embeddings"
    original, factor = config.get(key) or rope.get(key) or length, rope.get("factor") or 1
    for name, value in ((key, original), ("factor", factor)):
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise ModelError(f"YaRN's {name} in config.json must be a positive number, not {value!r}")
    return int(original * factor)


def _llama_config(folder: Path, file_name: str) -> LlamaConfig | None:
    """How to build a graph for this file, if it is a checkpoint."""
    if file_name not in (SINGLE_FILE, SHARD_INDEX):
        return None
    refuse_adapter(folder)
    if not is_listed(folder / "config.json"):
        raise ModelError(f"{folder} has a checkpoint but no config.json")
    return LlamaConfig.parse(read_json(folder / "config.json"))


def _read_graph(file: Path, files: MappedFiles) -> ov.Model:
    core = ov.Core()
    transformations.register_ops(core)
    if file.suffix == ".xml":
        # Map the weights here, where their pages can be dropped. A failure is explained by the reading below.
        with contextlib.suppress(ModelError, OSError), explaining_read_errors(file):
            weights = ov.Tensor(files.open(file.with_suffix(".bin")), shared_memory=True)
            return own_ops(core.read_model(file.read_bytes(), weights))
    with explaining_read_errors(file):
        return own_ops(core.read_model(file))
