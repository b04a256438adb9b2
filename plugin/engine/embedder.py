"""`pagedcl.Embedder`: a vector for each text, from an encoder."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pagedcl.api.compiled_model import CompiledModel
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.watchdog import tokens_per_step
from pagedcl.config import Config
from pagedcl.engine.options import checked_number
from pagedcl.engine.prompts import Prompt, Prompts, each_prompt, is_conversation, listed, token_ids
from pagedcl.errors import CapacityError, InputError, ModelError
from pagedcl.loading import ModelSource, load_model
from pagedcl.loading.pooling import POOLINGS, read_pooling
from pagedcl.loading.source import POOLED_OUTPUT
from pagedcl.transformations.graph import port_name

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_LENGTH_STEP = 16  # lengths are padded to a multiple, since the launches for each shape are bound anew


class Embedder:
    """An encoder on an OpenCL device. `pooling` replaces what the model's folder says."""

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str] | ModelSource,
        device: Device | str = "OCL",
        config: Mapping[Any, Any] | None = None,
        *,
        pooling: str | None = None,
    ) -> None:
        if pooling is not None and pooling not in POOLINGS:
            raise InputError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        settings = Config.parse(config)
        self.device = settings.open_device(device)
        model = folder_or_hub_id
        self._source = source = model if isinstance(model, ModelSource) else load_model(model)
        outputs = source.embedding_outputs
        if not outputs:
            raise ModelError("the model gives no embeddings; export it with `--task feature-extraction`")
        self._inputs = [port_name(port) for port in source.graph.inputs]
        if unknown := [name for name in self._inputs if name not in _INPUTS]:
            raise ModelError(f"the model has the input {unknown[0]!r}, which pagedcl cannot make from text")
        self._output = outputs[-1] if pooling else outputs[0]
        if pooling and self._output == POOLED_OUTPUT:
            raise InputError("the model's graph does its own pooling")
        self._pooling = None if self._output == POOLED_OUTPUT else pooling or _pooling_of(source)
        self.tokenizer = source.tokenizer
        # RoBERTa's table of positions has two rows that no token can use, which only its tokenizer tells.
        limits = source.trained_context, self.tokenizer and self.tokenizer.settings.get("model_max_length")
        self.max_prompt_tokens = min(
            (each for each in limits if isinstance(each, int) and 0 < each < 2**31), default=512
        )
        self._vocabulary = source.config.get("vocab_size") or 2**31
        self._batch_tokens = min(4096, tokens_per_step(self.device, settings.dtype(self.device)))
        self._model = CompiledModel(source.graph, self.device, settings)

    def embed(self, texts: Prompts, dimensions: int | None = None) -> np.ndarray:
        """f32 [texts, dimensions], each of length 1. A text is a string or token ids."""
        if dimensions is not None:
            checked_number("dimensions", dimensions, int, 1)
        rows = [self.encode(text) for text in each_prompt(texts)]
        if not rows:
            raise InputError("there is no text to embed")
        by_row: dict[int, np.ndarray] = {}
        for batch in self._batches(rows):
            vectors = self._run([rows[index] for index in batch])
            if (dimensions or 0) > vectors.shape[1]:
                raise InputError(f"dimensions is {dimensions:,}, but the model has {vectors.shape[1]:,}")
            by_row |= zip(batch, vectors[:, :dimensions], strict=True)
        vectors = np.stack([by_row[index] for index in range(len(rows))])
        if not np.isfinite(vectors).all():
            raise ModelError(
                "the model's embeddings are not finite: it may need INFERENCE_PRECISION_HINT f32"
            )
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def encode(self, text: Prompt) -> list[int]:
        """The token ids that the model reads. A text that is too long is refused, never cut."""
        if is_conversation(text := listed(text)):
            raise InputError("a text to embed is a string or a list of token ids, not messages")
        tokens = token_ids(text, self.tokenizer, self._vocabulary)
        if len(tokens) > self.max_prompt_tokens:
            raise CapacityError(
                f"the text has {len(tokens):,} tokens; the model reads {self.max_prompt_tokens:,}"
            )
        return tokens

    def _batches(self, rows: list[list[int]]) -> Iterator[list[int]]:
        """Texts of like length go together, the longest first."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while order:
            # Without a mask, padding would change the result.
            count = (
                max(self._batch_tokens // len(rows[order[0]]), 1) if "attention_mask" in self._inputs else 1
            )
            yield order[:count]
            del order[:count]

    def _run(self, rows: list[list[int]]) -> np.ndarray:
        lengths, width = np.array([len(row) for row in rows]), len(rows[0])
        if "attention_mask" in self._inputs:
            width = min(-(-width // _LENGTH_STEP) * _LENGTH_STEP, self.max_prompt_tokens)
        mask = np.arange(width) < lengths[:, None]
        ids = np.full(mask.shape, self._source.config.get("pad_token_id") or 0)
        ids[mask] = np.concatenate(rows)
        values = dict(zip(_INPUTS, (ids, mask * 1, 0 * ids, mask * np.arange(width)), strict=True))
        results = self._model.infer_new_request({name: values[name] for name in self._inputs})
        states = results[self._output].astype(np.float32)
        if self._pooling == "mean":  # its length does not matter
            return states.sum(axis=1, where=mask[..., None])
        if self._pooling:
            return states[np.arange(len(rows)), lengths - 1 if self._pooling == "last" else 0]
        return states


def _pooling_of(source: ModelSource) -> str:
    if source.folder and (pooling := read_pooling(source.folder)):
        return pooling
    warnings.warn(
        "the model does not say how to pool, so the mean is taken; see its model card", stacklevel=3
    )
    return "mean"
