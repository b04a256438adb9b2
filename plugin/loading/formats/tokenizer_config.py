"""What the files beside tokenizer.json add to it, read in the order in which transformers reads them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from pagedcl.errors import ModelError
from pagedcl.loading.formats.files import is_listed, read_json, read_text

TEMPLATE_FILES = ("additional_chat_templates/default.jinja", "chat_template.jinja")  # the first one wins

_END = "<|endoftext|>"
# transformers' tokenizer classes: the model types that use each, and the tokens that it names by default.
_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "Llama": ("", {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "Qwen2": ("qwen.*", dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)),
    "GPT2": (
        "gpt2|gptj|gpt_neo|gpt_bigcode|codegen|granite.*|opt|phi|starcoder2",
        dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
    ),
    "GPTNeoX": (
        "gpt_neox|mpt|olmo|olmo2|olmoe|stablelm",
        dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END) | {"pad_token": "<|padding|>"},
    ),
    "Gemma": ("gemma.*", {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}),
    "plain": ("mi[sx]tral.*|ministral.*|phi3|phimoe|deepseek.*|glm.*|olmo3", {}),
}
_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerConfig:
    kind: str  # a key of _CLASSES
    settings: dict[str, Any]
    declared: dict[int, AddedToken]  # by the ids that the files give them
    overrides: bool  # whether their flags replace those in tokenizer.json
    named: dict[str, AddedToken]  # bos_token and the like, which templates can print
    extra: list[AddedToken]  # special tokens without a name

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfig":
        settings = read_json(folder / "tokenizer_config.json")
        kind = _kind(settings, read_json(folder / "config.json"))
        overrides = "added_tokens_decoder" in settings
        if not overrides:  # the older layout
            settings |= read_json(folder / "special_tokens_map.json")
        try:
            named, extra = _special_tokens(_CLASSES[kind][1] | settings)
            if overrides:
                entries = (settings["added_tokens_decoder"] or {}).items()
                declared = {int(id): _token(entry, special=False) for id, entry in entries}
            else:
                special = {token.content for token in (*named.values(), *extra)}
                entries = read_json(folder / "added_tokens.json").items()
                declared = {int(id): _token(text, special=text in special) for text, id in entries}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"the tokenizer's settings in {folder} list a token wrongly: {error}") from error
        return cls(kind, settings, dict(sorted(declared.items())), overrides, named, extra)


def read_chat_template(folder: Path, config: TokenizerConfig) -> str | None:
    """None if the model has no template, and "" if it has templates but none to use by default."""
    for name in TEMPLATE_FILES:
        if is_listed(folder / name):
            return read_text(folder / name)
    template = config.settings.get("chat_template")
    if template is None:  # models that also read images keep it here
        template = read_json(folder / "chat_template.json").get("chat_template")
    if template is None:
        return "" if is_listed(folder / "additional_chat_templates") else None
    if isinstance(template, list):
        template = {each.get("name"): each.get("template") for each in template if isinstance(each, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else ""


def _kind(settings: dict[str, Any], model_config: dict[str, Any]) -> str:
    """The class that the files name, unless the model's type calls for another."""
    model_type = str(model_config.get("model_type"))
    usual = next((kind for kind, (types, _) in _CLASSES.items() if re.fullmatch(types, model_type)), None)
    name = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not name:
        return usual or "plain"
    named = str(name).removesuffix("Fast").removesuffix("Tokenizer")
    return named if named in _CLASSES and usual in (None, named) else "plain"


def _special_tokens(settings: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Both in the order in which new ones get their ids."""
    named = {name: settings.get(name) for name in (*_NAMED, *settings) if name.endswith("_token")}
    extra: list[Any] = []
    for name in "extra_special_tokens", "additional_special_tokens":
        if isinstance(listed := settings.get(name) or [], dict):
            named |= listed
        else:
            extra += [listed] if isinstance(listed, str) else listed
    return (
        {name: _token(entry, special=True) for name, entry in named.items() if isinstance(entry, str | dict)},
        [_token(entry, special=True) for entry in extra],
    )


def _token(entry: str | dict[str, Any], special: bool) -> AddedToken:
    fields: dict[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    flags = {name: bool(fields[name]) for name in _FLAGS if name in fields}
    flags["special"] = special or flags.get("special", False)
    return AddedToken(fields["content"], **{"normalized": not flags["special"], **flags})
