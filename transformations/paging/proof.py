"""Puts the steps of the proof together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import openvino as ov

from pagedcl.transformations.evaluate import CannotEvaluate
from pagedcl.transformations.graph import shape_of
from pagedcl.transformations.images import Images
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.caches import MASK, SCALE, SINKS, Layer, describe_cache, find_layer
from pagedcl.transformations.paging.fits import ConstantFit, Fit, MaskFit
from pagedcl.transformations.paging.flow import Assumption, Flow
from pagedcl.transformations.paging.image_probe import find_images
from pagedcl.transformations.paging.probe import Probe
from pagedcl.transformations.paging.static_model import StaticModel
from pagedcl.transformations.paging.token_fits import BranchFit, PositionFit
from pagedcl.transformations.recurrent.find import find_recurrences
from pagedcl.transformations.recurrent.padding import padding_reaches_state
from pagedcl.transformations.recurrent.recurrence import Recurrence
from pagedcl.transformations.report import Cache, TokenAxes

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class ProvedLayer:
    layer: Layer
    key_cache: Cache
    value_cache: Cache
    fits: dict[int, Fit]  # of the mask, scale and sinks, by the index of that input

    @property
    def mask(self) -> MaskFit:
        fit = self.fits[MASK]
        assert isinstance(fit, MaskFit)
        return fit


@dataclass
class Proof:
    static: StaticModel
    layers: list[ProvedLayer]
    outputs: dict[int, TokenAxes]
    live_nodes: list[ov.Node]
    confirmed: list[Assumption]  # each per-step value that a live node reads, with its refined fit
    context_limit: int
    limit_reason: str | None
    drops_padding: bool
    recurrences: list[Recurrence]
    padding_reaches_state: bool
    position_switch: int | None
    images: Images | None


def prove(model: ov.Model, attention_nodes: Sequence[ov.Node]) -> Proof:
    """Makes the model static and proves that it can be paged, or raises Declined."""
    layers: list[Layer] = []
    _each_layer(lambda node: layers.append(find_layer(node, layers)), attention_nodes)
    static = StaticModel(model, layers)
    recurrences = find_recurrences(static)
    flow = Flow(static, recurrences)
    for recurrence in recurrences:
        for each in recurrence.inputs:
            flow.axes(each.value, f"what is added to the state {recurrence.state.name!r}")
    caches = _each_layer(lambda layer: _check_layer(layer, flow), layers)
    results = static.results.items()
    outputs = {index: flow.axes(result.input_value(0), f"output {index}") for index, result in results}

    live = flow.live_nodes()
    of_layers = _each_layer(lambda layer: _assume(layer, static), layers)
    of_values = [assumption for node in live for assumption in flow.assumptions(node)]
    of_tables = [assumption for node in live if (assumption := flow.table_limit(node))]
    try:
        probe = Probe(static, flow, list(chain(*of_layers, of_values, of_tables)))
        context_limit = probe.verify()
    except CannotEvaluate as missing:
        raise Declined(f"a mask or shape uses {missing}, which cannot be probed") from None

    proved = [
        ProvedLayer(layer, *cache, {assumption.index: probe.fit(assumption) for assumption in assumed})
        for layer, cache, assumed in zip(layers, caches, of_layers, strict=True)
    ]
    for number, reader in enumerate(proved):
        if (writer := reader.layer.writer) is not None and reader.mask.window != proved[writer].mask.window:
            raise Declined(f"it shares layer {writer}'s cache, but not its window", number)
    confirmed = [Assumption(each.node, each.index, probe.fit(each)) for each in of_values]
    masks = [each.value for each in confirmed if isinstance(each.fit, PositionFit) and each.fit.masks]
    switches = {each.fit.switch for each in confirmed if isinstance(each.fit, BranchFit)} - {None}
    if len(switches) > 1:
        raise Declined("the model changes at more than one length")
    of_masks = [assumed[0] for assumed in of_layers]
    return Proof(
        static=static,
        layers=proved,
        outputs=outputs,
        live_nodes=live,
        confirmed=confirmed,
        context_limit=context_limit,
        limit_reason=probe.limit_reason,
        drops_padding=probe.reads_padding,
        recurrences=recurrences,
        padding_reaches_state=probe.reads_padding and padding_reaches_state(recurrences, live, masks),
        position_switch=next(iter(switches), None),
        images=find_images(static, probe, of_masks, context_limit) if static.zero_inputs else None,
    )


def _each_layer(function: Callable[[T], R], layers: Iterable[T]) -> list[R]:
    """Maps a function over the layers, noting which of them it declines."""
    results: list[R] = []
    try:
        for layer in layers:
            results.append(function(layer))
    except Declined as declined:
        declined.layer = len(results)
        raise
    return results


def _check_layer(layer: Layer, flow: Flow) -> tuple[Cache, Cache]:
    if flow.axes(layer.query, "its query") != TokenAxes(batch=0, sequence=2):
        raise Declined("its query is not [batch, heads, length, size]")
    for cached in (layer.key, layer.value):
        if flow.axes(cached.new, f"what it adds to {cached.name!r}").sequence != cached.length_axis:
            raise Declined(f"{cached.name!r} does not grow along the sequence")
    heads = shape_of(layer.query)[1]
    key, value = describe_cache(layer.key, heads), describe_cache(layer.value, heads)
    if shape_of(layer.key.new)[key.axes[1]] != shape_of(layer.value.new)[value.axes[1]]:
        raise Declined("its keys and values have different numbers of heads")
    return key, value


def _assume(layer: Layer, static: StaticModel) -> list[Assumption]:
    """What the probe must confirm of a layer's mask, scale and sinks."""
    node = layer.node
    if node.get_attributes()["causal"]:
        raise Declined("causal=True aligns its mask with the first cached key, not with the new tokens")
    if node.get_input_size() <= MASK:
        raise Declined("it has no mask, so a token attends to later ones")
    assumptions = [
        Assumption(node, MASK, MaskFit(shape_of(layer.query)[1], has_sinks=node.get_input_size() > SINKS))
    ]
    for index in range(SCALE, node.get_input_size()):
        shape = shape_of(node.input_value(index))
        token_axes = tuple(axis for axis, size in enumerate(shape) if static.sizes.extent(size).factors)
        assumptions.append(Assumption(node, index, ConstantFit(token_axes)))
    return assumptions
