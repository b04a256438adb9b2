"""Our ops. A VersionedOp is saved with a model; the others exist only while one is compiled."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
import openvino as ov

from pagedcl.errors import ModelError
from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.lifetime import FreeableOp
from pagedcl.transformations.weights import describe_weight
from pagedcl.weight import Weight

FORMAT_VERSION = 1


class CustomOp(FreeableOp):
    """An op whose attributes are the keys of DEFAULTS, read as `node.attributes[name]`."""

    DEFAULTS: ClassVar[dict[str, Any]] = {}

    def __init__(self, inputs: Sequence[ov.Output] | None = None, **attributes: Any) -> None:
        super().__init__()
        # The IR reader parses each attribute as the type it finds here, so keep the defaults' types.
        given = {name: type(self.DEFAULTS[name])(value) for name, value in attributes.items()}
        self.attributes = self.DEFAULTS | given
        if inputs is not None:
            self.set_arguments(list(inputs))
            self.constructor_validate_and_infer_types()

    def clone_with_new_inputs(self, inputs: Sequence[ov.Output]) -> "CustomOp":
        return type(self)(inputs, **self.attributes)

    def visit_attributes(self, visitor: Any) -> bool:
        visitor.on_attributes(self.attributes)
        return True

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def _set_output_width(self, width: int) -> None:
        """The output is like the first input, but for its last axis."""
        leading = list(self.get_input_partial_shape(0))[:-1]
        shape = ov.PartialShape([*leading, ov.Dimension(width)])
        self.set_output_type(0, self.get_input_element_type(0), shape)


class VersionedOp(CustomOp):
    """An op that is saved with a model, and so has the attribute format_version."""

    INPUTS: ClassVar[tuple[str, ...]]

    def __init__(self, inputs: Sequence[ov.Output] | None = None, **attributes: Any) -> None:
        # The IR reader passes nothing, so a file without a version keeps 0 and is refused.
        if inputs is not None:
            attributes.setdefault("format_version", FORMAT_VERSION)
        super().__init__(inputs, **attributes)

    def check_format(self) -> None:
        name, version = type(self).__name__, self.attributes["format_version"]
        if version != FORMAT_VERSION:
            raise ModelError(
                f"{name} has format version {version}, and this pagedcl reads version "
                f"{FORMAT_VERSION}: transform the original model again"
            )
        if self.get_input_size() != len(self.INPUTS):
            raise ModelError(f"{name} takes {len(self.INPUTS)} inputs, not {self.get_input_size()}")


class PagedAttention(VersionedOp):
    """Appends the step's keys and values to a paged cache, then attends causally.

    query, key and value are [tokens, heads * size], and so is the output. The caches are opaque.
    alibi_slopes and sinks are f32 [num_heads], or empty. A window or soft cap of 0 means none.
    With a `chunk_size`, a token sees only the keys whose position // chunk_size is the same as its own.
    Without `write_kv_cache` it appends nothing: an earlier node has put the step into the same caches.
    """

    INPUTS = (
        "query",
        "key",
        "value",
        "key_cache",
        "value_cache",
        "past_lens",
        "subsequence_begins",
        "block_indices",
        "block_indices_begins",
        "alibi_slopes",
        "sinks",
    )
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "format_version": 0,
        "num_heads": 0,
        "num_kv_heads": 0,
        "k_head_size": 0,
        "v_head_size": 0,
        "scale": 0.0,
        "sliding_window": 0,
        "softcap": 0.0,
        "write_kv_cache": True,
        "chunk_size": 0,
    }

    @property
    def alibi_slopes(self) -> np.ndarray | None:
        return self._per_head("alibi_slopes")

    @property
    def sinks(self) -> np.ndarray | None:
        return self._per_head("sinks")

    def validate_and_infer_types(self) -> None:
        self.check_format()
        self._check_attributes()
        heads, kv_heads = self.attributes["num_heads"], self.attributes["num_kv_heads"]
        k_size, v_size = self.attributes["k_head_size"], self.attributes["v_head_size"]
        for index, width in enumerate((heads * k_size, kv_heads * k_size, kv_heads * v_size)):
            shape = self.get_input_partial_shape(index)
            if not shape.compatible(ov.PartialShape([-1, width])):
                raise ModelError(f"PagedAttention's {self.INPUTS[index]} is {shape}, not [tokens,{width}]")
        self._set_output_width(heads * v_size)

    def _check_attributes(self) -> None:
        values = self.attributes
        for name in ("num_heads", "num_kv_heads", "k_head_size", "v_head_size"):
            if values[name] < 1:
                raise ModelError(f"PagedAttention's {name} must be positive, not {values[name]}")
        for name in ("sliding_window", "softcap", "chunk_size"):
            if not values[name] >= 0:
                raise ModelError(f"PagedAttention's {name} must be 0 or more, not {values[name]}")
        if values["num_heads"] % values["num_kv_heads"]:
            raise ModelError("PagedAttention's num_heads must be a multiple of num_kv_heads")

    def _per_head(self, name: str) -> np.ndarray | None:
        values = constant_value(self.input_value(self.INPUTS.index(name)))
        if values is None or values.size not in (0, self.attributes["num_heads"]):
            raise ModelError(f"PagedAttention's {name} must be a constant, empty or with one value a head")
        return values.astype(np.float32).ravel() if values.size else None


class RecurrentOp(VersionedOp):
    """Runs over each sequence's new tokens in order, from the f32 state in its slot, which it updates.

    The last four inputs are `state`, which is opaque, and three i32 tables: `state_slots` and `past_lens`
    [sequences], and `subsequence_begins` [sequences + 1]. A sequence with a past of 0 starts from zeros.
    """

    STATE_INPUTS = ("state", "state_slots", "past_lens", "subsequence_begins")

    @property
    def state_shape(self) -> tuple[int, ...]:
        """What one slot holds."""
        raise NotImplementedError

    @property
    def widths(self) -> tuple[int, ...]:
        """The second axis of each input that is [tokens, width]. Those come first."""
        raise NotImplementedError

    @property
    def state(self) -> ov.Output:
        return self.input_value(self.INPUTS.index("state"))

    def _check(self, *sizes: str) -> None:
        self.check_format()
        name = type(self).__name__
        for size in sizes:
            if self.attributes[size] < 1:
                raise ModelError(f"{name}'s {size} must be positive, not {self.attributes[size]}")
        for index, width in enumerate(self.widths):
            shape = self.get_input_partial_shape(index)
            if not shape.compatible(ov.PartialShape([-1, width])):
                raise ModelError(f"{name}'s {self.INPUTS[index]} is {shape}, not [tokens,{width}]")

    def _require_multiple(self, heads: str, groups: str) -> None:
        if self.attributes[heads] % self.attributes[groups]:
            raise ModelError(f"{type(self).__name__}'s {heads} must be a multiple of {groups}")

    def _constant(self, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
        values = constant_value(self.input_value(self.INPUTS.index(name)))
        if values is None or values.shape not in shapes:
            raise ModelError(f"{type(self).__name__}'s {name} must be a constant of shape {list(shapes[0])}")
        return values.astype(np.float32)


class CausalConv(RecurrentOp):
    """A short convolution along the sequence, of each channel by itself.

        out[t] = activation(bias + sum over j of weight[:, j] * x[t - (taps - 1) + j])

    x is [tokens, channels], weight f32 [channels, taps], and bias f32 [channels] or empty. The activation is
    "silu" or "". The state is the last `history` rows of x, oldest first: taps - 1 of them, or more.
    """

    INPUTS = ("x", "weight", "bias", *RecurrentOp.STATE_INPUTS)
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "format_version": 0,
        "channels": 0,
        "taps": 0,
        "history": 0,
        "activation": "",
    }

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.attributes["history"], self.attributes["channels"]

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.attributes["channels"],)

    @property
    def weight(self) -> np.ndarray:
        return self._constant("weight", (self.attributes["channels"], self.attributes["taps"]))

    @property
    def bias(self) -> np.ndarray | None:
        values = self._constant("bias", (self.attributes["channels"],), (0,))
        return values if values.size else None

    def validate_and_infer_types(self) -> None:
        self._check("channels", "taps", "history")
        if self.attributes["history"] < self.attributes["taps"] - 1:
            raise ModelError("CausalConv's history must be at least taps - 1")
        if (activation := self.attributes["activation"]) not in ("", "silu"):
            raise ModelError(f"CausalConv's activation must be 'silu' or empty, not {activation!r}")
        self._set_output_width(self.attributes["channels"])


class GatedDeltaRule(RecurrentOp):
    """Linear attention. Each value head has a state S [k_head_size, v_head_size], and for each token:

        S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  out = scale * q @ S

    query, key, value and the output are [tokens, heads * size]; log_decay and beta are [tokens, num_v_heads].
    Consecutive value heads share a head of query and key. With `normalize`, those heads are first divided
    by sqrt(sum of their squares + epsilon).
    """

    INPUTS = ("query", "key", "value", "log_decay", "beta", *RecurrentOp.STATE_INPUTS)
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "format_version": 0,
        "num_k_heads": 0,
        "num_v_heads": 0,
        "k_head_size": 0,
        "v_head_size": 0,
        "scale": 1.0,
        "normalize": False,
        "epsilon": 0.0,
    }

    @property
    def state_shape(self) -> tuple[int, ...]:
        return tuple(self.attributes[name] for name in ("num_v_heads", "k_head_size", "v_head_size"))

    @property
    def widths(self) -> tuple[int, ...]:
        heads, k_size, v_size = self.state_shape
        keys = self.attributes["num_k_heads"] * k_size
        return keys, keys, heads * v_size, heads, heads

    def validate_and_infer_types(self) -> None:
        self._check("num_k_heads", "num_v_heads", "k_head_size", "v_head_size")
        self._require_multiple("num_v_heads", "num_k_heads")
        if not (epsilon := self.attributes["epsilon"]) >= 0:
            raise ModelError(f"GatedDeltaRule's epsilon must be 0 or more, not {epsilon}")
        self._set_output_width(self.widths[2])


class SelectiveScan(RecurrentOp):
    """Mamba-2's scan. Each head has a state S [head_size, state_size], and for each token:

        S = exp(log_decay) * S + dt * outer(x, b);  out = S @ c

    x and the output are [tokens, num_heads * head_size], b and c [tokens, num_groups * state_size], and
    log_decay and dt [tokens, num_heads]. Consecutive heads share a group.
    """

    INPUTS = ("x", "b", "c", "log_decay", "dt", *RecurrentOp.STATE_INPUTS)
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "format_version": 0,
        "num_heads": 0,
        "num_groups": 0,
        "head_size": 0,
        "state_size": 0,
    }

    @property
    def state_shape(self) -> tuple[int, ...]:
        return tuple(self.attributes[name] for name in ("num_heads", "head_size", "state_size"))

    @property
    def widths(self) -> tuple[int, ...]:
        heads, head_size, state_size = self.state_shape
        grouped = self.attributes["num_groups"] * state_size
        return heads * head_size, grouped, grouped, heads, heads

    def validate_and_infer_types(self) -> None:
        self._check("num_heads", "num_groups", "head_size", "state_size")
        self._require_multiple("num_heads", "num_groups")
        self._set_output_width(self.widths[0])


class RMSNorm(CustomOp):
    """x / sqrt(mean(x * x) + epsilon) * weight over the last axis. Inputs: x, weight (f32 [size])."""

    DEFAULTS: ClassVar[dict[str, Any]] = {"epsilon": 0.0}

    @property
    def weight(self) -> np.ndarray:
        return self.input_value(1).get_node().data


class RoPE(CustomOp):
    """Rotates the start of each head: x * cos + partner(x) * sin. The rest of a head is copied.

    Inputs: x [..., heads * head_size], and cos and sin [..., rotary], whose leading axes broadcast
    to those of x. The partners of elements i and j = i + rotary / 2 are -x[j] and x[i].
    With `interleaved`, i is even and j = i + 1.
    """

    DEFAULTS: ClassVar[dict[str, Any]] = {"head_size": 0, "interleaved": False}


class Linear(CustomOp):
    """gate(norm(x) @ stacked weights + bias) + residual, over the last axis of x.

    Inputs: x, `count` weights of one format, then whichever of bias (f32 [stacked outputs]), norm
    weight (f32 [inputs]) and residual (shaped like the output) it has. A weight is [outputs, inputs],
    or the reverse if `transposed`. With a `gate` ("silu", "gelu", "gelu_tanh" or "relu") the stacked
    outputs are two halves, and the result is gate(first) * second.
    """

    DEFAULTS: ClassVar[dict[str, Any]] = {
        "count": 1,
        "transposed": False,
        "has_bias": False,
        "has_norm": False,
        "has_residual": False,
        "epsilon": 0.0,
        "gate": "",
    }

    @property
    def weights(self) -> list[ov.Output]:
        return self.input_values()[1 : 1 + self.attributes["count"]]

    @property
    def matrices(self) -> list[Weight]:
        """The weights as they are stored, each seen as [outputs, inputs]."""
        described = [describe_weight(weight, self.attributes["transposed"]) for weight in self.weights]
        return [weight for weight in described if weight is not None]

    @property
    def bias(self) -> np.ndarray | None:
        if not self.attributes["has_bias"]:
            return None
        return self.input_value(1 + self.attributes["count"]).get_node().data

    @property
    def norm(self) -> tuple[np.ndarray, float] | None:
        """The weight and epsilon of the RMSNorm that comes first."""
        if not self.attributes["has_norm"]:
            return None
        weight = self.input_value(1 + self.attributes["count"] + self.attributes["has_bias"])
        return weight.get_node().data, self.attributes["epsilon"]

    @property
    def gate(self) -> str | None:
        return self.attributes["gate"] or None

    @property
    def residual(self) -> ov.Output | None:
        return self.input_values()[-1] if self.attributes["has_residual"] else None

    def validate_and_infer_types(self) -> None:
        axis = int(self.attributes["transposed"])
        stacked = sum(weight.get_shape()[axis] for weight in self.weights)
        self._set_output_width(stacked // 2 if self.gate else stacked)


def register_ops(core: ov.Core) -> None:
    """Lets the core read saved models that hold PagedAttention and the recurrent ops."""
    for op in (PagedAttention, CausalConv, GatedDeltaRule, SelectiveScan):
        core.add_extension(extension_of(op))


extension_of: Callable[[type], ov.OpExtension] = cache(ov.OpExtension)  # each makes an op that is never freed
