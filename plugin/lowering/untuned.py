"""Warns of large products with weights that run far slower than their format allows."""

import math
import warnings
from collections.abc import Sequence

from pagedcl.lowering.nodes import Node

_LARGE = 1 << 18  # elements of a weight
_MOST_NAMED = 8


def warn_of_untuned_products(nodes: Sequence[Node]) -> None:
    """One warning for each cause. The nodes must have been prepared."""
    if generated := [node for node in nodes if _multiplies_by_large_constant(node)]:
        warnings.warn(
            f"{_names(generated)} will be slow: the tuned kernels take x times a constant matrix, plain or "
            "compressed along its inputs, and experts that a router chooses",
            stacklevel=2,
        )
    decompressed = [node for node in nodes if getattr(node.prepared, "decompressed", False)]
    if large := [node for node in decompressed if node.prepared.nbytes >= 2 * _LARGE]:
        warnings.warn(
            f"the compressed weights of {_names(large)} are kept as floats: the tuned kernels take groups "
            "that are a multiple of 16, and one table for all the matrices of a product",
            stacklevel=2,
        )


def _multiplies_by_large_constant(node: Node) -> bool:
    if node.type not in ("MatMul", "Einsum") or node.outputs[0].constant:
        return False
    sizes = (math.prod(size or 0 for size in each.dims or ()) for each in node.inputs if each.constant)
    return any(size >= _LARGE for size in sizes)


def _names(nodes: Sequence[Node]) -> str:
    names = ", ".join(f"{node.type} {node.name!r}" for node in nodes[:_MOST_NAMED])
    return names + (f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else "")
