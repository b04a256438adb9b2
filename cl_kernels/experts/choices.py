"""The experts that some tokens have chosen, as the kernels take them."""

import struct
from dataclasses import replace
from typing import NamedTuple

from pagedcl.cl_kernels.launch import Argument, Rows
from pagedcl.errors import InputError

_CHOICES = struct.Struct("4q3i4x")  # choices.cl's


class Choices(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    ids: Rows
    weights: Rows

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    def part(self, first: int, tokens: int) -> "Choices":
        """Up to so many tokens from `first` on."""
        ids, weights = rows_from(self.ids, first), rows_from(self.weights, first)
        return self._replace(tokens=min(tokens, self.tokens - first), ids=ids, weights=weights)

    def arguments(self) -> list[Argument]:
        """choices.cl's CHOICE_PARAMETERS."""
        tokens, top_k, experts, ids, weights = self
        if (ids.dtype, weights.dtype) != ("i32", "f32"):
            raise InputError(
                f"experts' ids must be i32 and their weights f32, not {ids.dtype} and {weights.dtype}"
            )
        sizes = _CHOICES.pack(ids.offset, ids.stride, weights.offset, weights.stride, tokens, top_k, experts)
        return [ids.buffer, weights.buffer, sizes]


def rows_from(rows: Rows, first: int) -> Rows:
    return replace(rows, offset=rows.offset + first * rows.stride)
