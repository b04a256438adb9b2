"""The tilings that `pagedcl tune` found to be faster than the built-in ones. tuning/search.py finds them."""

import contextlib
import warnings
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from pagedcl.cl_kernels.device.records import Record, UnusableRecord

AnyTiling = TypeVar("AnyTiling", bound=Any)


class Tuning:
    """A winner holds only for the very problem that it was measured on. Problems are named by their str.

    Winners outlive the driver and the release that they were found with, but must then pass `recheck` once.
    """

    def __init__(self, record: Record | None = None, recheck: Callable[[Any], bool] = bool) -> None:
        self.asked: dict[Hashable, Any] = {}  # every problem met so far, with its built-in tiling
        self.winners: dict[str, dict[str, int]] = {}
        self._record, self._recheck = record, recheck
        self._old_stamps: dict[str, str] = {}
        if record is None:
            return
        try:
            entries = record.read()
        except UnusableRecord as reason:
            advice = "so it is ignored; `pagedcl tune` replaces it"
            warnings.warn(f"the tuning file {record.path} {reason}, {advice}", stacklevel=2)
            return
        for name, entry in entries.items():
            self.winners[name] = entry["tiling"]
            if entry["stamp"] != record.stamp:
                self._old_stamps[name] = entry["stamp"]

    def choose(self, problem: Hashable, built_in: AnyTiling) -> AnyTiling:
        self.asked[problem] = built_in
        if not self.winners:
            return built_in
        name = str(problem)
        if self._old_stamps.pop(name, None):
            if not self._recheck(problem):
                warnings.warn(f"the tuned tiling of {name} no longer works; run `pagedcl tune`", stacklevel=2)
                del self.winners[name]
            with contextlib.suppress(OSError):
                self.save()
        return with_fields(built_in, self.winners.get(name, {}))

    def take(self, problem: Hashable) -> dict[str, int]:
        """Remove a problem's winner, if it has one."""
        self._old_stamps.pop(str(problem), None)
        return self.winners.pop(str(problem), {})

    def save(self) -> None:
        if record := self._record:
            stamps = dict.fromkeys(self.winners, record.stamp) | self._old_stamps
            record.write(
                {name: {"tiling": each, "stamp": stamps[name]} for name, each in self.winners.items()}
            )


def with_fields(tiling: AnyTiling, stored: dict[str, int]) -> AnyTiling:
    """Another release may have stored more fields, or fewer."""
    return replace(tiling, **{name: stored[name] for name in asdict(tiling) if name in stored})
