"""What decides the text of a kernel. That needs no device, so it can be had for a GPU that is not here."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pagedcl.cl_kernels.device.backends import Backend
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.source import Defines, assemble
from pagedcl.cl_kernels.device.tuned import Tuning


class Source(NamedTuple):
    """A self-contained program, and the options that it is built with."""

    text: str
    options: tuple[str, ...] = ()


@dataclass(eq=False)
class Target:
    caps: Capabilities
    backend: Backend
    tuning: Tuning = field(default_factory=Tuning)

    def tiled_source(self, *parts: str, operand: str, defines: Defines) -> Source:
        """These `.cl` files, after the back end of the tile layer that multiplies this type."""
        backend = self.backend.for_operand(operand)
        text = assemble(*backend.headers, *parts, defines={**backend.defines(self.caps), **defines})
        return Source(text, backend.options(self.caps, bool(defines.get("LARGE_REGISTERS"))))
