"""What the rewrite to PagedAttention did, and what a runtime must know to feed the result."""

from dataclasses import dataclass, field

import numpy as np
import openvino as ov

from pagedcl.transformations.images import Images

# Inputs that the rewrite adds, both i64 [tokens], where a model works out positions for itself.
TOKEN_POSITIONS = "token_positions"  # how many unpadded tokens come before each in its sequence
PADDED_POSITIONS = "padded_positions"  # the same, counting padding too
# i64 [tokens], where RoPE changes with the length: the furthest position that is read with each token.
FURTHEST_POSITIONS = "furthest_positions"
LEADING_MASK = "leading_mask"  # i64 [tokens], only in a model paged for padded batches: see leading_mask
STATE_SLOTS = "state_slots"  # i32 [sequences], in a model with recurrent ops: where each one's state is


@dataclass(frozen=True)
class TokenAxes:
    """Where the tokens lie in an input or output of the original model.

    The paged model's tensor is np.moveaxis(original, (batch, sequence), (0, 1))[unpadded].
    """

    batch: int
    sequence: int


@dataclass(frozen=True)
class Cache:
    """One tensor of keys or values that the original model carried from step to step."""

    name: str  # the variable's id, or the name of the past input
    axes: tuple[int, ...] = (0, 1, 2, 3)  # state.transpose(axes) is [batch, heads, length, size]
    is_variable: bool = True


@dataclass(frozen=True)
class LayerReport:
    """One attention layer. `reason` says why it was left as it was, and is None if it is paged."""

    name: str
    num_heads: int = 0
    num_kv_heads: int = 0
    k_head_size: int = 0
    v_head_size: int = 0
    sliding_window: int = 0
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    key_cache: Cache | None = None
    value_cache: Cache | None = None
    shares_cache: bool = False  # it reads an earlier layer's keys and values, and has none of its own
    chunk_size: int = 0
    reason: str | None = None


@dataclass(frozen=True)
class StateReport:
    """One recurrent op, and the state of fixed size that it keeps for each sequence."""

    name: str
    op: str  # CausalConv, GatedDeltaRule or SelectiveScan
    shape: tuple[int, ...]  # of one slot, in f32
    variable: str | None = None  # the id of the original's variable, unless the model was paged already
    axes: tuple[int, ...] = ()  # variable.transpose(axes) is [batch, *shape]


@dataclass(frozen=True)
class Rewrite:
    """A new model and its report. Either every layer is paged or none is.

    Of the layers with a cache of their own, the Nth writes key_cache.N and value_cache.N. states[N] is the
    op that reads state.N. The fields from `inputs` to `beam_input` describe the original's interface, and
    are empty if it was paged already.
    """

    model: ov.Model
    layers: tuple[LayerReport, ...]
    context_limit: int | None = None  # the longest sequence for which the rewrite was verified
    inputs: dict[str, TokenAxes] = field(default_factory=dict)  # those that hold tokens, by name
    outputs: dict[int, TokenAxes] = field(default_factory=dict)  # by the original's index, in order
    padding_input: str | None = None  # [batch, past + new], 0 at the tokens to drop
    beam_input: str | None = None
    states: tuple[StateReport, ...] = ()
    padding_reaches_state: bool = False  # the original does not hide padding from its recurrent layers
    zero_inputs: tuple[str, ...] = ()  # left out of the paged model, which is right only while they are 0
    position_switch: int | None = None  # the model changes where FURTHEST_POSITIONS is this or more
    limit_reason: str | None = None  # what cannot be paged past context_limit; None if the model ends there
    images: Images | None = None  # the masks that make up for a zero input that is not 0, if any are proved

    @property
    def paged(self) -> bool:
        return bool(self.layers) and all(layer.reason is None for layer in self.layers)

    @property
    def reason(self) -> str | None:
        """Why the model is not paged, or None if it is."""
        if not self.layers and self.model.get_variables():
            return "the model has no attention that pagedcl recognises, and a state is paged only beside some"
        if not self.layers:
            return "the model has no attention in a form that pagedcl recognises"
        return next((layer.reason for layer in self.layers if layer.reason), None)

    def padding_problem(self, kept: np.ndarray, new: int) -> str | None:
        """Why the padding of this boolean [batch, past + new] cannot be dropped, or None if it can."""
        if any(layer.sliding_window or layer.alibi for layer in self.layers) and has_holes(kept):
            return "has padding between tokens, and the model has a window or ALiBi"
        if any(0 < layer.chunk_size < kept.shape[1] for layer in self.layers) and not kept.all():
            return "has padding, and is longer than the chunks that the model attends within"
        if not self.states:
            return None
        has_begun = np.logical_or.accumulate(kept, axis=1)
        if (has_begun & ~kept)[:, -new:].any():
            return "has padding after or between tokens, and the model has recurrent layers"
        if self.padding_reaches_state and not has_begun[:, max(kept.shape[1] - new - 1, 0)].all():
            return "starts with padding, which this export lets into its recurrent layers"
        starts_alone = new == 1 and not kept[:, -1].all()
        if starts_alone and any(LEADING_MASK in port.get_names() for port in self.model.inputs):
            return "has padding in a step of one token, which this export lets into its recurrent layers"
        return None


def leading_mask(kept: np.ndarray, new: int) -> np.ndarray:
    """[batch, new]: what some exports multiply the new tokens by, given `kept` of [batch, past + new].

    They take the start of the padding mask, whatever the past is, and nothing in a step of one token.
    """
    return (kept[:, :new] | (new == 1)).astype(np.int64)


def furthest_in_sequence(position_ids: np.ndarray, subsequence_begins: np.ndarray) -> np.ndarray:
    """FURTHEST_POSITIONS for a step that holds whole prompts: each sequence's greatest position."""
    furthest = position_ids.reshape(len(position_ids), -1).max(axis=1)
    for tokens in np.split(furthest, subsequence_begins):
        tokens[:] = tokens.max(initial=0)
    return furthest


def has_holes(kept: np.ndarray) -> bool:
    """Whether padding lies between two tokens of a row of this boolean [batch, length].

    Dropping it would change their distance, so a layer with a window or ALiBi is not proved for that.
    """
    runs = kept[:, 0] + np.count_nonzero(kept[:, 1:] & ~kept[:, :-1], axis=1)
    return bool((runs > 1).any())
