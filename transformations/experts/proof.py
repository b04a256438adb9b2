"""Shows on probe inputs which `Experts` a block is, or at least that it treats each token apart."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.transformations.experts.block import Block
from pagedcl.transformations.experts.op import gated, rows_of
from pagedcl.transformations.experts.stand_ins import random_layer
from pagedcl.transformations.experts.subgraph import Tokens, Unproved, shape_for
from pagedcl.transformations.fusions.linear import gate_name
from pagedcl.transformations.graph import DYNAMIC, Shape, scalar, shape_of

_TOLERANCE = 1e-4
_MOST_ELEMENTS = 1 << 26  # of the copies of x, where the model fixes the number of tokens


@dataclass(frozen=True)
class Probe:
    tokens: Tokens
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    def run(self, block: Block) -> np.ndarray:
        inputs = {block.x: self.x, block.ids: self.ids, block.weights: self.weights}
        [result] = block.subgraph.run(inputs, self.tokens)
        if result.ndim < 2 or math.prod(result.shape[:-1]) != len(self.x):
            raise Unproved
        return result


@dataclass(frozen=True)
class Mixture:
    """What a block was proved to be."""

    gate: int  # which of an expert's first products holds the gate
    up: int
    attributes: dict[str, Any]  # of the op
    leading: Shape | None  # the result's axes of tokens, unless they are those of x
    repeats: str  # if a token chooses an expert twice: "both" count, the "last", or "" for neither


def prove_mixture(block: Block) -> Mixture:
    """Raises Unproved unless the block computes what an `Experts` would."""
    runs = [(probe, probe.run(block)) for probe in _probes(block)]
    for gate, up, attributes in _candidates(block):
        if all(_is_close(result, _mixed(block, probe, gate, up, attributes)) for probe, result in runs):
            repeats = _how_repeats_count(block, runs[0][0], gate, up, attributes)
            return Mixture(gate, up, attributes, _leading_axes(block, runs), repeats)
    raise Unproved


def prove_tokens_apart(block: Block) -> None:
    """Raises Unproved unless a token's result stays the same in another place, and among other tokens."""
    *probes, crowded = _probes(block)
    for probe in probes:
        others = _probe(block, probe.tokens, np.resize(crowded.ids, probe.ids.shape), seed=1)
        rows = probe.run(block).reshape(len(probe.x), -1)
        for kept in (slice(0, None, 2), slice(1, None, 2)):
            arrays = [each.copy() for each in (others.x, others.ids, others.weights)]
            for array, own in zip(arrays, (probe.x, probe.ids, probe.weights), strict=True):
                array[kept] = own[kept]
            moved = Probe(probe.tokens, *(np.roll(array, 1, axis=0) for array in arrays)).run(block)
            if not _is_close(np.roll(moved.reshape(rows.shape), -1, axis=0)[kept], rows[kept]):
                raise Unproved


