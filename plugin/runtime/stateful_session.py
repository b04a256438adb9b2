"""The stateful interface of an exported decoder, over a paged cache.

The caller sees padded batches and a state of [batch, heads, length, size]. The cache holds only the tokens
that the mask keeps, and rows that `beam_idx` repeats share their blocks.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import openvino as ov

from pagedcl.cl_kernels.watchdog import tokens_per_step
from pagedcl.errors import InputError
from pagedcl.lowering.elements import NUMPY_TYPES
from pagedcl.lowering.trace import download
from pagedcl.runtime.block_manager import BlockList, BlockManager
from pagedcl.runtime.executable import Executable, Timings
from pagedcl.runtime.paged_runner import PagedRunner
from pagedcl.runtime.ports import check_lookups, check_range, find_port
from pagedcl.transformations import PADDED_POSITIONS, TOKEN_POSITIONS, Rewrite

_MOST_TOKENS = 2048  # in one step on the device; a longer input takes several


class StatefulModel:
    """What the requests of one model share: the cache, and the record of who holds its blocks."""

    def __init__(self, original: ov.Model, rewrite: Rewrite, executable: Executable) -> None:
        self.executable = executable
        self.rewrite = rewrite
        self.runner = PagedRunner(executable)
        self.blocks = BlockManager(0, self.runner.block_size)
        names = filter(None, [*rewrite.inputs, rewrite.padding_input, rewrite.beam_input])
        self.positions = {name: find_port(original.inputs, name, "input") for name in names}
        self.tables = self.runner.index_limits(rewrite.context_limit)
        self.variables = {
            cache.name: (number, half, cache.axes)
            for number, layer in enumerate(rewrite.layers)
            for half, cache in enumerate([layer.key_cache, layer.value_cache])
            if cache
        }
        self.counts_distance = any(layer.sliding_window or layer.alibi for layer in rewrite.layers)
        self.output_rows = [
            [size or 0 for size in (value.dims or ())[1:]] for value in executable.graph.outputs
        ]
        widest = max(int(np.prod(row)) for row in self.output_rows)
        fitting = max(1, executable.device.caps.max_buffer // (4 * widest or 1))
        in_time = tokens_per_step(executable.device, executable.precision)
        self.most_tokens = min(_MOST_TOKENS, in_time, 1 << fitting.bit_length() - 1)
        self.abandoned: deque[list[BlockList]] = deque()  # the collector may run while the lock is held

    def new_session(self) -> "StatefulSession":
        return StatefulSession(self)

    def reserve(self, blocks: int) -> None:
        """Make sure that this many blocks are free."""
        while self.abandoned:
            self.release(self.abandoned.pop())
        self.runner.grow(self.blocks.num_blocks + blocks - self.blocks.num_free)
        self.blocks.grow(self.runner.num_blocks)

    def release(self, rows: Sequence[BlockList]) -> None:
        for row in rows:
            self.blocks.release(row)

    def release_memory(self) -> None:
        self.reserve(0)
        if self.blocks.num_free == self.blocks.num_blocks:
            self.runner.drop()
            self.blocks = BlockManager(0, self.runner.block_size)

    def slots(self, rows: Sequence[BlockList]) -> np.ndarray:
        """Where the tokens of these rows are in the cache."""
        size = self.runner.block_size
        by_row = [
            (np.array(row.blocks, int)[:, None] * size + np.arange(size)).ravel()[: row.length]
            for row in rows
        ]
        return np.concatenate(by_row)


class StatefulSession:
    def __init__(self, model: StatefulModel) -> None:
        self._model = model
        self._rows: list[BlockList] = []  # always this same list, for the finalizer
        self._kept = np.zeros((0, 0), bool)  # [batch, length]: the positions of the state that are cached
        # Variables that were set. They enter the cache at the next step, whose mask tells their padding.
        self._assigned: dict[str, np.ndarray] = {}
        weakref.finalize(self, model.abandoned.append, self._rows)

    def run(self, inputs: Sequence[np.ndarray], timings: Timings | None) -> list[np.ndarray]:
        model = self._model
        named = {name: inputs[position] for name, position in model.positions.items()}
        by_token = self._by_token(named)
        batch, new = next(iter(by_token.values())).shape[:2]
        state_batch, past = self._state_size()
        beam = self._beam(named, batch, state_batch if past else 0)
        kept = self._mask(named, batch, past, new)
        by_token[TOKEN_POSITIONS] = np.cumsum(kept, axis=1)[:, past:] - 1
        by_token[PADDED_POSITIONS] = np.broadcast_to(np.arange(past, past + new), (batch, new))
        fresh = kept[:, past:]
        values = [by_token[each.name][fresh] for each in model.runner.inputs]
        for each, value in zip(model.runner.inputs, values, strict=True):
            check_lookups(each.name, value, model.tables.get(each.position))
            if value.dtype.kind in "iu":
                check_range(each.name, value, -(2**31), 2**31)

        lengths = [row.length for row in self._rows]
        rows = self._continued(beam, kept[:, :past])
        try:
            results = self._extend(rows, fresh.sum(axis=1).tolist(), values, timings)
        except BaseException:
            self._roll_back(rows, lengths)
            raise
        continued = set(map(id, rows))
        model.release([row for row in self._rows if id(row) not in continued])
        self._rows[:], self._kept, self._assigned = rows, kept, {}
        return [
            np.ascontiguousarray(np.moveaxis(_padded(result, fresh), (0, 1), (axes.batch, axes.sequence)))
            for result, axes in zip(results, model.rewrite.outputs.values(), strict=True)
        ]

    def get_state(self, name: str) -> np.ndarray | None:
        if name not in self._assigned and not self._rows:
            return None
        return self._read(name).transpose(np.argsort(self._model.variables[name][2])).copy()

    def set_state(self, name: str, value: np.ndarray | None) -> None:
        heads, size = self._head_shape(name)
        empty = np.zeros((0, heads, 0, size), np.float32)
        state = empty if value is None else value.transpose(self._model.variables[name][2])
        if state.shape[1::2] != (heads, size):
            raise InputError(f"the state {name!r} must have {heads} heads of size {size}")
        self._assigned[name] = state

    def reset(self) -> None:
        self._model.release(self._rows)
        self._rows[:], self._kept, self._assigned = [], np.zeros((0, 0), bool), {}

    def _by_token(self, named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs that hold tokens, as [batch, new, ...]. A batch of one serves every row."""
        axes = self._model.rewrite.inputs
        arrays = {
            name: np.moveaxis(named[name], (at.batch, at.sequence), (0, 1)) for name, at in axes.items()
        }
        lead = "input_ids" if "input_ids" in arrays else max(arrays, key=lambda name: len(arrays[name]))
        batch, new = arrays[lead].shape[:2]
        if not batch or not new:
            raise InputError(f"{lead} has shape {list(named[lead].shape)}, which holds no token")
        for name, array in arrays.items():
            if array.shape[:2] not in ((batch, new), (1, new)):
                raise InputError(
                    f"{name} has shape {list(named[name].shape)}, but {lead} has {list(named[lead].shape)}"
                )
            if len(array) != batch:
                arrays[name] = np.repeat(array, batch, axis=0)
        return arrays

    def _state_size(self) -> tuple[int, int]:
        """The batch size and length of the state."""
        sizes = {
            name: self._assigned[name].shape[::2] if name in self._assigned else self._kept.shape
            for name in (self._model.variables if self._assigned else ())
        }
        first, (batch, length) = next(iter(sizes.items()), ("", self._kept.shape))
        for name, size in sizes.items():
            if size != (batch, length) and (size[1] or length):
                raise InputError(
                    f"the state {name!r} has {size[0]} rows of {size[1]} tokens, "
                    f"but {first!r} has {batch} of {length}"
                )
        return batch, length

    def _beam(self, named: dict[str, np.ndarray], batch: int, state_batch: int) -> list[int]:
        """The row of the state that each row of the batch continues; none if there is no state."""
        name = self._model.rewrite.beam_input
        if not state_batch:
            return []
        if name is None:
            if batch != state_batch:
                raise InputError(f"the batch has {batch} rows, but the state has {state_batch}")
            return list(range(batch))
        if named[name].shape != (batch,):
            raise InputError(f"{name} has shape {list(named[name].shape)}, but the batch has {batch} rows")
        check_range(name, named[name], 0, state_batch)
        return named[name].tolist()

    def _mask(self, named: dict[str, np.ndarray], batch: int, past: int, new: int) -> np.ndarray:
        name, limit = self._model.rewrite.padding_input, self._model.rewrite.context_limit
        if limit is not None and past + new > limit:
            raise InputError(f"{past + new} tokens are more than the model's context limit of {limit}")
        if name is None:
            return np.ones((batch, past + new), bool)
        mask = named[name]
        if mask.shape != (batch, past + new):
            raise InputError(
                f"{name} has shape {list(mask.shape)}, not [{batch}, {past + new}]: "
                f"the state holds {past} tokens and {new} are new"
            )
        kept = mask != 0
        if not (mask == kept).all():
            raise _needs_dense(f"{name} holds values other than 0 and 1")
        if self._model.counts_distance and _has_gaps(kept):
            raise _needs_dense(f"{name} has padding between tokens, and the model has a window or ALiBi")
        return kept

    def _continued(self, beam: list[int], kept: np.ndarray) -> list[BlockList]:
        """The rows that the step extends. The first heir of a row is the row itself, so nothing is copied."""
        if not beam:
            return [BlockList() for _ in kept]
        if not self._assigned and np.array_equal(kept, self._kept[beam]):
            heirs = {parent: row for row, parent in reversed(list(enumerate(beam)))}
            fork = self._model.blocks.fork
            return [self._rows[p] if heirs[p] == row else fork(self._rows[p]) for row, p in enumerate(beam)]
        if len(self._assigned) < len(self._model.variables) and (kept & ~self._kept[beam]).any():
            raise _needs_dense(f"{self._model.rewrite.padding_input} shows a token that an earlier step hid")
        return self._cached_anew(beam, kept)

    def _roll_back(self, extended: list[BlockList], lengths: list[int]) -> None:
        """Cut the rows back to these lengths. A step writes only past them, so their content is intact."""
        blocks, size = self._model.blocks, self._model.runner.block_size
        shortened = zip(self._rows, lengths, strict=True)
        before = [
            blocks.fork(BlockList(row.blocks[: -(-length // size)], length)) for row, length in shortened
        ]
        self._model.release([*extended, *self._rows])
        self._rows[:] = before

    def _cached_anew(self, beam: list[int], kept: np.ndarray) -> list[BlockList]:
        """Copy the state into new rows, after it was set or when the mask hides more of it."""
        model, lengths = self._model, kept.sum(axis=1).tolist()
        rows = [BlockList() for _ in beam]
        model.reserve(sum(map(model.blocks.blocks_needed, rows, lengths)))
        for row, length in zip(rows, lengths, strict=True):
            model.blocks.append(row, length)
        names, slots = list(model.variables), model.slots(rows)
        dtype = NUMPY_TYPES[model.executable.precision]

        def tokens_of(name: str) -> np.ndarray:
            return self._read(name)[beam].swapaxes(1, 2)[kept].reshape(len(slots), -1).astype(dtype)

        try:
            for number, cache in enumerate(model.runner.caches if slots.size else []):
                cache.write(tokens_of(names[2 * number]), tokens_of(names[2 * number + 1]), slots)
        except BaseException:
            model.release(rows)
            raise
        return rows

    def _read(self, name: str) -> np.ndarray:
        """A variable as [batch, heads, length, size], with zeros for padding."""
        if name in self._assigned:
            return self._assigned[name]
        number, half, _ = self._model.variables[name]
        slots = self._model.slots(self._rows)
        tokens = self._model.runner.caches[number].read(slots)[half] if slots.size else np.zeros(0)
        tokens = tokens.reshape(len(slots), *self._head_shape(name)).astype(np.float32)
        return _padded(tokens, self._kept).transpose(0, 2, 1, 3)

    def _head_shape(self, name: str) -> tuple[int, int]:
        number, half, _ = self._model.variables[name]
        layer = self._model.rewrite.layers[number]
        return layer.num_kv_heads, layer.v_head_size if half else layer.k_head_size

    def _extend(
        self, rows: list[BlockList], counts: list[int], values: list[np.ndarray], timings: Timings | None
    ) -> list[np.ndarray]:
        """Run `counts` more tokens for each row. Returns each output as [tokens, ...]."""
        model, runner = self._model, self._model.runner
        model.reserve(sum(map(model.blocks.blocks_needed, rows, counts)) + len(rows))
        pieces, done = [], 0
        for step in _steps(rows, counts, model.most_tokens):
            past_lens = [row.length for row, _ in step]
            if copies := [copy for row, count in step for copy in model.blocks.append(row, count)]:
                runner.copy_blocks(*zip(*copies, strict=True))
            begins = list(itertools.accumulate((count for _, count in step), initial=0))
            block_begins = list(itertools.accumulate((len(row.blocks) for row, _ in step), initial=0))
            tables = past_lens, begins, [block for row, _ in step for block in row.blocks], block_begins
            outputs = runner.run(
                [value[done : done + begins[-1]] for value in values], tables, timings=timings
            )
            pieces.append([download(runner.device, view, rows=begins[-1]) for view in outputs])
            done += begins[-1]
        if not pieces:
            return [np.zeros((0, *row), np.float32) for row in model.output_rows]
        return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*pieces, strict=True)]


def _steps(rows: list[BlockList], counts: list[int], most: int) -> Iterator[list[tuple[BlockList, int]]]:
    """Divide the rows' new tokens, in order, into steps of at most `most`."""
    step: list[tuple[BlockList, int]] = []
    room = most
    for row, count in zip(rows, counts, strict=True):
        while count:
            step.append((row, taken := min(count, room)))
            count, room = count - taken, room - taken
            if not room:
                yield step
                step, room = [], most
    if step:
        yield step


def _padded(tokens: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """[tokens, ...] spread over [batch, length, ...], with zeros where nothing was kept."""
    if len(tokens) == kept.size:
        return tokens.reshape(kept.shape + tokens.shape[1:])
    whole = np.zeros(kept.shape + tokens.shape[1:], tokens.dtype)
    whole[kept] = tokens
    return whole


def _has_gaps(kept: np.ndarray) -> bool:
    run_starts = np.diff(kept, axis=1, prepend=False) & kept
    return bool(run_starts.sum(axis=1).max() > 1)


def _needs_dense(problem: str) -> InputError:
    return InputError(
        f"{problem}; a paged cache cannot represent that, so compile with OCL_PAGED_ATTENTION=False"
    )
