"""Finds what may be a mixture of experts, from the sum that ends it. Only probes show what it computes.

    total = sum over a token's choices of weight * down(activation(ups(x)))

Exporters run every expert on every token, or gather each expert's tokens by NonZero or by sorting. All of
that only moves rows about. So the search follows the rows back through the products to x, and whatever
else they depend on must come from two tables, of ids and of weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import openvino as ov

from pagedcl.transformations.experts.stand_ins import Product, stand_ins
from pagedcl.transformations.experts.subgraph import Subgraph, Unproved
from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    before,
    consumers,
    either_order,
    integers,
    is_constant,
    kind_of,
    scalar,
    shape_of,
    upstream,
)

SUMS = ("ReduceSum", "ScatterElementsUpdate")
_PRODUCTS = ("MatMul", "GroupedMatMul")
_PICKS = (*RESHAPES, "Broadcast", "Gather", "Slice", "Tile")
_MOVES = frozenset(
    {*_PICKS, "Convert", "ConvertLike", "NonZero", "OneHot", "Split", "Transpose", "VariadicSplit"}
    | {"ScatterElementsUpdate", "ScatterNDUpdate", "ScatterUpdate"}
)
_COMPARISONS = frozenset({"Greater", "Less"})
_INDEXING = frozenset(
    {*_COMPARISONS, "Abs", "Add", "Divide", "FloorMod", "Mod", "Multiply", "Select", "Sign", "Subtract"}
)
_COUNTING = frozenset({"Concat", "CumSum", "Floor", "Range", "ReduceProd", "ReduceSum", "TopK"})
_ACTIVATING = frozenset(
    {"Add", "Clamp", "Convert", "Gelu", "Maximum", "Minimum", "Multiply", "Power", "Relu", "Sigmoid", "Swish"}
    | {"Slice", "Split", "StridedSlice", "VariadicSplit"}
)


@dataclass(frozen=True)
class Expert:
    """One expert, or a stack of them."""

    ups: list[Product]  # gate and up in either order, or one product for both
    down: Product


@dataclass(frozen=True)
class Block:
    x: ov.Output
    ids: ov.Output
    weights: ov.Output
    result: ov.Output
    parts: list[Expert]
    activation: list[ov.Node]  # what lies between the products
    subgraph: Subgraph

    @property
    def experts(self) -> int:
        return sum(part.down.experts for part in self.parts)

    @property
    def top_k(self) -> int:
        return shape_of(self.ids)[-1]


def ends_a_sum(node: ov.Node) -> bool:
    """Whether the node adds rows up, and is not one step of a longer sum."""
    kind, total = node.get_type_name(), node.output(0)
    if kind not in SUMS or not total.get_element_type().is_real():
        return False
    if kind == "ReduceSum":
        axes, rank = integers(node.input_value(1)), len(shape_of(node.input_value(0)))
        return rank > 2 and axes is not None and all(axis % rank < rank - 1 for axis in axes)
    goes_on = any(reader.get_type_name() == kind for reader in consumers(total))
    return node.get_attributes().get("reduction") == "sum" and not goes_on


def find_block(result: ov.Output) -> Block:
    """The block that gives this value, which may be its sum reshaped. Raises Unproved if there is none."""
    if not ends_a_sum(before(result, "Convert", *RESHAPES).get_node()):
        raise Unproved
    summing, downs = _back_to_products([result], _MOVES | {"Add", "Concat", "Multiply", "ReduceSum"})
    activation, ups = _back_to_products(
        [down.input_value(0) for down in downs], _ACTIVATING | {"Concat", "Gather"}
    )
    if not downs or len(ups) not in (len(downs), 2 * len(downs)):
        raise Unproved
    by_expert = zip(*[map(_product, ups)] * (len(ups) // len(downs)), strict=True)
    parts = [Expert(list(own), _product(down)) for own, down in zip(by_expert, downs, strict=True)]
    if len({tuple(each.form for each in (*part.ups, part.down)) for part in parts}) > 1:
        raise Unproved
    x = _before_picks(ups[0].input_value(0))
    on_rows = {node.get_instance_id() for node in summing + activation}

    def is_input(value: ov.Output) -> bool:
        return value == x or (value.get_node().get_instance_id() not in on_rows and _is_table(value))

    replaced = stand_ins([[*part.ups, part.down] for part in parts])
    on_rows.update(replaced)
    subgraph = Subgraph([result], is_input, _MOVES | _INDEXING | _COUNTING | _ACTIVATING, replaced)
    if any(_has_threshold(node) for node in subgraph.nodes if node.get_instance_id() not in on_rows):
        raise Unproved
    tables = [value for value in subgraph.inputs if value != x]
    tables.sort(key=lambda table: table.get_element_type().is_real())
    if [table.get_element_type().is_real() for table in tables] != [False, True]:
        raise Unproved
    block = Block(x, tables[0], tables[1], result, parts, activation, subgraph)
    if not 0 < block.top_k == shape_of(block.weights)[-1] <= block.experts:
        raise Unproved
    return block


def _back_to_products(values: list[ov.Output], kinds: frozenset[str]) -> tuple[list[ov.Node], list[ov.Node]]:
    """The nodes between values and the nearest products, and those products in the order of the inputs."""

    def sources(node: ov.Node) -> Sequence[ov.Output]:
        if node.get_type_name() in (*_PRODUCTS, "Constant") or _is_lookup(node.output(0)):
            return []
        if node.get_type_name() not in kinds:
            raise Unproved
        return [source for source in reversed(node.input_values()) if _is_rows(source)]

    nodes = list(upstream(reversed(values), sources))
    return nodes, [node for node in nodes if node.get_type_name() in _PRODUCTS]


def _is_rows(value: ov.Output) -> bool:
    """As opposed to indices, or to one weight for each row."""
    shape = shape_of(value)
    return value.get_element_type().is_real() and len(shape) > 1 and shape[-1] != 1


def _before_picks(x: ov.Output) -> ov.Output:
    """The value whose rows these are."""
    while kind_of(x) in _PICKS:
        source = x.get_node().input_value(0)
        if shape_of(source)[-1:] != shape_of(x)[-1:] or _is_lookup(x):
            break
        x = source
    return x


def _is_lookup(value: ov.Output) -> bool:
    """In a table of embeddings or of biases, which may be compressed."""
    if kind_of(value) != "Gather":
        return False
    table = value.get_node().input_value(0)
    return DYNAMIC not in shape_of(table) and is_constant(table)


def _product(node: ov.Node) -> Product:
    weight, attributes = node.input_value(1), node.get_attributes()
    shape = shape_of(weight)
    if attributes.get("transpose_a") or len(shape) not in (2, 3) or min(shape) < 1 or not is_constant(weight):
        raise Unproved
    transposed = not attributes.get("transpose_b", True)
    experts, outputs, inputs = (1, *shape)[-3], shape[-2 + transposed], shape[-1 - transposed]
    return Product(node, transposed, experts, outputs, inputs, _bias(node.output(0), experts * outputs))


def _bias(product: ov.Output, size: int) -> ov.Output | None:
    """The constant that is added next, perhaps after a lookup of each row's expert."""
    adds = [node for node in consumers(product) if node.get_type_name() == "Add"]
    for addend in (other for add in adds for first, other in either_order(add) if first == product):
        bias = addend.get_node().input_value(0) if kind_of(addend) == "Gather" else addend
        shape = shape_of(bias)
        fits = DYNAMIC not in shape and math.prod(shape) == size
        if fits and is_constant(bias) and bias.get_node().get_output_size() == 1:  # a stand-in has one output
            return bias
    return None


def _has_threshold(node: ov.Node) -> bool:
    """Such as an expert's capacity, which no probe may reach. Exporters compare only with 0, for a sign."""
    kind = node.get_type_name()
    return (
        scalar(node.input_value(1)) != 0 if kind in _COMPARISONS else kind in ("Clamp", "Maximum", "Minimum")
    )


def _is_table(value: ov.Output) -> bool:
    """Whether a router made this value, rather than the ops that spread its choices over the experts."""
    kind = kind_of(value)
    if kind in _MOVES or kind == "Constant" or len(shape_of(value)) < 2:
        return False
    return value.get_element_type().is_real() or kind not in _INDEXING
