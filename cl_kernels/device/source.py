"""Assembling a kernel's text: its defines, then its `.cl` files with their includes written out."""

import math
import re
from collections.abc import Mapping
from functools import cache
from importlib import resources

Defines = Mapping[str, bool | int | float | str]

_INCLUDE = re.compile(r'^#include "([\w/]+\.cl)"$', re.MULTILINE)
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def assemble(*parts: str, defines: Defines | None = None) -> str:
    """One self-contained program. A part is a path under `cl_kernels/`, or generated OpenCL C.

    Each file is written out once, where it is first named.
    """
    seen: set[str] = set()

    def expand(text: str) -> str:
        return _INCLUDE.sub(lambda match: include(match[1]), text)

    def include(path: str) -> str:
        if path in seen:
            return ""
        seen.add(path)
        return expand(_read(path))

    head = [f"#define {name} {literal(value)}" for name, value in sorted((defines or {}).items())]
    return "\n".join(head + [include(part) if part.endswith(".cl") else expand(part) for part in parts])


def literal(value: bool | int | float | str) -> str:
    """A value as OpenCL C. Strings must be identifiers, so nobody's text can become code."""
    if isinstance(value, str):
        if not _IDENTIFIER.fullmatch(value):
            raise ValueError(f"not an identifier: {value!r}")
        return value
    if isinstance(value, float):
        if math.isnan(value):
            return "NAN"
        if math.isinf(value):
            return "INFINITY" if value > 0 else "(-INFINITY)"
        return f"({float(value)!r}f)"
    return str(int(value))


@cache
def _read(path: str) -> str:
    return resources.files("pagedcl.cl_kernels").joinpath(path).read_text(encoding="utf-8")