def _probes(block: Block) -> list[Probe]:
    """Every expert on ordinary values, and on values that any clamp would cut; then all tokens on a few."""
    random, probes = np.random.default_rng(0), []
    for wanted, magnitude in (((2, 3), 2), ((1, 7), 1e6)):
        tokens = _possible(block, wanted)
        choices = math.prod(tokens) * block.top_k
        ids = np.resize(random.permutation(block.experts), (-(-block.experts // choices), choices))
        probes += [_probe(block, tokens, each, magnitude) for each in ids]
    tokens = _possible(block, (3, 5))
    return [*probes, _probe(block, tokens, np.tile(np.arange(block.top_k), math.prod(tokens)))]


def _possible(block: Block, tokens: Tokens) -> Tokens:
    """These tokens, unless the model fixes their number, or that of the sequences."""
    *leading, _ = shape_of(block.ids)
    if DYNAMIC in leading:
        sequences, length = shape_of(block.x)[:2]
        return (sequences, max(tokens)) if sequences > 1 and length == DYNAMIC else tokens
    if math.prod(leading) * block.parts[0].down.experts * shape_of(block.x)[-1] > _MOST_ELEMENTS:
        raise Unproved
    return 1, math.prod(leading)


def _probe(block: Block, tokens: Tokens, ids: np.ndarray, magnitude: float = 2, seed: int = 0) -> Probe:
    random, ids = np.random.default_rng(seed), ids.reshape(-1, block.top_k)
    x = magnitude * random.standard_normal((len(ids), block.parts[0].ups[0].inputs))
    return Probe(tokens, x, ids, random.uniform(0.5, 2, ids.shape) * random.choice([-1, 1], ids.shape))


def _candidates(block: Block) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The ways in which gate and up may lie in the first products."""
    width, outputs = block.parts[0].down.inputs, [product.outputs for product in block.parts[0].ups]
    options = _gate_options(block.activation) | {"width": width}
    if outputs == [width, width]:
        for gate in (0, 1):
            yield gate, 1 - gate, options | {"gate_start": 0, "up_start": 0, "step": 1}
    elif outputs == [width]:  # a squared ReLU is a value gated by itself
        yield 0, 0, options | {"gate_start": 0, "up_start": 0, "step": 1}
    elif outputs == [2 * width]:
        for gate_start, up_start, step in ((0, width, 1), (width, 0, 1), (0, 1, 2), (1, 0, 2)):
            yield 0, 0, options | {"gate_start": gate_start, "up_start": up_start, "step": step}


def _gate_options(activation: list[ov.Node]) -> dict[str, Any]:
    """A guess, from the ops and the numbers that they take."""
    options: dict[str, Any] = {"gate": "silu", "alpha": 1.0, "offset": 0.0}
    roles = {"Minimum": "limit", "Swish": "alpha", "Multiply": "alpha", "Add": "offset"}
    for node in activation:
        kind = node.get_type_name()
        if kind in ("Gelu", "Relu"):
            options["gate"] = gate_name(node)
        elif kind == "Clamp":
            options["limit"] = node.get_attributes()["max"]
        elif kind in roles:
            options.update((roles[kind], n) for n in map(scalar, node.input_values()) if n is not None)
    return options | {"gate": "clamped"} if 0 < options.get("limit", 0) < math.inf else options


def _mixed(block: Block, probe: Probe, gate: int, up: int, options: dict[str, Any]) -> np.ndarray:
    """What the op would give, with the block's stand-ins as its weights."""
    products = [*block.parts[0].ups, block.parts[0].down]

    def project(place: int, x: np.ndarray) -> np.ndarray:
        layer = random_layer(place, block.experts, products[place])
        bias = 0 if products[place].bias is None else layer.biases[probe.ids]
        return layer.multiply_rows(x, probe.ids) + bias

    x = probe.x[:, None]
    halves = project(gate, x)[..., rows_of("gate", options)], project(up, x)[..., rows_of("up", options)]
    return (project(len(products) - 1, gated(*halves, options)) * probe.weights[..., None]).sum(1)


def _how_repeats_count(block: Block, probe: Probe, gate: int, up: int, options: dict[str, Any]) -> str:
    both = replace(probe, ids=np.zeros_like(probe.ids))
    last = replace(both, weights=both.weights * np.eye(block.top_k)[-1])
    with suppress(Unproved):
        result = both.run(block)
        for name, counted in (("both", both), ("last", last)):
            if _is_close(result, _mixed(block, counted, gate, up, options)):
                return name
    return ""


def _is_close(result: np.ndarray, expected: np.ndarray) -> bool:
    if result.size != expected.size:
        return False
    errors = np.linalg.norm(result.reshape(expected.shape) - expected.astype(np.float64), axis=-1)
    return bool((errors <= _TOLERANCE * np.linalg.norm(expected.astype(np.float64), axis=-1)).all())


def _leading_axes(block: Block, runs: list[tuple[Probe, np.ndarray]]) -> Shape | None:
    if all(result.shape[:-1] == shape_for(block.x, probe.tokens)[:-1] for probe, result in runs):
        return None
    if DYNAMIC not in shape_of(block.ids):
        return runs[0][1].shape[:-1]
    shapes = {tuple(1 if size == 1 else DYNAMIC for size in result.shape[:-1]) for _, result in runs}
    if len(shapes) > 1 or min(shapes).count(DYNAMIC) > 1:
        raise Unproved
    return min(shapes)
