"""The back ends of the tile layer, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass

from pagedcl.cl_kernels.capabilities import Capabilities
from pagedcl.errors import DeviceError


@dataclass(frozen=True)
class Backend:
    name: str
    headers: tuple[str, ...]  # together they implement tile/tile.cl's interface
    lanes: int  # work-items that share one tile
    runs_on: Callable[[Capabilities], bool]


# In order of preference.
BACKENDS = {backend.name: backend for backend in [Backend("portable", (), 1, lambda caps: True)]}


def choose_backend(caps: Capabilities, name: str | None = None) -> Backend:
    """The named back end, or the best one that the device can run."""
    usable = [backend for backend in BACKENDS.values() if backend.runs_on(caps)]
    if name is None:
        return usable[0]
    if BACKENDS.get(name) not in usable:
        names = ", ".join(backend.name for backend in usable)
        raise DeviceError(f"{caps.name} has no back end {name!r}; it can run: {names}")
    return BACKENDS[name]
