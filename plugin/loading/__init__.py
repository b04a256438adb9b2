"""From a folder or a hub id to a decoder's graph, its tokenizer and its settings."""

from pagedcl.loading.families.llama_config import LlamaConfig
from pagedcl.loading.source import ModelSource, load_model
from pagedcl.loading.tokenizer import Tokenizer

__all__ = ["LlamaConfig", "ModelSource", "Tokenizer", "load_model"]
