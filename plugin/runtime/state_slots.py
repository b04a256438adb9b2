"""The state of a whole model's recurrent layers, on the device."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pagedcl.cache.block_manager import NO_SLOT
from pagedcl.cl_kernels.recurrent import Recurrence, StateCache, StatePlan
from pagedcl.lowering.nodes import Node
from pagedcl.lowering.trace import PagedLayer
from pagedcl.runtime.step import StepInputs
from pagedcl.transformations.graph import port_name


class StateSlots:
    """A slot has a part in each layer's `StateCache`. A model without such layers has slots of no bytes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = [node for node in nodes if isinstance(node.prepared, Recurrence)]
        self.num_slots = 0
        self.bytes_by_layer: list[int] = [node.prepared.bytes_per_slot for node in self.nodes]
        self._states: dict[Node, StateCache] = {}

    def of_input(self, name: str) -> StateCache:
        """Of the layer that reads the model's input `state.N`."""
        return next(self._states[node] for node in self.nodes if port_name(node.op.state) == name)

    def resize(self, num_slots: int) -> None:
        """Change the number of slots, keeping their content. Only one layer is held twice at a time."""
        for node in self.nodes if num_slots else ():
            if node not in self._states:
                self._states[node] = node.prepared.new_states(num_slots)
            elif self._states[node].num_slots != num_slots:
                self._states[node] = self._states[node].resized(num_slots)
        if not num_slots:
            self._states = {}
        self.num_slots = num_slots

    def copy_slots(self, copies: Sequence[tuple[int, int]]) -> None:
        """In each (source, target), the target gets what the source held before the call."""
        for states in self._states.values() if copies else ():
            states.copy_slots(*zip(*copies, strict=True))

    def binders(self, plan: StatePlan) -> dict[Node, PagedLayer]:
        return {
            node: PagedLayer(partial(node.prepared.bind, plan, states))
            for node, states in self._states.items()
        }


def plan_states(plan: StatePlan, step: StepInputs) -> None:
    sources, targets = np.reshape(np.array(step.state_slots, np.int32), (-1, 2)).T
    has_past = sources != NO_SLOT  # which a state that was set has, even before its first token
    plan.update(
        has_past.astype(np.int32), step.subsequence_begins, targets, np.where(has_past, sources, targets)
    )
