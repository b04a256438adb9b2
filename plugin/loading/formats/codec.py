"""tokenizer.json in the tokenizers library."""

import json
import warnings
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from pagedcl.errors import ModelError
from pagedcl.loading.formats.files import read_text
from pagedcl.loading.formats.tokenizer_config import TokenizerConfig

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it


class Codec:
    """A tokenizer.json as its config amends it. `tokenizer` is the library's."""

    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        content = read_text(path)
        try:
            amended = _with_llama_spaces(content, config.settings) if config.kind == "Llama" else content
            self.tokenizer = open_tokenizer(amended)
            prefix = bool(config.settings.get("add_prefix_space"))
            if config.kind in ("GPT2", "GPTNeoX", "Qwen2") and prefix != self._adds_prefix_space():
                self.tokenizer = open_tokenizer(_with_prefix_space(content, prefix))
            self.tokenizer.add_tokens(_tokens_to_add(config, self.added_tokens))
        except Exception as error:  # the library raises plain Exceptions
            raise ModelError(f"{path} is not a tokenizer: {error}") from error
        self.tokenizer.encode_special_tokens = bool(config.settings.get("split_special_tokens"))
        if unused := self._unused(config):
            warnings.warn(f"the tokenizer's settings are not all applied: {'; '.join(unused)}", stacklevel=2)

    @property
    def added_tokens(self) -> dict[str, AddedToken]:
        return {token.content: token for token in self.tokenizer.get_added_tokens_decoder().values()}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def description(self) -> dict[str, Any]:
        """The content of a tokenizer.json that needs no config."""
        return json.loads(self.tokenizer.to_str())

    def _adds_prefix_space(self) -> bool:
        return self.tokenizer.decode(self.tokenizer.encode("a", add_special_tokens=False).ids) == " a"

    def _unused(self, config: TokenizerConfig) -> list[str]:
        unused = []
        if config.settings.get("clean_up_tokenization_spaces"):
            unused.append("clean_up_tokenization_spaces, which would delete the space before a ! or a ,")
        if config.settings.get("fast_tokenizer_files"):
            unused.append("fast_tokenizer_files")
        for declared, token in config.declared.items():
            if (id := self.tokenizer.token_to_id(token.content)) != declared:
                return [*unused, f"the id {declared} for {token.content!r}, which has {id} in the vocabulary"]
        return unused


def open_tokenizer(content: str) -> Any:
    """One that neither pads nor truncates."""
    tokenizer = tokenizers.Tokenizer.from_str(content)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _tokens_to_add(config: TokenizerConfig, present: dict[str, AddedToken]) -> list[AddedToken]:
    """Those that are new or have other flags."""
    declared = [each for each in config.declared.values() if config.overrides or each.content not in present]
    wanted = present | {token.content: token for token in declared}
    for token in config.named.values():
        wanted[token.content] = _as_special(wanted.get(token.content, token))
    for token in config.extra:
        known = wanted.setdefault(token.content, token)
        if config.kind == "Qwen2":
            wanted[token.content] = _as_special(known)
    return [token for text, token in wanted.items() if text and token != present.get(text)]


def _as_special(token: AddedToken) -> AddedToken:
    if token.special:
        return token
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(token.content, special=True, **flags)


def _with_llama_spaces(content: str, settings: dict[str, Any]) -> str:
    """Llama's class decides by `add_prefix_space` and `legacy` which stretches of text begin with a space."""
    description = json.loads(content)
    if description.get("version", "1.0") != "1.0" or _SPACE not in description["model"]["vocab"]:
        return content  # a byte-level vocabulary under this class's name
    prefix = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not prefix else "always" if settings.get("legacy") else "first"
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    description |= {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    return json.dumps(description)


def _with_prefix_space(content: str, prefix: bool) -> str:
    description = json.loads(content)
    steps = description.get("pre_tokenizer") or {}
    for step in steps.get("pretokenizers", [steps]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = prefix
    return json.dumps(description)
