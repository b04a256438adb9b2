"""The options that a model's generation config asks for."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pagedcl.engine.options import Options
from pagedcl.errors import InputError, ModelError
from pagedcl.loading.formats.files import whole
from pagedcl.loading.formats.generation_config import NEUTRAL_SETTINGS

_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ONLY_WHEN_SAMPLING = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_WHERE = "generation_config.json (or config.json)"
_SAMPLING_TOP_K = 50  # what transformers takes when a config samples and names no top_k


def default_options(config: Mapping[str, Any]) -> Options:
    """Warns, once, of the settings that would change the text and are not implemented."""
    config = {name: whole(value) for name, value in config.items() if value not in (None, [], {})}
    samples = config.get("do_sample", False)
    if samples not in (False, True):
        raise ModelError(f"{_WHERE}: do_sample must be true or false, not {samples!r}")
    given = {name: config.get(name) for name in _OPTIONS} | {"stop": config.get("stop_strings")}
    if given["top_k"] == -1:  # other engines' way to keep every token
        given["top_k"] = 0
    try:
        options = Options(temperature=1, top_k=_SAMPLING_TOP_K if samples else 0).updated(given)
    except InputError as error:
        raise ModelError(f"{_WHERE}: {error}") from error
    if ignored := _ignored(config, samples):
        warnings.warn(
            f"the model's generation config sets {', '.join(ignored)}, which pagedcl does not implement",
            stacklevel=3,
        )
    return options if samples else replace(options, temperature=0)


def _ignored(config: Mapping[str, Any], samples: bool) -> list[str]:
    harmless = {
        *_OPTIONS,
        "do_sample",
        "stop_strings",
        *(["penalty_alpha"] if samples else _ONLY_WHEN_SAMPLING),
    }
    if "max_new_tokens" in config:
        harmless.add("max_length")
    if config.get("min_length") == 1:  # every prompt is that long
        harmless.add("min_length")
    return [
        name
        for name, neutral in NEUTRAL_SETTINGS.items()
        if name not in harmless and config.get(name, neutral) != neutral
    ]
