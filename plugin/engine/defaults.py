"""The options that a model's generation config asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pagedcl.engine.options import Options
from pagedcl.errors import InputError, ModelError

_IN_GENERATION_CONFIG = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def default_options(config: Mapping[str, Any]) -> Options:
    given = {name: config.get(name) for name in _IN_GENERATION_CONFIG}
    try:
        options = Options(temperature=1).updated({**given, "stop": config.get("stop_strings")})
    except InputError as error:
        raise ModelError(f"generation_config.json: {error}") from error
    return options if config.get("do_sample") else replace(options, temperature=0)
