"""The variables of a stateful model's recurrent layers. Row i of each is in the slot of sequence i."""

from collections.abc import Sequence

import numpy as np

from pagedcl.api.shared_cache import SharedCache
from pagedcl.cache.block_manager import NO_SLOT, BlockList
from pagedcl.errors import InputError
from pagedcl.transformations import StateReport


class RecurrentVariables:
    """One request's. Values that were set enter the slots at the next step, which says how to order them."""

    def __init__(self, reports: Sequence[StateReport], cache: SharedCache) -> None:
        self._reports = {
            report.variable: (f"state.{number}", report)
            for number, report in enumerate(reports)
            if report.variable is not None
        }
        self._cache = cache
        self.assigned: dict[str, np.ndarray | None] = {}  # as [batch, *shape]; None is zeros for any batch

    def __contains__(self, name: str) -> bool:
        return name in self._reports

    def get(self, name: str, rows: Sequence[BlockList]) -> np.ndarray | None:
        if self._is_empty(name, rows):
            return None
        return self._read(name, rows).transpose(np.argsort(self._reports[name][1].axes)).copy()

    def set(self, name: str, value: np.ndarray | None) -> None:
        _, report = self._reports[name]
        state = None if value is None else value.transpose(report.axes)
        if state is not None and state.shape[1:] != report.shape:
            wanted = [("batch", *report.shape)[axis] for axis in np.argsort(report.axes)]
            raise InputError(f"the state {name!r} must have the shape [{', '.join(map(str, wanted))}]")
        self.assigned[name] = state if state is not None and len(state) else None

    def batch(self, rows: Sequence[BlockList], cached_batch: int) -> int:
        """The batch size on which the variables and the KV cache must agree, or 0 if all are empty."""
        batch = cached_batch
        for name in self._reports:
            value = self.assigned.get(name, rows)
            size = 0 if value is None else len(value)
            if size and batch and size != batch:
                raise InputError(f"the state {name!r} has {size} rows, but the rest of the state has {batch}")
            batch = batch or size
        return batch

    def carry_over(self, old: Sequence[BlockList], beam: list[int], new: Sequence[BlockList]) -> None:
        """Give each new row the state of the row that `beam` names, with the values that were set."""
        slots = [row.slot for row in new]
        for name, (input, report) in self._reports.items():
            is_empty = self._is_empty(name, old)
            state = np.zeros((len(new), *report.shape)) if is_empty else self._read(name, old)[beam]
            self._cache.runner.states.of_input(input).write(slots, state.astype(np.float32))

    def _is_empty(self, name: str, rows: Sequence[BlockList]) -> bool:
        return self.assigned[name] is None if name in self.assigned else not rows

    def _read(self, name: str, rows: Sequence[BlockList]) -> np.ndarray:
        if (value := self.assigned.get(name)) is not None:
            return value
        input, report = self._reports[name]
        slots = np.array([row.slot for row in rows])
        state = np.zeros((len(rows), *report.shape), np.float32)
        if (used := slots != NO_SLOT).any():  # a row may have had nothing but padding
            state[used] = self._cache.runner.states.of_input(input).read(slots[used])
        return state
