"""What an infer request needs from the way that its model runs."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from pagedcl.runtime.executable import Timings

# Given the shape of each output, raises if the caller's tensors cannot take them.
ReserveOutputs: TypeAlias = Callable[[Sequence[Sequence[int]]], None]


class Session(Protocol):
    """One request's state. The compiled model's lock is held during every call."""

    def run(
        self, inputs: Sequence[np.ndarray], timings: Timings | None, reserve: ReserveOutputs
    ) -> list[np.ndarray]:
        """Take an array for each input and give one for each output. An error leaves the state as it was."""

    def get_state(self, name: str) -> np.ndarray | None:
        """The value of a variable, or None while it has its initial one."""

    def set_state(self, name: str, value: np.ndarray | None) -> None:
        """None resets the variable."""

    def reset(self) -> None: ...
