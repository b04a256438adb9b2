"""A decoder over a paged cache: tokens and block tables in, logits on the device out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import openvino as ov

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Rows
from pagedcl.config import Config

Integers: TypeAlias = Sequence[int] | np.ndarray


class Batch(NamedTuple):
    """The new tokens of several sequences, one after another."""

    token_ids: Integers  # [tokens]
    positions: Integers  # [tokens]
    past_lens: Integers  # [sequences]
    subsequence_begins: Integers  # [sequences + 1]
    block_indices: Integers
    block_indices_begins: Integers  # [sequences + 1]
    logit_rows: Integers  # the tokens whose logits are wanted; there may be none


class PagedDecoder:
    block_size: int
    bytes_per_block: int
    num_blocks: int
    context_limit: int
    vocabulary: int
    window: int
    weight_bytes: int

    def __init__(
        self,
        model: ov.Model,
        device: Device,
        config: Config,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        raise NotImplementedError

    def resize_cache(self, num_blocks: int) -> None:
        raise NotImplementedError

    def copy_blocks(self, sources: Integers, targets: Integers) -> None:
        raise NotImplementedError

    def step(self, batch: Batch) -> Rows:
        """Enqueue a step. Row i of the f32 result holds the logits of `logit_rows[i]`, until the next step."""
        raise NotImplementedError
