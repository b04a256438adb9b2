"""The chips that are counted, with their highest clock and their fastest memory."""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    device: str  # ocloc's name
    target: str  # that of `pagedcl kernels`
    engines: int  # vector engines
    gigahertz: float
    gigabytes_a_second: float

    @property
    def cycles_a_second(self) -> float:
        return self.engines * self.gigahertz * 1e9

    @property
    def bytes_a_second(self) -> float:
        return self.gigabytes_a_second * 1e9

    @property
    def budget(self) -> float:
        """The cycles that the engines have for each byte that the memory can bring."""
        return self.cycles_a_second / self.bytes_a_second


CHIPS = [
    Chip("Core Ultra 7 155H", "mtl", "xe-lp", 128, 2.25, 120),
    Chip("Arc A770", "acm-g10", "xe-hpg", 512, 2.1, 560),
    Chip("Core Ultra 7 258V", "lnl", "xe2", 64, 1.95, 136),
    Chip("Arc B580", "bmg", "xe2", 160, 2.85, 456),
    Chip("Arc B390", "ptl", "xe3", 96, 2.5, 154),
]
