"""The options of one request."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from pagedcl.cl_kernels.sampling import MAX_TOP, bias_table
from pagedcl.engine.chat.options import CHAT_OPTIONS
from pagedcl.engine.stops import StopStrings
from pagedcl.errors import InputError
from pagedcl.loading.vision import TEXT_ONLY, is_media

# The kind of each numeric option, and its least and greatest values.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1e6),
    "seed": (int, -math.inf, math.inf),
    "n": (int, 1, 1024),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -100, 100),
    "frequency_penalty": (float, -100, 100),
    "logprobs": (int, 0, MAX_TOP),
    "prompt_logprobs": (int, 0, MAX_TOP),
}


class LogitBias(tuple[tuple[int, float], ...]):
    """Tokens and their biases in the order of the tokens, and the table that all requests with them share."""

    @cached_property
    def table(self) -> np.ndarray | None:
        return bias_table(dict(self)) if self else None


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 64
    temperature: float = 0  # 0 is greedy
    seed: int | None = None
    ignore_eos: bool = False
    n: int = 1  # samples for each prompt
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1  # divides the logits of tokens in the prompt or the answer
    presence_penalty: float = 0  # subtracted from the logits of tokens in the answer
    frequency_penalty: float = 0  # the same, for each time they occur
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # end the answer as the model's end token does
    logprobs: int | None = None  # how many alternatives to report beside each token
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    logit_bias: LogitBias = LogitBias()  # noqa: RUF009 (a tuple)
    prompt_logprobs: int | None = None  # as `logprobs`, for the tokens of the prompt

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        """These options with some replaced. None leaves one as it is."""
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                if is_media(name):
                    raise InputError(f"{name} is not an option: {TEXT_ONLY}")
                known = ", ".join([*names, *CHAT_OPTIONS])
                raise InputError(f"unknown option {name!r}; the options are: {known}")
        return replace(self, **{name: _checked(name, v) for name, v in changes.items() if v is not None})

    @property
    def penalizes(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


def checked_number(name: str, value: Any, kind: type, least: float, greatest: float = math.inf) -> Any:
    """`value` as an int or a float, if it is one and lies in the range."""
    of_kind = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not of_kind or not least <= value <= greatest:
        span = f" from {least:g} to {greatest:g}" if greatest < math.inf else f" of at least {least:g}"
        wanted = ("a whole number" if kind is int else "a number") + (span if least > -math.inf else "")
        raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
    return kind(value)


def _checked(name: str, value: Any) -> Any:
    if name == "stop":
        if isinstance(value, StopStrings):  # checked already, and its automaton is shared
            return value
        strings = [value] if isinstance(value, str) else value
        if not isinstance(strings, list | tuple) or not all(isinstance(s, str) and s for s in strings):
            raise InputError(
                f"stop must be a string or a list of strings, none empty, not {reprlib.repr(value)}"
            )
        return StopStrings(strings)
    if name == "stop_token_ids":
        if not isinstance(value, list | tuple | set | frozenset):
            raise InputError(f"stop_token_ids must be a list of token ids, not {type(value).__name__}")
        return frozenset(checked_number("a stop token id", token, int, 0) for token in value)
    if name == "logit_bias":
        return value if isinstance(value, LogitBias) else _logit_bias(value)
    if name == "cache_salt":
        if not isinstance(value, str):
            raise InputError(f"cache_salt must be a string, not {type(value).__name__}")
        return value
    if name == "ignore_eos":
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"ignore_eos must be True or False, not {reprlib.repr(value)}")
        return bool(value)
    return checked_number(name, value, *_RANGES[name])


def _logit_bias(given: Any) -> LogitBias:
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias must be a dict by token id, not {type(given).__name__}")
    tokens = (checked_number("a token in logit_bias", token, int, 0) for token in given)
    biases = (checked_number("a value in logit_bias", bias, float, -100, 100) for bias in given.values())
    return LogitBias(sorted(zip(tokens, biases, strict=True)))
