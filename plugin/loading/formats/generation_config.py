"""The settings of generation, which older models keep in config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pagedcl.loading.formats.files import is_listed, read_json

# The settings with which transformers chooses tokens, each with the value at which it does nothing.
NEUTRAL_SETTINGS: dict[str, Any] = {
    "max_new_tokens": None,
    "stop_strings": None,
    "do_sample": False,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "max_length": 20,  # transformers' default, which it used to save in every config
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": None,
    "force_words_ids": None,
    "constraints": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "dola_layers": None,
    "token_healing": False,
    "watermarking_config": None,
}


def read_generation_config(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """generation_config.json, or without that file, the same settings from the model's config."""
    if is_listed(folder / "generation_config.json"):
        return read_json(folder / "generation_config.json")
    return {name: value for name, value in config.items() if name in NEUTRAL_SETTINGS}
