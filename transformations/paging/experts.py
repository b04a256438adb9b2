"""Experts that run only on the tokens routed to them.

Between gathering the tokens by expert and summing the results, a value's rows are those of many tokens in
an order that the data decides. No rule for single ops can follow that, so the block is probed as a whole.
"""

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

import openvino as ov

from pagedcl.transformations.experts.block import find_block
from pagedcl.transformations.experts.proof import prove_tokens_apart
from pagedcl.transformations.experts.subgraph import Unproved
from pagedcl.transformations.graph import Shape, shape_of
from pagedcl.transformations.paging.static_model import BATCH, NEW, Sizes


class BlockInputs(NamedTuple):
    rows: list[ov.Output]  # a row of the result reads only the same row of each
    measured: list[ov.Output]  # only their shapes are read


class Dispatches:
    """Those of one static model."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._proved: set[Hashable] = set()  # layers spell their blocks alike

    def inputs(self, node: ov.Node) -> BlockInputs | None:
        """If the node gives the result of experts that treat each token apart."""
        if node.get_output_size() != 1 or not lists_tokens(shape_of(node.output(0)), self._sizes):
            return None
        with suppress(Unproved):
            block = find_block(node.output(0))
            if (signature := block.subgraph.signature) not in self._proved:
                prove_tokens_apart(block)
                self._proved.add(signature)
            return BlockInputs([block.x, block.ids, block.weights], block.subgraph.measured)
        return None


def lists_tokens(shape: Shape, sizes: Sizes) -> bool:
    """Whether it has a row for each token, one sequence after another."""
    leading, both = (
        [size for size in each if size != 1] for each in (shape[:-1], (sizes[BATCH], sizes[NEW]))
    )
    return leading in (both, [sizes[BATCH] * sizes[NEW]]) and shape[-1] > 0
