"""What was proved of one state, and the probes that prove it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import numpy_type
from pagedcl.transformations.graph import DYNAMIC, shape_of
from pagedcl.transformations.ops import RecurrentOp
from pagedcl.transformations.paging.static_model import BATCH, NEW, PAST, TOTAL, Sizes
from pagedcl.transformations.recurrent.region import region
from pagedcl.transformations.recurrent.states import FixedState

# (batch, new, past, magnitude). Small inputs show a norm's epsilon, and large ones a clamp.
_PROBES = ((2, 3, 5, 1.0), (1, 1, 0, 1.0), (2, 1, 4, 1e-3), (1, 1, 3, 30.0), (1, 7, 0, 1.0))
_TOLERANCE = 2e-5  # of the largest element


@dataclass(frozen=True)
class Tokens:
    """A value of a static model that holds each token once."""

    value: ov.Output
    order: tuple[int, ...]  # value.transpose(order) is [batch, new, ...]

    @staticmethod
    def of(value: ov.Output, sizes: Sizes) -> "Tokens | None":
        shape = shape_of(value)
        if DYNAMIC in shape or sizes[BATCH] not in shape or sizes[NEW] not in shape:
            return None
        first = shape.index(sizes[BATCH]), shape.index(sizes[NEW])
        others = [axis for axis in range(len(shape)) if axis not in first]
        if any(sizes.extent(shape[axis]).factors for axis in others):
            return None
        return Tokens(value, (*first, *others))

    @property
    def token_shape(self) -> tuple[int, ...]:
        return tuple(shape_of(self.value)[axis] for axis in self.order[2:])

    @property
    def width(self) -> int:
        return math.prod(self.token_shape)


@dataclass(frozen=True)
class Form:
    """An op, and how the state and the leaves of a region go into it."""

    op: type[RecurrentOp]
    attributes: dict[str, Any]
    roles: tuple[int, ...]  # which leaf each of the op's inputs is
    axes: tuple[int, ...]  # state.transpose(axes) is [batch, *op.state_shape]
    constants: tuple[np.ndarray, ...] = ()  # the inputs after those


@dataclass(frozen=True)
class Recurrence:
    state: FixedState
    form: Form
    inputs: list[Tokens]  # in the op's order
    output: Tokens


@dataclass(frozen=True)
class Observation:
    """One probe step. Tokens are [batch, new, width], and states are as the model keeps them."""

    leaves: Sequence[np.ndarray]
    state: np.ndarray
    output: np.ndarray
    updated: np.ndarray

    def predicted(self, form: Form, maths: Callable[..., tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
        """The output and the updated state, if the form is right."""
        inputs = [self.leaves[role].astype(np.float64) for role in form.roles]
        state = self.state.transpose(form.axes).astype(np.float64)
        output, updated = maths(form.attributes, state, *inputs, *form.constants)
        return output.reshape(self.output.shape), updated.transpose(np.argsort(form.axes))

    def agrees_with(self, output: np.ndarray, updated: np.ndarray) -> bool:
        return all(
            seen.shape == wanted.shape and np.abs(seen - wanted).max() <= _TOLERANCE * np.abs(wanted).max()
            for seen, wanted in ((self.output, output), (self.updated, updated))
        )


class Experiment:
    """The part of a model between a state and some leaves, and its output and updated state."""

    def __init__(self, state: FixedState, leaves: Sequence[Tokens], output: Tokens, sizes: Sizes) -> None:
        self.state, self.leaves, self.output = state, leaves, output
        values = [state.current, *(leaf.value for leaf in leaves)]
        self._region = region(values, [output.value, state.updated], sizes)
        self._types = [numpy_type(value.get_element_type()) for value in values]
        self.signature = self._region.signature, state.batch_axis

    def observe(self, leaves: Sequence[np.ndarray], state: np.ndarray, past: int) -> Observation:
        """Raises ValueError or IndexError if the model rejects the step."""
        batch, new = leaves[0].shape[:2]
        state, *leaves = (
            array.astype(dtype) for array, dtype in zip((state, *leaves), self._types, strict=True)
        )
        placed = [
            rows.reshape(batch, new, *leaf.token_shape).transpose(np.argsort(leaf.order))
            for rows, leaf in zip(leaves, self.leaves, strict=True)
        ]
        sizes = Sizes({BATCH: batch, NEW: new, PAST: past, TOTAL: past + new})
        output, updated = self._region.run([state, *placed], sizes)
        rows = output.transpose(self.output.order).reshape(batch, new, self.output.width)
        return Observation(leaves, state, rows, updated)

    def probes(self, most_sequences: int) -> Iterator[Observation]:
        """Prefills, chunks and decode steps, on random inputs."""
        rng = np.random.default_rng(0)
        for sequences, new, past, magnitude in _PROBES:
            batch = min(sequences, most_sequences)
            drawn = {
                leaf.value: rng.uniform(-0.5, 0.5, (batch, new, leaf.width)) * magnitude
                for leaf in self.leaves
            }
            state = rng.uniform(-1, 1, self.state.shape_for(batch)) * bool(past)
            yield self.observe([drawn[leaf.value] for leaf in self.leaves], state, past)
