"""The ops of a mixture of experts, which exist only while a model is compiled, and their formulas."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import openvino as ov

from pagedcl.transformations.experts.weights import describe_experts
from pagedcl.transformations.graph import shape_of
from pagedcl.transformations.ops import CustomOp
from pagedcl.weight import Weight

Attributes = Mapping[str, Any]


class Router(CustomOp):
    """Chooses `top_k` experts for each token, as `route` does.

    Inputs: logits [..., experts], and perhaps a bias (f32 [experts]) that only steers the choice.
    Outputs: ids (i32) and weights, both [..., top_k].
    """

    DEFAULTS: ClassVar[dict[str, Any]] = {
        "top_k": 1,
        "scores": "logits",  # or "softmax" or "sigmoid" of them
        "normalise": "",  # the chosen scores, by their "sum" plus epsilon, or by "softmax"
        "epsilon": 0.0,
        "scale": 1.0,
        "groups": 1,
        "top_groups": 1,
        "group_score": "max",  # or "top2", the sum of its two best keys
        "dropped_key": 0.0,  # of the experts in the other groups
    }

    @property
    def experts(self) -> int:
        return shape_of(self.input_value(0))[-1]

    @property
    def bias(self) -> np.ndarray | None:
        return self.input_value(1).get_node().data if self.get_input_size() > 1 else None

    def validate_and_infer_types(self) -> None:
        leading = list(self.get_input_partial_shape(0))[:-1]
        shape = ov.PartialShape([*leading, ov.Dimension(self.attributes["top_k"])])
        self.set_output_size(2)
        self.set_output_type(0, ov.Type.i32, shape)
        self.set_output_type(1, self.get_input_element_type(0), shape)


class Experts(CustomOp):
    """residual + the sum over a token's choices of weight * down(gated(gate(norm(x)), up(norm(x)))).

    Inputs: x [..., inputs]; ids (i32) and weights, with a row of choices for each row of x; `count` values
    for each of gate, up and down, which hold an expert each or a stack of them; then whichever it has of
    the biases of those three (f32 [experts, their outputs]), norm weight and residual.

    Gate and up may be one value. Each takes `width` of its value's rows, from its start and `step` apart.
    """

    DEFAULTS: ClassVar[dict[str, Any]] = {
        "count": 1,
        "up_transposed": False,  # gate too
        "down_transposed": False,
        "width": 0,
        "gate_start": 0,
        "up_start": 0,
        "step": 1,
        "gate": "silu",  # one of Linear's, or "clamped", which takes the next three
        "limit": 0.0,
        "alpha": 1.0,
        "offset": 0.0,
        "has_bias": False,
        "has_norm": False,
        "has_residual": False,
        "epsilon": 0.0,
    }

    @property
    def top_k(self) -> int:
        return shape_of(self.input_value(1))[-1]

    @property
    def projections(self) -> tuple[list[Weight], list[Weight], list[Weight]]:
        """Gate, up and down as they are stored: each a single stack, or a matrix for each expert."""
        values, count, options = self.input_values(), self.attributes["count"], self.attributes
        gate, up, down = (values[3 + place * count :][:count] for place in range(3))
        gates = describe_experts(gate, options["up_transposed"])
        ups = gates if up == gate else describe_experts(up, options["up_transposed"])
        return (
            [matrix.select(rows_of("gate", options)) for matrix in gates],
            [matrix.select(rows_of("up", options)) for matrix in ups],
            describe_experts(down, options["down_transposed"]),
        )

    @property
    def matrices(self) -> list[Weight]:
        return [matrix for projection in self.projections for matrix in projection]

    @property
    def biases(self) -> list[np.ndarray | None]:
        """Of gate, up and down."""
        if not self.attributes["has_bias"]:
            return [None] * 3
        return [self._after_weights(place) for place in range(3)]

    @property
    def norm(self) -> tuple[np.ndarray, float] | None:
        """The weight and epsilon of the RMSNorm that comes first."""
        if not self.attributes["has_norm"]:
            return None
        return self._after_weights(3 * self.attributes["has_bias"]), self.attributes["epsilon"]

    @property
    def residual(self) -> ov.Output | None:
        return self.input_value(self.get_input_size() - 1) if self.attributes["has_residual"] else None

    def validate_and_infer_types(self) -> None:
        down = self.get_input_shape(3 + 2 * self.attributes["count"])
        self._set_output_width(down[len(down) - (1 if self.attributes["down_transposed"] else 2)])

    def _after_weights(self, place: int) -> np.ndarray:
        return self.input_value(3 + 3 * self.attributes["count"] + place).get_node().data


def rows_of(projection: str, options: Attributes) -> slice:
    """The rows of its value that "gate" or "up" takes."""
    start, step = options[f"{projection}_start"], options["step"]
    return slice(start, start + step * options["width"], step)


def gated(gate: np.ndarray, up: np.ndarray, options: Attributes) -> np.ndarray:
    """What `Experts` gives its down projection."""
    match options["gate"]:
        case "clamped":
            gate, up = np.minimum(gate, options["limit"]), np.clip(up, -options["limit"], options["limit"])
            return gate * _sigmoid(options["alpha"] * gate) * (up + options["offset"])
        case "gelu":
            return gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2 * up
        case "gelu_tanh":
            return gate * _sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)) * up
        case "relu":
            return np.maximum(gate, 0) * up
    return gate * _sigmoid(gate) * up


def route(logits: np.ndarray, bias: np.ndarray | None, options: Attributes) -> tuple[np.ndarray, np.ndarray]:
    """The ids and weights that `Router` gives."""
    score: dict[str, Callable] = {"logits": np.asarray, "softmax": _softmax, "sigmoid": _sigmoid}
    scores = score[options["scores"]](logits)
    keys = scores if bias is None else scores + bias
    if options["groups"] > 1:
        grouped = keys.reshape(*keys.shape[:-1], options["groups"], -1)
        group_scores = np.sort(grouped)[..., -2 if options["group_score"] == "top2" else -1 :].sum(-1)
        is_kept = _best_first(group_scores).argsort() < options["top_groups"]
        keys = np.where(is_kept[..., None], grouped, options["dropped_key"]).reshape(keys.shape)
    ids = _best_first(keys)[..., : options["top_k"]]
    weights = np.take_along_axis(scores, ids, -1)
    if options["normalise"] == "sum":
        weights = weights / (weights.sum(-1, keepdims=True) + options["epsilon"])
    elif options["normalise"] == "softmax":
        weights = _softmax(weights)
    return ids, weights * options["scale"]


def _best_first(keys: np.ndarray) -> np.ndarray:
    return np.argsort(-keys, kind="stable")


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
