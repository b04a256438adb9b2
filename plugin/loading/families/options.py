"""Reads the options of a config.json, and refuses by name those that are not implemented."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from pagedcl.errors import ModelError
from pagedcl.loading.families.advice import option_advice
from pagedcl.loading.formats.generation_config import NEUTRAL_SETTINGS

# Options that do not change the logits: labels, training settings, and settings of generation.
_INERT = re.compile(
    r"_.*|.*_token_ids?|.*_version|.*dropout.*|unsloth.*|transformers\.js_config|is_llama_config"
    r"|(torch_)?dtype|initializer_range|pretraining_tp|use_cache|gradient_checkpointing|model_name"
    r"|tokenizer_class|id2label|label2id|output_.*|return_dict|attn_implementation|max_sequence_length"
    r"|chunk_size_feed_forward|is_decoder|finetuning_task|problem_type|task_specific_params|num_labels"
    r"|length_penalty|num_beam_groups|diversity_penalty|early_stopping|remove_invalid_values"
    r"|router_aux_loss_coef|cache_implementation|return_dict_in_generate|" + "|".join(NEUTRAL_SETTINGS)
)


class ConfigOptions:
    """Hands each option out once, so that those which nobody asked for can be refused."""

    def __init__(self, options: Mapping[str, Any], prefix: str = "") -> None:
        self.unread = dict(options)
        self.prefix = prefix

    def take(self, name: str, default: Any) -> Any:
        value = self.unread.pop(name, None)
        return default if value is None else value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.take(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise ModelError(f"{self.prefix}{name} in config.json must be a positive number, not {value!r}")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        value = self.number(name, default)
        if value != int(value):
            raise ModelError(f"{self.prefix}{name} in config.json must be a whole number, not {value!r}")
        return int(value)

    def flag(self, name: str) -> bool:
        return bool(self.expect(name, False, True))

    def expect(self, name: str, *implemented: Any) -> Any:
        """An option that must have one of these values. The first is its default."""
        value = self.take(name, implemented[0])
        if value not in implemented:
            self.refuse(name, value)
        return value

    def expect_architecture(self, *classes: str) -> None:
        given = self.take("architectures", None)
        if given and str(given).lower() not in (str([name.lower()]) for name in classes):
            self.refuse("architectures", given)

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise ModelError(
            f"config.json sets {self.prefix}{name} to {value!r}, which is not implemented for checkpoints"
            + option_advice(name, value)
        )

    def refuse_the_rest(self) -> None:
        for name, value in self.unread.items():
            if value not in (None, {}, []) and value is not False and not _INERT.fullmatch(name):
                self.refuse(name, value)
