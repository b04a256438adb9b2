"""The tilings that `pagedcl tune` found to be faster than the built-in ones. checks/search.py finds them."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeVar

from pagedcl.cl_kernels.records import Record, UnusableRecord

AnyTiling = TypeVar("AnyTiling", bound=Any)


class Tuning:
    """A winner holds only for the very problem that it was measured on. Problems are named by their str."""

    def __init__(self, record: Record | None = None) -> None:
        self.asked: dict[Hashable, Any] = {}  # every problem met so far, with its built-in tiling
        self.winners: dict[str, dict[str, int]] = {}
        if record:
            try:
                self.winners = record.read()
            except UnusableRecord as reason:
                advice = "so it is ignored; `pagedcl tune` replaces it"
                warnings.warn(f"the tuning file {record.path} {reason}, {advice}", stacklevel=2)

    def choose(self, problem: Hashable, built_in: AnyTiling) -> AnyTiling:
        self.asked[problem] = built_in
        winner = self.winners.get(str(problem)) if self.winners else None
        return replace(built_in, **winner) if winner else built_in
