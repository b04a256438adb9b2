"""Running a model that is paged already, whose caller chooses the blocks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import openvino as ov

from pagedcl.api.ports import find_port
from pagedcl.api.score_outputs import count_keys, download_scores, in_model_order, plan_scores
from pagedcl.api.session import ReserveOutputs
from pagedcl.api.slot_tags import SlotTags, StateTags, tags_in
from pagedcl.cache.block_manager import NO_SLOT
from pagedcl.cl_kernels.arrays import check_range
from pagedcl.errors import InputError
from pagedcl.runtime.executable import Executable, Timings
from pagedcl.runtime.paged_runner import BLOCK_SIZE, PagedRunner
from pagedcl.runtime.step import POSITIONS, StepInputs
from pagedcl.transformations import LOGIT_ROWS, STATE_SLOTS
from pagedcl.transformations.adopt_paged import Scores
from pagedcl.transformations.graph import port_name
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS, stored_limit_reason
from pagedcl.transformations.report import FURTHEST_POSITIONS, furthest_in_sequence


def is_cache(port: ov.Output) -> bool:
    return port_name(port).startswith(("key_cache.", "value_cache."))


class BlockModel:
    def __init__(
        self, original: ov.Model, executable: Executable, context_limit: int | None, scores: Scores
    ) -> None:
        self.scores = scores
        self.executable = executable
        self.context_limit = context_limit
        runner = PagedRunner(executable, context_limit)
        names = [*BLOCK_TABLE_INPUTS, *(each.name for each in runner.inputs)]
        states = [port_name(node.op.state) for node in runner.states.nodes]
        self.states = [find_port(original.inputs, name, "input") for name in states]
        names += [STATE_SLOTS] if states else []
        self.positions = {name: find_port(original.inputs, name, "input") for name in names}
        # Paging added this one, so it is optional.
        self.furthest = self.positions.pop(FURTHEST_POSITIONS, None)
        self.caches = {port_name(port): at for at, port in enumerate(original.inputs) if is_cache(port)}
        self.key_width = runner.layers[0].geometry.kv_heads * runner.layers[0].geometry.k_size
        self.window = max(runner.windows) if all(runner.windows) else 0

    def new_session(self) -> "BlockSession":
        return BlockSession(self)

    def release_memory(self) -> None:
        """Each request has its own cache, and nothing else is held."""


class BlockSession:
    """The cache stays on the device, in the kernels' layout, and grows to the highest block that is named.

    The cache inputs are optional. They set the size and the number of the blocks, and hold `SlotTags`.
    The same goes for the slots and the state inputs of recurrent layers.
    """

    def __init__(self, model: BlockModel) -> None:
        self._model = model
        self._cache: tuple[PagedRunner, SlotTags] | None = None  # its block size is that of the first run
        self._state_tags = StateTags()

    def run(
        self, inputs: Sequence[np.ndarray], timings: Timings | None, reserve: ReserveOutputs
    ) -> list[np.ndarray]:
        model = self._model
        caches = {name: inputs[position] for name, position in model.caches.items()}
        num_blocks, block_size = self._blocks_of(caches) or (None, BLOCK_SIZE)
        runner, tags = self._cache or (
            PagedRunner(
                model.executable, model.context_limit, block_size, scored=model.scores.caches.values()
            ),
            SlotTags(block_size, model.window),
        )
        if num_blocks is not None and block_size != runner.block_size:
            raise InputError(
                f"the cache's blocks hold {runner.block_size} tokens, and cannot change to {block_size}"
            )
        named = {name: inputs[at] for name, at in model.positions.items()}
        if model.furthest is not None and inputs[model.furthest].ndim and inputs[model.furthest].size:
            named[FURTHEST_POSITIONS] = inputs[model.furthest]
        step = self._checked_step(runner, named)
        blocks = np.asarray(step.block_tables[0])
        check_range(blocks, "block_indices", 0, 2**31 if num_blocks is None else num_blocks)
        states = [inputs[at] for at in model.states if inputs[at].ndim > 1 and inputs[at].size]
        slots = inputs[model.positions[STATE_SLOTS]] if model.states else np.zeros(0, int)
        check_range(slots, STATE_SLOTS, 0, min(map(len, states), default=2**31))
        runner.grow_cache(
            int(blocks.max(initial=0)) + 1, int(slots.max(initial=0)) + 1 if model.states else 0
        )
        step.shares_new_keys = len(np.unique(blocks)) < len(blocks)
        prepared = runner.prepare(step)
        plan_scores(model.scores, prepared, step, inputs)
        rows = [step.num_tokens] * len(runner.output_rows)
        if LOGIT_ROWS in named:
            rows[0] = len(step.logit_rows)
        shapes = [(count, *row) for count, row in zip(rows, runner.output_rows, strict=True)]
        reserve(in_model_order(model.scores, shapes, [(count_keys(step),)] * len(model.scores.caches)))
        views = _tag_views([each for each in caches.values() if each.shape[:1] == (num_blocks,)], block_size)
        state_views = _tag_views([each for each in states if each.ndim == 2], 1)
        if model.states:  # a refusal must come before either kind of tag changes
            self._state_tags.check(step, state_views)
        with ExitStack() as following:
            runner.cache.copy_blocks(following.enter_context(tags.following(step, views)))
            if model.states:
                runner.states.copy_slots(
                    following.enter_context(self._state_tags.following(step, state_views))
                )
            results = zip(runner.run(prepared, timings), rows, strict=True)
            outputs = [runner.download([view], count)[0] for view, count in results]
        self._cache = runner, tags
        return in_model_order(model.scores, outputs, download_scores(model.scores, prepared, step))

    def get_state(self, name: str) -> np.ndarray | None:
        return None

    def set_state(self, name: str, value: np.ndarray | None) -> None:
        """A paged model has no variables."""

    def reset(self) -> None:
        """The caller starts a sequence again by giving it a `past_lens` of 0."""

    def _blocks_of(self, caches: Mapping[str, np.ndarray]) -> tuple[int, int] | None:
        """Their number and size, from tensors laid out for OpenVINO's plugins or for the native extension."""
        for name, cache in caches.items():
            if cache.ndim == 4 and cache.shape[2]:  # [blocks, heads, block size, head size]
                return len(cache), cache.shape[2]
            if cache.ndim == 2 and cache.size and name == "key_cache.0":  # [blocks, block size * key width]
                block_size, rest = divmod(cache.shape[1], self._model.key_width)
                if not rest:
                    return len(cache), block_size
        return None

    def _checked_step(self, runner: PagedRunner, inputs: Mapping[str, np.ndarray]) -> StepInputs:
        """The caller's inputs are a step's description already. Planning checks the rest of it."""
        past_lens, begins, blocks, block_begins = (inputs[name] for name in BLOCK_TABLE_INPUTS)
        if len(begins) != len(past_lens) + 1:
            raise InputError("subsequence_begins must have one more element than past_lens")
        longest = (past_lens + np.diff(begins.astype(np.int64))).max(initial=0)
        limit = self._model.context_limit
        if limit and longest > limit:
            if reason := stored_limit_reason(self._model.executable.model):
                raise InputError(
                    f"{longest} tokens are too many; pagedcl cannot page this model past {limit}: {reason}"
                )
            raise InputError(f"{longest} tokens are more than the model's context limit of {limit}")
        tokens = {each.name: inputs[each.name] for each in runner.inputs if each.name in inputs}
        for name, value in tokens.items():
            if name != LOGIT_ROWS and len(value) != begins[-1]:
                raise InputError(
                    f"{name} has {len(value)} tokens, but subsequence_begins ends at {begins[-1]}"
                )
        if self._model.furthest is not None and FURTHEST_POSITIONS not in tokens:
            positions = next(tokens[name] for name in POSITIONS if name in tokens)
            tokens[FURTHEST_POSITIONS] = (
                furthest_in_sequence(positions, begins) if len(positions) else positions
            )
        runner.check(tokens)
        step = StepInputs(tokens, past_lens, begins, [blocks], block_begins)
        if (chosen := tokens.pop(LOGIT_ROWS, None)) is not None:
            check_range(chosen, LOGIT_ROWS, -step.num_tokens, step.num_tokens)
            step.logit_rows = chosen % max(step.num_tokens, 1)  # the step may be padded at its end
        if (slots := inputs.get(STATE_SLOTS)) is not None:
            if len(slots) != len(past_lens):
                raise InputError(f"{STATE_SLOTS} must have as many elements as past_lens")
            step.state_slots = np.column_stack([np.where(past_lens > 0, slots, NO_SLOT), slots])
        return step


def _tag_views(tensors: Sequence[np.ndarray], block_size: int) -> list[np.ndarray]:
    return [view for tensor in tensors if (view := tags_in(tensor, block_size)) is not None]
