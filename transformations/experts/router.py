"""Shows on probe logits which `Router` makes a block's ids and weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.experts.block import Block
from pagedcl.transformations.experts.op import Router, route
from pagedcl.transformations.experts.subgraph import Subgraph, Unproved, shape_for
from pagedcl.transformations.graph import RESHAPES, kind_of, scalar, shape_of, upstream

_KINDS = frozenset(
    """Add BitwiseNot Broadcast Concat Convert Divide Gather GatherElements LogicalNot Multiply ReduceMax
    ReduceSum ScatterElementsUpdate Select Sigmoid Slice Softmax TopK""".split()  # noqa: SIM905
).union(RESHAPES)
_TOKENS = (7, 19)
_MOST_EXPERTS = 1024  # that the kernel takes


@dataclass(frozen=True)
class Routing:
    logits: ov.Output
    bias: np.ndarray | None
    attributes: dict[str, Any]


def prove_router(block: Block) -> Routing:
    """Raises Unproved unless a `Router` would give the block the same choices."""
    if kind_of(block.ids) != "TopK" or block.experts > _MOST_EXPERTS:
        raise Unproved
    logits, scores = _find_logits(block.ids.get_node().input_value(0))
    if shape_of(logits)[-1] != block.experts:
        raise Unproved
    subgraph = Subgraph([block.ids, block.weights], lambda value: value == logits, _KINDS)
    routing = _guess(block, logits, scores, subgraph.nodes)
    random, rows = np.random.default_rng(0), math.prod(shape_for(logits, _TOKENS)[:-1])
    # Where the model fixes the number of tokens, it may take many runs to try as many rows.
    for _ in range(-(-math.prod(_TOKENS) // rows)):
        spreads, means = random.choice([0.3, 1, 3], (rows, 1)), random.choice([0, 0, -12], (rows, 1))
        probe = random.normal(means, spreads, (rows, block.experts)).astype(np.float32)
        actual = subgraph.run({logits: probe}, _TOKENS)
        expected = route(probe, routing.bias, routing.attributes)
        if any(each.size != expected[0].size for each in actual) or not _agree(actual, expected):
            raise Unproved
    return routing


def _find_logits(keys: ov.Output) -> tuple[ov.Output, str]:
    """What the scores are made from, and how."""

    def sources(node: ov.Node) -> list[ov.Output]:
        return node.input_values() if node.get_type_name() in _KINDS - {"Sigmoid", "Softmax"} else []

    for node in upstream([keys], sources):
        if node.get_type_name() in ("Sigmoid", "Softmax"):
            return node.input_value(0), node.get_type_name().lower()
    return keys, "logits"


def _guess(block: Block, logits: ov.Output, scores: str, nodes: list[ov.Node]) -> Routing:
    """From the ops, and the numbers that they take."""
    options: dict[str, Any] = Router.DEFAULTS | {"top_k": block.top_k, "scores": scores}
    bias = None
    roles = {"Add": "epsilon", "Multiply": "scale", "Select": "dropped_key"}
    for node in (node for node in nodes if node.get_input_size() and node.output(0) != logits):
        kind, source = node.get_type_name(), node.input_value(0)
        if not source.get_element_type().is_real() and kind != "Select":
            continue
        if kind == "Divide":
            options["normalise"] = "sum"
        elif kind == "Softmax" and source != logits:
            options["normalise"] = "softmax"
        elif kind in ("ReduceMax", "TopK") and len(shape_of(source)) > len(shape_of(block.ids)):
            options |= {"groups": shape_of(source)[-2], "group_score": "top2" if kind == "TopK" else "max"}
        elif kind == "TopK" and node.output(1) != block.ids:
            options["top_groups"] = shape_of(node.output(0))[-1]
        elif kind in roles:
            options.update((roles[kind], n) for n in map(scalar, node.input_values()) if n is not None)
        if kind == "Add":
            for values in map(constant_value, node.input_values()):
                if values is not None and values.size == block.experts > 1:
                    bias = values.astype(np.float32).ravel()
    if options["groups"] < 1 or block.experts % options["groups"]:
        raise Unproved
    return Routing(logits, bias, options)


def _agree(actual: list[np.ndarray], expected: tuple[np.ndarray, np.ndarray]) -> bool:
    """In whatever order a token's choices come."""
    pairs = []
    for ids, weights in (actual, expected):
        ids, weights = ids.reshape(expected[0].shape), weights.reshape(expected[0].shape)
        pairs.append((np.sort(ids), np.take_along_axis(weights, ids.argsort(), -1)))
    return np.array_equal(pairs[0][0], pairs[1][0]) and np.allclose(pairs[0][1], pairs[1][1], 1e-4, 0)
