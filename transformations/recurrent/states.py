"""Finds the states of a fixed size: zeros -> ReadValue -> Gather(beam) -> ... -> Assign."""

from collections.abc import Collection
from dataclasses import dataclass

import openvino as ov

from pagedcl.transformations.graph import DYNAMIC, Shape, integers, shape_of, sole_consumer
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.caches import is_filled_with


@dataclass
class FixedState:
    name: str
    past: ov.Node  # the ReadValue, until an input of a static shape stands in for it
    reorder: ov.Node | None  # the Gather that picks beams
    updated: ov.Output  # what the next step reads
    shape: Shape
    batch_axis: int

    @property
    def current(self) -> ov.Output:
        """The state of each sequence of this step."""
        return (self.reorder or self.past).output(0)

    def shape_for(self, batch: int) -> list[int]:
        return [batch if axis == self.batch_axis else size for axis, size in enumerate(self.shape)]


def not_recurrent(name: str, why: str) -> Declined:
    return Declined(f"the state {name!r} is not a cache of attention, and {why}")


def find_states(model: ov.Model, caches: Collection[str]) -> list[FixedState]:
    """Every variable but the named ones."""
    names = [each.get_info().variable_id for each in model.get_variables()]
    names = [name for name in names if name not in caches]
    if not names:
        return []
    ends: dict[tuple[str, str], list[ov.Node]] = {}
    for node in model.get_ops():
        if (kind := node.get_type_name()) in ("ReadValue", "Assign"):
            ends.setdefault((node.get_variable_id(), kind), []).append(node)
    return [_state(name, ends.get((name, "ReadValue"), []), ends.get((name, "Assign"), [])) for name in names]


def _state(name: str, readers: list[ov.Node], writers: list[ov.Node]) -> FixedState:
    if len(readers) != 1 or len(writers) != 1 or writers[0].output(0).get_target_inputs():
        raise not_recurrent(name, "is not read once and written once")
    (past,) = readers
    if past.get_input_size() and not is_filled_with(past.input_value(0), 0):
        raise not_recurrent(name, "may not start as zeros")
    shape = shape_of(past.input_value(0) if past.get_input_size() else past.output(0))
    if len(shape) < 2 or shape.count(DYNAMIC) > 1 or 0 in shape or not past.get_element_type().is_real():
        raise not_recurrent(name, "does not hold a fixed number of floats for each sequence")
    batch_axis = shape.index(DYNAMIC) if DYNAMIC in shape else 0
    gather = sole_consumer(past.output(0), "Gather")
    axis = integers(gather.input_value(2)) if gather and len(shape_of(gather.input_value(1))) == 1 else None
    reorder = gather if axis and axis[0] % len(shape) == batch_axis else None
    return FixedState(name, past, reorder, writers[0].input_value(0), shape, batch_axis)
