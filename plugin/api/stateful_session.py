"""The stateful interface of an exported decoder, over a paged cache.

The caller sees padded batches and a state of [batch, heads, length, size]. The cache holds only the tokens
that the mask keeps, and rows that `beam_idx` repeats share their blocks. The variables of recurrent layers
are in recurrent_variables.py.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import openvino as ov

from pagedcl.api.dense_detour import DenseDetour
from pagedcl.api.padded_batch import (
    NeedsDense,
    beam_of,
    derived_inputs,
    kept_tokens,
    mask_of,
    padded,
    sees_ahead,
    shown_by_kinds,
    tokens_of,
)
from pagedcl.api.ports import find_port
from pagedcl.api.recurrent_variables import RecurrentVariables
from pagedcl.api.session import ReserveOutputs
from pagedcl.api.shared_cache import SharedCache
from pagedcl.cache.block_manager import BlockList
from pagedcl.cl_kernels.device import Device
from pagedcl.config import Config
from pagedcl.errors import InputError
from pagedcl.runtime.executable import Executable, Timings
from pagedcl.transformations import Rewrite
from pagedcl.transformations.evaluate import NUMPY_TYPES


class Variable(NamedTuple):
    """The keys or the values of one layer."""

    layer: int
    half: int  # 0 for keys and 1 for values
    axes: tuple[int, ...]  # state.transpose(axes) is [batch, heads, length, size]
    heads: int
    size: int


class StatefulModel:
    """What the requests of one model share."""

    def __init__(self, original: ov.Model, rewrite: Rewrite, device: Device, config: Config) -> None:
        # For these, inputs that pages cannot represent are ordinary ones: a huge image, or a padded batch.
        may_detour = rewrite.zero_inputs or rewrite.states or any(each.chunk_size for each in rewrite.layers)
        self.detour = DenseDetour(original, device, config) if may_detour else None
        self.executable = executable = Executable(rewrite.model, device, config)
        self.rewrite = rewrite
        writers = [number for number, layer in enumerate(rewrite.layers) if not layer.shares_cache]
        seeing = rewrite.images.layers if rewrite.images else ()
        masked = [cache for cache, writer in enumerate(writers) if writer in seeing]
        self.cache = SharedCache(executable, rewrite.context_limit, masked)
        names = [*rewrite.inputs, *rewrite.zero_inputs, rewrite.padding_input, rewrite.beam_input]
        self.positions = {name: find_port(original.inputs, name, "input") for name in names if name}
        self.variables: dict[str, Variable] = {}
        for number, layer in enumerate(each for each in rewrite.layers if each.key_cache):
            halves = [(layer.key_cache, layer.k_head_size), (layer.value_cache, layer.v_head_size)]
            for half, (state, size) in enumerate(halves):
                if state:
                    self.variables[state.name] = Variable(number, half, state.axes, layer.num_kv_heads, size)

    def new_session(self) -> "StatefulSession":
        return StatefulSession(self)

    def release_memory(self) -> None:
        self.cache.release_memory()
        if self.detour:
            self.detour.release_memory()


class StatefulSession:
    def __init__(self, model: StatefulModel) -> None:
        self._model = model
        self._cache = model.cache
        self._rows: list[BlockList] = []  # always this same list, for the finalizer
        self._kept = np.zeros((0, 0), bool)  # [batch, length]: the positions of the state that are cached
        # Variables that were set. They enter the cache at the next step, whose mask tells their padding.
        self._assigned: dict[str, np.ndarray] = {}
        # [batch, length]: where a step dropped padding, so that the state has zeros for its keys and values.
        self._dropped: np.ndarray | None = None
        self._recurrent = RecurrentVariables(model.rewrite.states, model.cache)
        weakref.finalize(self, self._cache.abandoned.append, self._rows)

    def run(
        self, inputs: Sequence[np.ndarray], timings: Timings | None, reserve: ReserveOutputs
    ) -> list[np.ndarray]:
        try:
            return self._run_paged(inputs, timings, reserve)
        except NeedsDense as refusal:
            if not self._model.detour:
                raise
            dropped = self._dropped_after_detour(inputs)
            outputs = self._model.detour.run(self, inputs, timings, reserve, refusal)
            self._dropped = dropped
            return outputs

    def _dropped_after_detour(self, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """The original may run on a state that lacks some padding, as long as its mask hides that."""
        if self._dropped is None:
            return None
        rewrite, named = self._model.rewrite, self._named(inputs)
        batch, new = next(iter(tokens_of(rewrite, named).values())).shape[:2]
        state_batch, past = self._dropped.shape
        beam = beam_of(rewrite, named, batch, state_batch)
        kept = mask_of(rewrite, named, batch, past, new) != 0
        self._require_hidden(beam, kept[:, :past], rewrite.padding_input)
        for name in rewrite.zero_inputs:
            self._require_hidden(beam, shown_by_kinds(rewrite, named[name], kept, new), name)
        return np.pad(self._dropped[beam], [(0, 0), (0, new)])

    def _run_paged(
        self, inputs: Sequence[np.ndarray], timings: Timings | None, reserve: ReserveOutputs
    ) -> list[np.ndarray]:
        rewrite, cache, named = self._model.rewrite, self._cache, self._named(inputs)
        tokens = tokens_of(rewrite, named)
        batch, new = next(iter(tokens.values())).shape[:2]
        state_batch, past = self._state_size()
        beam = beam_of(rewrite, named, batch, self._recurrent.batch(self._rows, state_batch if past else 0))
        kept = kept_tokens(rewrite, named, batch, past, new)
        self._require_hidden(beam, kept[:, :past], rewrite.padding_input)
        ahead = sees_ahead(rewrite, named, kept, new)
        tokens |= derived_inputs(rewrite, tokens, kept, new)
        fresh = kept[:, past:]
        unpadded = {each.name: tokens[each.name][fresh] for each in cache.runner.inputs}
        cache.runner.check(unpadded)

        rows = self._continued(beam, kept[:, :past])
        try:
            with cache.blocks.undoing_on_error(self._rows):
                results = cache.extend(rows, fresh.sum(axis=1).tolist(), unpadded, ahead, timings)
                outputs = [
                    np.ascontiguousarray(np.moveaxis(padded(result, fresh), (0, 1), (at.batch, at.sequence)))
                    for result, at in zip(results, rewrite.outputs.values(), strict=True)
                ]
                reserve([output.shape for output in outputs])
        except BaseException:
            cache.release(_without(rows, self._rows))
            raise
        cache.release(_without(self._rows, rows))
        self._rows[:], self._kept, self._assigned = rows, kept, {}
        self._dropped = None if kept.all() else ~kept
        self._recurrent.assigned.clear()
        return outputs

    def get_state(self, name: str) -> np.ndarray | None:
        if name in self._recurrent:
            return self._recurrent.get(name, self._rows)
        if name not in self._assigned and not self._rows:
            return None
        return self._read(name).transpose(np.argsort(self._model.variables[name].axes)).copy()

    def set_state(self, name: str, value: np.ndarray | None) -> None:
        if name in self._recurrent:
            self._recurrent.set(name, value)
            return
        _, _, axes, heads, size = self._model.variables[name]
        empty = np.zeros((0, heads, 0, size), np.float32)
        state = empty if value is None else value.transpose(axes)
        if state.shape[1::2] != (heads, size):
            raise InputError(f"the state {name!r} must have {heads} heads of size {size}")
        self._assigned[name] = state
        if len(self._assigned) == len(self._model.variables):
            self._dropped = None

    def reset(self) -> None:
        self._cache.release(self._rows)
        self._rows[:], self._kept, self._assigned = [], np.zeros((0, 0), bool), {}
        self._dropped = None
        self._recurrent.assigned.clear()

    def _named(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {name: inputs[position] for name, position in self._model.positions.items()}

    def _require_hidden(self, beam: list[int], shown: np.ndarray, input: str | None) -> None:
        if self._dropped is not None and (shown & self._dropped[beam]).any():
            raise NeedsDense(f"{input} shows a token that an earlier step hid")

    def _state_size(self) -> tuple[int, int]:
        """The batch size and length of the state, on which its variables must agree."""
        if not self._assigned:
            return self._kept.shape
        sizes = {
            name: self._assigned[name].shape[::2] if name in self._assigned else self._kept.shape
            for name in self._model.variables
        }
        first, (batch, length) = next(iter(sizes.items()))
        for name, size in sizes.items():
            if size != (batch, length) and (size[1] or length):
                raise InputError(
                    f"the state {name!r} has {size[0]} rows of {size[1]} tokens, "
                    f"but {first!r} has {batch} of {length}"
                )
        return batch, length

    def _continued(self, beam: list[int], kept: np.ndarray) -> list[BlockList]:
        """The rows that the step extends. A row goes on in place if that copies none of its blocks."""
        if not beam:
            return [BlockList() for _ in kept]
        is_assigned = self._assigned or self._recurrent.assigned
        if not is_assigned and np.array_equal(kept, self._kept[beam]):
            blocks, rows = self._cache.blocks, [self._rows[parent] for parent in beam]
            children = Counter(rows)
            return [
                blocks.fork(row) if children[row] > 1 or blocks.shares_last_block(row) else row
                for row in rows
            ]
        return self._cached_anew(beam, kept)

    def _cached_anew(self, beam: list[int], kept: np.ndarray) -> list[BlockList]:
        """Copy the state into new rows, after it was set or when the mask hides more of it."""
        rows = self._cache.new_rows(kept.sum(axis=1).tolist())
        names, slots = list(self._model.variables), self._cache.slots(rows)
        dtype = NUMPY_TYPES[self._model.executable.precision]

        def by_slot(name: str) -> np.ndarray:
            return self._read(name)[beam].swapaxes(1, 2)[kept].reshape(len(slots), -1).astype(dtype)

        try:
            if slots.size:
                for key, value in zip(names[::2], names[1::2], strict=True):
                    cache = self._cache.runner.cache.of_layer(self._model.variables[key].layer)
                    cache.write(by_slot(key), by_slot(value), slots)
            self._recurrent.carry_over(self._rows, beam, rows)
        except BaseException:
            self._cache.release(rows)
            raise
        return rows

    def _read(self, name: str) -> np.ndarray:
        """A variable as [batch, heads, length, size], with zeros for padding."""
        if name in self._assigned:
            return self._assigned[name]
        layer, half, _, heads, size = self._model.variables[name]
        slots = self._cache.slots(self._rows)
        tokens = self._cache.runner.cache.of_layer(layer).read(slots)[half] if slots.size else np.zeros(0)
        tokens = tokens.reshape(len(slots), heads, size).astype(np.float32)
        return padded(tokens, self._kept).transpose(0, 2, 1, 3)


def _without(rows: list[BlockList], others: list[BlockList]) -> list[BlockList]:
    excluded = set(others)
    return [row for row in rows if row not in excluded]
