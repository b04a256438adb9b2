"""Random matrices of low rank, and random biases, which probes use in place of a block's weights.

A product is then cheap whatever its size, and layers that differ only in their weights share one proof.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import openvino as ov

from pagedcl.transformations.graph import shape_of
from pagedcl.transformations.interpreter import Instruction

_RANK = 8


@dataclass(frozen=True)
class Product:
    """Rows times the matrix of one expert, or times a stack of matrices."""

    node: ov.Node
    transposed: bool  # the weight is [..., inputs, outputs]
    experts: int
    outputs: int
    inputs: int
    bias: ov.Output | None

    @property
    def weight(self) -> ov.Output:
        return self.node.input_value(1)

    @property
    def is_stack(self) -> bool:
        return len(shape_of(self.weight)) == 3

    @property
    def form(self) -> Hashable:
        bias = None if self.bias is None else shape_of(self.bias)
        return shape_of(self.weight), self.transposed, bias


class RandomLayer:
    """For each expert e, x @ first @ cores[e] @ last + biases[e]."""

    def __init__(self, seed: int, experts: int, outputs: int, inputs: int) -> None:
        random = np.random.default_rng(seed)

        def matrices(*shape: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32) / np.float32(shape[-2] ** 0.5)

        self._first, self._last = matrices(inputs, _RANK), matrices(_RANK, outputs)
        self._cores = matrices(experts, _RANK, _RANK)
        self.biases = random.standard_normal((experts, outputs), np.float32)

    def multiply(self, x: np.ndarray, experts: int | slice) -> np.ndarray:
        """As MatMul does, by one matrix or by a stack."""
        return x @ self._first @ self._cores[experts] @ self._last

    def multiply_rows(self, x: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """Each row by its own expert's matrix."""
        return ((x @ self._first)[..., None, :] @ self._cores[experts])[..., 0, :] @ self._last


_random_layer = lru_cache(maxsize=3)(RandomLayer)


def random_layer(place: int, experts: int, product: Product) -> RandomLayer:
    """What stands in for each expert's first, second or third product."""
    return _random_layer(place, experts, product.outputs, product.inputs)


def stand_ins(parts: Sequence[Sequence[Product]]) -> dict[int, Instruction]:
    """By the nodes that they replace. Each part holds the products of the next expert, or stack of them."""
    count = parts[0][0].experts
    replaced = {}
    for number, products in enumerate(parts):
        for place, product in enumerate(products):
            node, layer = product.node, random_layer(place, count * len(parts), product)
            experts = slice(number * count, (number + 1) * count)
            key = number, place, product.form
            rows, _, *offsets = node.input_values()
            if offsets:
                multiply = partial(_multiply_groups, layer, experts)
            else:
                multiply = partial(layer.multiply, experts=experts if product.is_stack else number)
            replaced[node.get_instance_id()] = _stand_in(multiply, [rows, *offsets], key)
            if product.bias is not None:
                bias = partial(np.reshape, layer.biases[experts], shape_of(product.bias))
                replaced[product.bias.get_node().get_instance_id()] = _stand_in(bias, [], key)
    return replaced


def _stand_in(compute: Callable[..., np.ndarray], sources: list[ov.Output], key: Hashable) -> Instruction:
    return Instruction(lambda *arguments: [compute(*arguments)], sources, key)


def _multiply_groups(layer: RandomLayer, experts: slice, x: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """As GroupedMatMul does: group g has the rows up to ends[g]."""
    return layer.multiply_rows(x, np.repeat(np.arange(experts.start, experts.stop), np.diff(ends, prepend=0)))
