"""The rules, a family of ops to a module. Importing a module enters its rules in the table."""

from pagedcl.lowering.ops import (
    attention,
    convolution,
    elementwise,
    experts,
    heads,
    indexing,
    interpolation,
    linear,
    ordering,
    pooling,
    recurrent,
    reductions,
    shapes,
    state,
)
from pagedcl.lowering.ops.coded import DECODE
from pagedcl.lowering.ops.fallback import FALLBACK

__all__ = [
    "DECODE",
    "FALLBACK",
    "attention",
    "convolution",
    "elementwise",
    "experts",
    "heads",
    "indexing",
    "interpolation",
    "linear",
    "ordering",
    "pooling",
    "recurrent",
    "reductions",
    "shapes",
    "state",
]
