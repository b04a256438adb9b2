"""A mixture of experts becomes `Experts`, with the RMSNorm before it and the residual connection after.

Its router becomes a `Router` if it is one, and otherwise stays as it is. A shared expert stays too, for
`FuseLinear`, and joins the residual.
"""

import dataclasses
import functools
from collections.abc import Hashable
from contextlib import suppress

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.experts.block import SUMS, Block, ends_a_sum, find_block
from pagedcl.transformations.experts.op import Experts, Router, rows_of
from pagedcl.transformations.experts.proof import Mixture, prove_mixture
from pagedcl.transformations.experts.router import prove_router
from pagedcl.transformations.experts.stand_ins import Product
from pagedcl.transformations.experts.subgraph import Unproved
from pagedcl.transformations.experts.weights import NotWeights, describe_experts
from pagedcl.transformations.fusions.rms_norm import match_rms_norm
from pagedcl.transformations.graph import (
    DYNAMIC,
    RESHAPES,
    NodePass,
    before,
    constant,
    convert,
    either_order,
    is_near_source,
    kind_of,
    other_operand,
    replace,
    reshape,
    shape_of,
    sole_consumer,
)
from pagedcl.transformations.weights import describe_weight


class FuseExperts(NodePass):
    ROOTS = tuple(f"opset13.{kind}" for kind in SUMS)

    def __init__(self) -> None:
        super().__init__()
        self._proved: dict[Hashable, Mixture | None] = {}  # layers spell their blocks alike

    def rewrite(self, node: ov.Node) -> bool:
        if not ends_a_sum(node):
            return False
        result = node.output(0)
        while reshaping := sole_consumer(result, *RESHAPES):
            if shape_of(result)[-1] not in (DYNAMIC, *shape_of(reshaping.output(0))[-1:]):
                break
            result = reshaping.output(0)
        with suppress(Unproved, NotWeights):
            block = find_block(result)
            if mixture := self._prove(block):
                _fuse(block, mixture)
                return True
        return False

    def _prove(self, block: Block) -> Mixture | None:
        signature = block.subgraph.signature
        if signature not in self._proved:
            self._proved[signature] = None
            self._proved[signature] = prove_mixture(block)
        return self._proved[signature]


def _fuse(block: Block, mixture: Mixture) -> None:
    """Raises before it changes anything, if it does."""
    projections = [[part.ups[place] for part in block.parts] for place in (mixture.gate, mixture.up)]
    projections.append([part.down for part in block.parts])
    gate, up, down = (products[0] for products in projections)
    if gate.transposed != up.transposed or block.x.get_element_type() != block.result.get_element_type():
        raise Unproved
    weights = [[product.weight for product in products] for products in projections]
    for values, first in dict(zip(map(tuple, weights), (gate, up, down), strict=True)).items():
        describe_experts(values, first.transposed)
    biases = _biases(projections, mixture)
    norm = match_rms_norm(block.x)
    x = norm.x if norm else block.x
    if mixture.leading:
        x = reshape(x, [*mixture.leading, up.inputs])
    result, residual = _with_residual(block)

    inputs = [x, *_choices(block, mixture), *(value for values in weights for value in values), *biases]
    inputs += [constant(norm.weight, np.float32)] if norm else []
    node = Experts(
        inputs + ([residual] if residual else []),
        count=len(block.parts),
        up_transposed=up.transposed,
        down_transposed=down.transposed,
        has_bias=bool(biases),
        has_norm=bool(norm),
        has_residual=bool(residual),
        epsilon=norm.epsilon if norm else 0,
        **mixture.attributes,
    )
    node.set_friendly_name(down.node.get_friendly_name())
    replace(result, node.output(0))


def _biases(projections: list[list[Product]], mixture: Mixture) -> list[ov.Output]:
    """Those of gate, up and down, or none."""
    if all(products[0].bias is None for products in projections):
        return []
    gate, up, down = (np.concatenate([_bias(product) for product in products]) for products in projections)
    parts = gate[:, rows_of("gate", mixture.attributes)], up[:, rows_of("up", mixture.attributes)], down
    return [constant(np.ascontiguousarray(part), np.float32) for part in parts]


