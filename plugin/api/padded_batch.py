"""Reading the padded batch that a stateful model takes, and refusing what pages cannot represent."""

from collections.abc import Mapping

import numpy as np

from pagedcl.cl_kernels.arrays import check_range
from pagedcl.errors import InputError
from pagedcl.transformations import Rewrite
from pagedcl.transformations.report import has_holes

Inputs = Mapping[str, np.ndarray]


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
    """[batch, past + new], False at padding."""
    name, limit = rewrite.padding_input, rewrite.context_limit
    if limit is not None and past + new > limit:
        raise InputError(f"{past + new} tokens are more than the model's context limit of {limit}")
    if name is None:
        return np.ones((batch, past + new), bool)
    mask = inputs[name]
    if mask.shape != (batch, past + new):
        raise InputError(
            f"{name} has shape {list(mask.shape)}, not [{batch}, {past + new}]: "
            f"the state holds {past} tokens and {new} are new"
        )
    kept = mask != 0
    if not (mask == kept).all():
        raise needs_dense(f"{name} holds values other than 0 and 1")
    if any(layer.sliding_window or layer.alibi for layer in rewrite.layers) and has_holes(kept):
        raise needs_dense(f"{name} has padding between tokens, and the model has a window or ALiBi")
    return kept


def padded(tokens: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """[tokens, ...] spread over [batch, length, ...], with zeros where nothing was kept."""
    if len(tokens) == kept.size:
        return tokens.reshape(kept.shape + tokens.shape[1:])
    whole = np.zeros(kept.shape + tokens.shape[1:], tokens.dtype)
    whole[kept] = tokens
    return whole


def needs_dense(problem: str) -> InputError:
    return InputError(
        f"{problem}; a paged cache cannot represent that, so compile with OCL_PAGED_ATTENTION=False"
    )
