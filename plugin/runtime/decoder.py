"""A decoder over a paged cache: tokens and block tables in, logits on the device out."""

import math
from typing import NamedTuple

import openvino as ov

from pagedcl import transformations
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.config import Config
from pagedcl.errors import ModelError
from pagedcl.lowering.graph import Progress
from pagedcl.runtime.executable import Executable
from pagedcl.runtime.paged_runner import POSITIONS, Bucket, Feed, Integers, PagedRunner
from pagedcl.transformations.graph import shape_of

_UNLIMITED = 2**31 - 1


class Batch(NamedTuple):
    """The new tokens of several sequences, one after another."""

    token_ids: Integers  # [tokens]
    positions: Integers  # [tokens]
    past_lens: Integers  # [sequences]
    subsequence_begins: Integers  # [sequences + 1]
    block_indices: Integers
    block_indices_begins: Integers  # [sequences + 1]
    logit_rows: Integers  # the tokens whose logits are wanted; there may be none


_FIELD_OF_INPUT = {
    "input_ids": "token_ids",
    **dict.fromkeys(POSITIONS, "positions"),
    transformations.LOGIT_ROWS: "logit_rows",
}


class PagedDecoder:
    """The model behind the generation engine. The cache has no blocks until `resize_cache` is called."""

    def __init__(
        self, model: ov.Model, device: Device, config: Config, progress: Progress | None = None
    ) -> None:
        rewrite = transformations.page_attention(model)
        if not rewrite.paged:
            raise ModelError(f"the model cannot run on a paged cache: {rewrite.reason}")
        transformations.select_logit_rows(rewrite.model)
        executable = Executable(rewrite.model, device, config, progress)
        self._runner = runner = PagedRunner(executable, rewrite.context_limit)
        names = [each.name for each in runner.inputs]
        if "input_ids" not in names or not set(names) <= set(_FIELD_OF_INPUT):
            raise ModelError(
                f"generating needs a model of input_ids and position_ids, not of {', '.join(names)}"
            )
        self._fields = [Batch._fields.index(_FIELD_OF_INPUT[name]) for name in names]

        limits = [runner.limits.get(each.position) for each in runner.inputs if each.name in POSITIONS]
        windows = [layer.sliding_window for layer in rewrite.layers]
        self.device = device
        self.block_size = runner.block_size
        self.bytes_per_block: int = sum(layer.bytes_per_block for layer in runner.layers)
        self.context_limit: int = min(filter(None, [rewrite.context_limit, *limits, _UNLIMITED]))
        self.vocabulary: int = math.prod(shape_of(executable.model.output(0))[1:])
        self.window = max(windows) if all(windows) else 0  # how far back any layer looks; 0 is all the way
        self.weight_bytes = executable.weight_bytes

    @property
    def num_blocks(self) -> int:
        return self._runner.num_blocks

    def resize_cache(self, num_blocks: int) -> None:
        """The blocks that remain keep their content."""
        self._runner.resize(num_blocks)

    def copy_blocks(self, sources: Integers, targets: Integers) -> None:
        self._runner.copy_blocks(sources, targets)

    def step(self, batch: Batch, feed: Feed | None = None) -> Rows:
        """Enqueue a step, without waiting. Row i of the result is for `logit_rows[i]`, until the next step.

        Token ids are not checked: `feed(buffer, offset)` may still replace them, as int32 on the device.
        """
        values = [batch[field] for field in self._fields]
        logits = self._runner.run(values, batch[2:6], len(batch.logit_rows), feed)[0]
        return Rows(logits.storage.buffer, "f32", self.vocabulary, int(logits.offset))

    def launches(self, tokens: int, sequences: int, logit_rows: int) -> list[Launch]:
        """What a step of this size enqueues."""
        self._runner.grow(1)
        return self._runner.launches(Bucket.of(tokens, sequences, tokens == sequences, 0, logit_rows))

    def scratch_bytes(self, max_tokens: int, max_logit_rows: int) -> int:
        """An estimate of what steps up to this size need, beside the weights and the cache."""
        largest = self._runner.scratch_bytes(Bucket.of(max_tokens, 1, False, 0, max_logit_rows))
        return 3 * largest  # smaller buckets that came first keep buffers of their own