def _bias(product: Product) -> np.ndarray:
    shape = product.experts, product.outputs
    if product.bias is None:
        return np.zeros(shape)
    table = describe_weight(product.bias)  # NNCF compresses biases that are looked up, as it does embeddings
    values = table.floats() if table else constant_value(product.bias, shape[0] * shape[1])
    if values is None:
        raise Unproved
    return values.reshape(shape)


def _choices(block: Block, mixture: Mixture) -> list[ov.Output]:
    """The ids and weights, from a Router if possible."""
    with suppress(Unproved):
        unscaled, scales = _before_expert_scales(block)
        routing = prove_router(dataclasses.replace(block, weights=unscaled))
        bias = [] if routing.bias is None else [constant(routing.bias, np.float32)]
        router = Router([routing.logits, *bias], **routing.attributes)
        router.set_friendly_name(block.ids.get_node().get_friendly_name())
        ids, weights = router.outputs()
        if scales is not None:
            weights = ops.multiply(weights, ops.gather(scales, ids, constant(0))).output(0)
        return [ids, weights]
    picks = block.ids.get_node().input_values() if kind_of(block.ids) == "Concat" else [block.ids]
    if not all(_is_choice_among(block.experts, pick) for pick in picks):
        raise Unproved
    weights = block.weights
    if len(picks) > 1 and mixture.repeats != "both":
        if not mixture.repeats:
            raise Unproved
        weights = _without_repeats(block.ids, weights)
    return [convert(block.ids, ov.Type.i32), weights]


def _before_expert_scales(block: Block) -> tuple[ov.Output, ov.Output | None]:
    """If the weights end by taking a factor for each expert: what they were before, and those factors."""
    if kind_of(block.weights) != "Multiply":
        return block.weights, None
    for unscaled, factor in either_order(block.weights.get_node()):
        if kind_of(factor) == "Gather" and shape_of(unscaled) == shape_of(block.weights):
            scales, ids, _ = factor.get_node().input_values()
            if kind_of(ids) == "Convert" and ids.get_element_type() in (ov.Type.i32, ov.Type.i64):
                ids = ids.get_node().input_value(0)
            if ids == block.ids and shape_of(scales) == (block.experts,):
                return unscaled, scales
    return block.weights, None


def _is_choice_among(experts: int, ids: ov.Output) -> bool:
    """Whether these are distinct and name an expert, as those of the probes were."""
    ids = before(ids, "Convert", *RESHAPES)
    node = ids.get_node()
    if kind_of(ids) != "TopK" or ids.get_index() != 1:
        return False
    shape = shape_of(node.input_value(0))
    return node.get_attributes()["axis"] % len(shape) == len(shape) - 1 and 0 < shape[-1] <= experts


def _without_repeats(ids: ov.Output, weights: ov.Output) -> ov.Output:
    """With 0 for each choice that its token makes again later."""
    is_same = ops.equal(ops.unsqueeze(ids, constant(-1)), ops.unsqueeze(ids, constant(-2)))
    is_later = constant(~np.tri(shape_of(ids)[-1], dtype=bool), bool)
    is_repeated = ops.reduce_logical_or(ops.logical_and(is_same, is_later), constant(-1))
    zero = convert(constant(0, np.float32), weights.get_element_type())
    return ops.select(is_repeated, zero, weights).output(0)


def _with_residual(block: Block) -> tuple[ov.Output, ov.Output | None]:
    """The sum of the result and the block's input, with any terms between, and all its other terms."""
    total, terms = block.result, []
    while len(total.get_target_inputs()) == 1 and (add := sole_consumer(total, "Add")):
        terms.append(other_operand(add, total))
        if shape_of(terms[-1]) != shape_of(block.result):
            break
        total = add.output(0)
        if is_near_source(terms[-1], block.x):
            return total, functools.reduce(lambda a, b: ops.add(a, b).output(0), terms)
    return block.result, None
