"""Choosing each token's experts from the router's logits."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.experts.choices import Choices
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.errors import InputError

MAX_EXPERTS = 1024  # route.cl holds four lists of them in local memory
_NAMES = {  # in the order of route.cl's enums
    "scores": ("softmax", "sigmoid", "logits"),
    "normalise": (None, "sum", "softmax"),
    "group_score": ("max", "top2"),
}
_ROUTING = struct.Struct("2q5i3f")  # route.cl's
_WORK_GROUP = 128


@dataclass(frozen=True)
class Routing:
    """A token chooses the `top_k` experts with the best keys, and weighs them by their scores.

    `scores` are the logits as they are, or their softmax or sigmoid. A key is a score plus the router's bias.
    Of equal keys the lower id wins, and NaN counts as minus infinity.

    The experts form `groups` equal runs. Only the best `top_groups` of them keep their keys, and the others'
    become `dropped_key`. A group counts by its best key ("max") or the sum of its best two ("top2").

    `normalise` divides the chosen scores by their "sum" plus `epsilon`, or takes their "softmax". They are
    then multiplied by `scale`.
    """

    experts: int
    top_k: int
    scores: str = "softmax"
    normalise: str | None = None
    epsilon: float = 0
    scale: float = 1
    groups: int = 1
    top_groups: int = 1
    group_score: str = "max"
    dropped_key: float = 0

    def __post_init__(self) -> None:
        for field, names in _NAMES.items():
            if getattr(self, field) not in names:
                raise InputError(f"{field} must be one of {names}, not {getattr(self, field)!r}")
        if not 1 <= self.top_k <= self.experts <= MAX_EXPERTS:
            raise InputError(
                f"cannot choose {self.top_k} of {self.experts} experts; a router has up to {MAX_EXPERTS:,}"
            )
        if not 1 <= self.top_groups <= self.groups or self.experts % self.groups:
            raise InputError(
                f"cannot keep {self.top_groups} of {self.groups} equal groups of {self.experts} experts"
            )
        if self.group_score == "top2" and self.groups == self.experts:
            raise InputError("a group of one expert has no best two")
        if math.isnan(self.dropped_key):
            raise InputError("dropped_key must not be NaN")


class Router:
    """A routing on the device. `bias` has a value for each expert."""

    def __init__(self, device: Device, routing: Routing, bias: np.ndarray | None = None) -> None:
        if bias is not None and np.size(bias) != routing.experts:
            raise InputError(f"the router's bias must have {routing.experts} values, not {np.size(bias)}")
        self._device, self.routing = device, routing
        self._bias = None if bias is None else device.upload(np.asarray(bias, np.float32))
        self.nbytes = 0 if bias is None else 4 * routing.experts

    def bind(self, tokens: int, logits: Rows, ids: Rows, weights: Rows) -> list[Launch]:
        """From `logits` [tokens, experts] to i32 `ids` and f32 `weights` [tokens, top_k], best first."""
        if not tokens:
            return []
        routing, caps = self.routing, self._device.caps
        work_group = 1 if caps.is_cpu else min(_WORK_GROUP, caps.max_work_group)
        capacity = round_up(routing.experts, _WORK_GROUP)
        program = self._device.build(
            "experts/route.cl",
            defines={"LOGITS": logits.dtype, "CAPACITY": capacity, "WORK_GROUP": work_group},
        )
        scores, normalise, group_score = (
            names.index(getattr(routing, each)) for each, names in _NAMES.items()
        )
        settings = _ROUTING.pack(
            logits.offset, logits.stride, scores, normalise, routing.groups, routing.top_groups, group_score,
            routing.epsilon, routing.scale, routing.dropped_key,
        )  # fmt: skip
        choices = Choices(tokens, routing.top_k, routing.experts, ids, weights)
        arguments = [logits.buffer, self._bias, settings, *choices.arguments()]
        return [Launch(program, "route", arguments, (tokens * work_group,), (work_group,))]
