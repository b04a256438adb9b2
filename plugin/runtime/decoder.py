"""A decoder over a paged cache: steps of token ids in, logits on the device out."""

import math

import openvino as ov

from pagedcl import transformations
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.config import Config
from pagedcl.errors import ModelError
from pagedcl.lowering.graph import Progress
from pagedcl.runtime.buckets import Bucket
from pagedcl.runtime.executable import Executable
from pagedcl.runtime.paged_runner import Binding, PagedRunner
from pagedcl.runtime.step import POSITIONS, StepInputs
from pagedcl.transformations.graph import shape_of
from pagedcl.transformations.report import FURTHEST_POSITIONS

_UNLIMITED = 2**31 - 1


class PagedDecoder:
    """The model behind the generation engine. The cache has no blocks until `resize_cache` is called.

    With `rolls_back`, a sequence must be able to give its last tokens back.
    """

    def __init__(
        self,
        model: ov.Model,
        device: Device,
        config: Config,
        progress: Progress | None = None,
        rolls_back: bool = False,
    ) -> None:
        rewrite = transformations.page_attention(model)
        if not rewrite.paged:
            raise ModelError(f"the model cannot run on a paged cache: {rewrite.reason}")
        if rolls_back and rewrite.states:
            kinds = ", ".join(sorted({state.op for state in rewrite.states}))
            raise ModelError(
                f"prompt_lookup and draft_model do not work with recurrent layers ({kinds}), "
                "whose state cannot give a token back"
            )
        transformations.select_logit_rows(rewrite.model)
        executable = Executable(rewrite.model, device, config, progress)
        self._runner = runner = PagedRunner(executable, rewrite.context_limit, frees_windows=True)
        names = [each.name for each in runner.inputs]
        if set(names) - {*POSITIONS, FURTHEST_POSITIONS, transformations.LOGIT_ROWS} != {"input_ids"}:
            raise ModelError(
                f"generating needs a model of input_ids and position_ids, not of {', '.join(names)}"
            )

        limits = [runner.limits.get(each.position) for each in runner.inputs if each.name in POSITIONS]
        self.device = device
        self.block_size = runner.block_size
        self.bytes_per_block = runner.cache.bytes_per_block
        self.bytes_per_slot = sum(runner.states.bytes_by_layer)
        self.most_slots = device.caps.max_buffer // max(runner.states.bytes_by_layer, default=1)
        self.windows = [group.window for group in runner.cache.groups]
        self.context_limit: int = min(filter(None, [rewrite.context_limit, *limits, _UNLIMITED]))
        # Why the limit is ours, if the model itself could go on.
        self.limit_reason = rewrite.limit_reason if self.context_limit == rewrite.context_limit else None
        self.position_switch = rewrite.position_switch  # from which LongRoPE rotates with another table
        if FURTHEST_POSITIONS in names and not self.position_switch:
            raise ModelError(f"the model reads {FURTHEST_POSITIONS}, but does not say where its RoPE changes")
        self.vocabulary: int = math.prod(shape_of(executable.model.output(0))[1:])
        self.weight_bytes = executable.weight_bytes
        self._bound: list[Bucket] = []

    def resize_cache(self, num_blocks: int, num_slots: int = 0) -> None:
        self._runner.resize_cache(num_blocks, num_slots)

    def prepare(self, step: StepInputs) -> Binding:
        """Token ids are not checked here."""
        return self._runner.prepare(step)

    def run(self, prepared: Binding) -> Rows:
        """Enqueue the step. Row i of the logits is for its `logit_rows[i]`, and lasts until the next step."""
        logits = self._runner.run(prepared)[0]
        self.device.queue.flush()
        return Rows(logits.storage.buffer, "f32", self.vocabulary, int(logits.offset))

    def launches(self, tokens: int, sequences: int, logit_rows: int) -> list[Launch]:
        """What a step of this size enqueues."""
        self._runner.grow_cache(1, 1)
        return self._runner.launches(Bucket.holding(tokens, sequences, 0, logit_rows, tokens == sequences))

    def bind_all(self, max_tokens: int, max_sequences: int, max_logit_rows: int) -> None:
        """Bind the launches of every step within these limits."""
        # Splitting sequences at their chunks can take room for one more token.
        self._bound = Bucket.all_up_to(max_tokens + self._runner.has_chunks, max_sequences, max_logit_rows)
        self._runner.bind_all(self._bound)

    def rehearse(self) -> None:
        """Finish setting up what `bind_all` has bound. The last step's logits are lost."""
        self._runner.rehearse(self._bound)

    def scratch_bytes(self, max_tokens: int, max_logit_rows: int) -> int:
        """An estimate of what steps up to this size need, beside the weights and the cache."""
        largest = self._runner.scratch_bytes(Bucket.holding(max_tokens, 1, 0, max_logit_rows, False))
        return 3 * largest  # smaller buckets that came first keep buffers of their own
