"""Reading the padded batch that a stateful model takes, and refusing what pages cannot represent."""

from collections.abc import Mapping

import numpy as np

from pagedcl.cl_kernels.arrays import check_range
from pagedcl.errors import InputError
from pagedcl.transformations import PADDED_POSITIONS, TOKEN_POSITIONS, Rewrite
from pagedcl.transformations.images import KINDS
from pagedcl.transformations.report import FURTHEST_POSITIONS, LEADING_MASK, leading_mask

Inputs = Mapping[str, np.ndarray]


class NeedsDense(InputError):
    """Inputs that only the model as it is written can run."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}; a paged cache cannot represent that, so compile with OCL_PAGED_ATTENTION=False"
        )


def tokens_of(rewrite: Rewrite, inputs: Inputs) -> dict[str, np.ndarray]:
    """The inputs that hold tokens, as [batch, new, ...]. A batch of one serves every row."""
    arrays = {
        name: np.moveaxis(inputs[name], (at.batch, at.sequence), (0, 1))
        for name, at in rewrite.inputs.items()
    }
    lead = "input_ids" if "input_ids" in arrays else max(arrays, key=lambda name: len(arrays[name]))
    batch, new = arrays[lead].shape[:2]
    if not batch or not new:
        raise InputError(f"{lead} has shape {list(inputs[lead].shape)}, which holds no token")
    for name, array in arrays.items():
        if array.shape[:2] not in ((batch, new), (1, new)):
            raise InputError(
                f"{name} has shape {list(inputs[name].shape)}, but {lead} has {list(inputs[lead].shape)}"
            )
        if len(array) != batch:
            arrays[name] = np.repeat(array, batch, axis=0)
    return arrays


def beam_of(rewrite: Rewrite, inputs: Inputs, batch: int, state_batch: int) -> list[int]:
    """The row of the state that each row of the batch continues; none if there is no state."""
    name = rewrite.beam_input
    if not state_batch:
        return []
    if name is None:
        if batch != state_batch:
            raise InputError(f"the batch has {batch} rows, but the state has {state_batch}")
        return list(range(batch))
    if inputs[name].shape != (batch,):
        raise InputError(f"{name} has shape {list(inputs[name].shape)}, but the batch has {batch} rows")
    check_range(inputs[name], name, 0, state_batch)
    return inputs[name].tolist()


def mask_of(rewrite: Rewrite, inputs: Inputs, batch: int, past: int, new: int) -> np.ndarray:
    """[batch, past + new], 0 at padding."""
    if (name := rewrite.padding_input) is None:
        return np.ones((batch, past + new), bool)
    mask = inputs[name]
    if mask.shape != (batch, past + new):
        raise InputError(
            f"{name} has shape {list(mask.shape)}, not [{batch}, {past + new}]: "
            f"the state holds {past} tokens and {new} are new"
        )
    return mask


def kept_tokens(rewrite: Rewrite, inputs: Inputs, batch: int, past: int, new: int) -> np.ndarray:
    """[batch, past + new], False at padding. It refuses a step that cannot be paged."""
    name, limit = rewrite.padding_input, rewrite.context_limit
    if limit is not None and past + new > limit:
        if rewrite.limit_reason:
            raise NeedsDense(f"{past + new} tokens are more than {limit}, past which {rewrite.limit_reason}")
        raise InputError(f"{past + new} tokens are more than the model's context limit of {limit}")
    mask = mask_of(rewrite, inputs, batch, past, new)
    kept = mask != 0
    if not (mask == kept).all():
        raise NeedsDense(f"{name} holds values other than 0 and 1")
    if problem := rewrite.padding_problem(kept, new):
        raise NeedsDense(f"{name} {problem}")
    return kept


def sees_ahead(rewrite: Rewrite, inputs: Inputs, kept: np.ndarray, new: int) -> np.ndarray | None:
    """For each new token that is kept, how many later ones it sees. None if all are text."""
    name = next((name for name in rewrite.zero_inputs if inputs[name].any()), None)
    if name is None:
        return None
    kinds, images = inputs[name], rewrite.images
    if images is None:
        raise NeedsDense(f"{name} is not all zeros")
    if kinds.shape != (len(kept), new):
        raise NeedsDense(f"{name} has shape {list(kinds.shape)}, not [{len(kept)}, {new}]")
    if problem := images.problem(kinds, kept):
        raise NeedsDense(f"{name} {problem}")
    return images.sees_ahead(kinds, kept)[kept[:, -new:]]


def shown_by_kinds(rewrite: Rewrite, kinds: np.ndarray, kept: np.ndarray, new: int) -> np.ndarray:
    """[batch, past]: the cached tokens that an image may see, whatever the padding mask says."""
    if rewrite.images and kinds.shape == (len(kept), new) and np.isin(kinds, KINDS).all():
        return rewrite.images.cached_in_images(kinds, kept)
    return np.full_like(kept[:, :-new], kinds.any())


def derived_inputs(rewrite: Rewrite, tokens: Inputs, kept: np.ndarray, new: int) -> dict[str, np.ndarray]:
    """The inputs that paging may have added, as [batch, new]."""
    batch, past = len(kept), kept.shape[1] - new
    derived = {
        TOKEN_POSITIONS: np.cumsum(kept, axis=1)[:, past:] - 1,
        PADDED_POSITIONS: np.broadcast_to(np.arange(past, past + new), (batch, new)),
    }
    if rewrite.states:
        derived[LEADING_MASK] = leading_mask(kept, new)
    if rewrite.position_switch:  # the original switches the whole batch at once
        positions = tokens.get("position_ids", derived[PADDED_POSITIONS])
        derived[FURTHEST_POSITIONS] = np.full((batch, new), positions.max())
    return derived


def padded(tokens: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """[tokens, ...] spread over [batch, length, ...], with zeros where nothing was kept."""
    if len(tokens) == kept.size:
        return tokens.reshape(kept.shape + tokens.shape[1:])
    whole = np.zeros(kept.shape + tokens.shape[1:], tokens.dtype)
    whole[kept] = tokens
    return whole
