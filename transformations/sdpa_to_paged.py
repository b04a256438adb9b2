"""SDPA over a growing KV cache becomes PagedAttention, if that can be proved right for every layer."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import openvino as ov
from openvino.passes import ModelPass

from pagedcl.transformations.evaluate import CannotEvaluate
from pagedcl.transformations.graph import (
    DYNAMIC,
    SDPA,
    convert,
    new_input,
    port_name,
    replace,
    reshape,
    shape_of,
    transpose,
)
from pagedcl.transformations.paged_interface import (
    BLOCK_TABLE_INPUTS,
    cache_inputs,
    paged_attention,
    report_paged_layer,
    store_context_limit,
)
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.caches import Layer, describe_cache, find_layer
from pagedcl.transformations.paging.fits import ConstantFit, Fit, MaskFit
from pagedcl.transformations.paging.flatten import Flattener, to_rows
from pagedcl.transformations.paging.flow import Assumption, Flow
from pagedcl.transformations.paging.probe import Probe
from pagedcl.transformations.paging.specimen import Specimen
from pagedcl.transformations.report import Cache, LayerReport, Rewrite, TokenAxes

_MASK, _SCALE, _SINKS = 3, 4, 5
T = TypeVar("T")
R = TypeVar("R")


class SDPAToPagedAttention(ModelPass):
    """Leaves its report in `rewrite`. If that says the layers were left, the model is spoilt: discard it."""

    rewrite: Rewrite

    def run_on_model(self, model: ov.Model) -> bool:
        nodes = [node for node in model.get_ordered_ops() if node.get_type_name() == SDPA]
        left = [_report_sdpa(node) for node in nodes]
        try:
            self.rewrite = _page(model, _each_layer(find_layer, nodes)) if nodes else Rewrite(model, ())
        except Declined as declined:
            blamed = (
                str(declined) if declined.layer is None else f"layer {declined.layer} was left: {declined}"
            )
            reasons = [str(declined) if index == declined.layer else blamed for index in range(len(left))]
            layers = (
                dataclasses.replace(layer, reason=why) for layer, why in zip(left, reasons, strict=True)
            )
            self.rewrite = Rewrite(model, tuple(layers))
        return bool(nodes)


def _page(model: ov.Model, layers: list[Layer]) -> Rewrite:
    specimen = Specimen(model, layers)
    flow = Flow(specimen)
    caches = _each_layer(lambda layer: _check_layer(layer, flow), layers)
    outputs = {
        index: flow.axes(result.input_value(0), f"output {index}")
        for index, result in specimen.results.items()
    }
    live = flow.live_nodes()
    substituted = [assumption for node in live for assumption in flow.assumptions(node)]
    of_layers = _each_layer(lambda layer: _assume(layer, specimen), layers)
    assumptions = [assumption for assumed in of_layers for assumption in assumed] + substituted
    assumptions += filter(None, map(flow.table_limit, live))
    try:
        probe = Probe(specimen, flow, assumptions)
        context_limit = probe.verify()
    except CannotEvaluate as missing:
        raise Declined(f"a mask or shape uses {missing}, which cannot be probed") from None
    fits = iter(probe.fits)
    layer_fits = [{assumption.index: next(fits) for assumption in assumed} for assumed in of_layers]

    # All is proved. Nothing below declines.
    inputs = {port_name(node): axes for node, axes in zip(specimen.token_inputs, specimen.axes, strict=True)}
    flattener = Flattener(specimen)
    for assumption in substituted:
        fit = next(fits)
        if assumption.node.get_type_name() != "Reshape" or assumption.index == 0:
            flattener.substitute(assumption, fit)
    for node in live:
        if node.get_type_name() == "Reshape":
            flattener.respell_reshape(node)
    for index, axes in outputs.items():
        flattener.flatten_output(specimen.results[index], axes)
    block_table = [new_input(name, ov.Type.i32, [DYNAMIC]) for name in BLOCK_TABLE_INPUTS]
    added, reports = list(block_table), []
    for index, layer in enumerate(layers):
        added += cache_inputs(index)
        reports.append(_replace_layer(layer, caches[index], layer_fits[index], added[-2:] + block_table))
    flattener.connect_inputs()
    for parameter in model.get_parameters():
        model.remove_parameter(parameter)
    model.add_parameters([*flattener.inputs.values(), *added])
    model.validate_nodes_and_infer_types()
    store_context_limit(model, context_limit)

    padding = port_name(specimen.padding) if probe.reads_padding else None
    beam = port_name(specimen.beam) if specimen.beam else None
    return Rewrite(model, tuple(reports), context_limit, inputs, outputs, padding, beam)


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


def _assume(layer: Layer, specimen: Specimen) -> list[Assumption]:
    """What the probe must confirm of a layer's mask, scale and sinks."""
    node = layer.node
    if node.get_attributes()["causal"]:
        raise Declined("causal=True aligns its mask with the first cached key, not with the new tokens")
    if node.get_input_size() <= _MASK:
        raise Declined("it has no mask, so a token attends to later ones")
    assumptions = [Assumption(node, _MASK, MaskFit(heads=shape_of(layer.query)[1]))]
    for index in range(_SCALE, node.get_input_size()):
        shape = shape_of(node.input_value(index))
        token_axes = tuple(axis for axis, size in enumerate(shape) if specimen.sizes.extent(size).factors)
        assumptions.append(Assumption(node, index, ConstantFit(token_axes)))
    return assumptions


def _replace_layer(
    layer: Layer, caches: tuple[Cache, Cache], fits: dict[int, Fit], paging: list[ov.Node]
) -> LayerReport:
    _, heads, _, k_size = shape_of(layer.query)
    v_size = shape_of(layer.node.output(0))[3]
    rows = [to_rows(layer.query, (0, 2, 1, 3))]
    for cached, cache in zip((layer.key, layer.value), caches, strict=True):
        batch, head, length, size = cache.axes
        rows.append(convert(to_rows(cached.new, (batch, length, head, size)), layer.query.get_element_type()))
    mask = fits[_MASK]
    assert isinstance(mask, MaskFit)
    constants = {index: fit.value for index, fit in fits.items() if isinstance(fit, ConstantFit)}
    scale, sinks = constants.get(_SCALE), constants.get(_SINKS)
    node = paged_attention(
        layer.node.get_friendly_name(),
        rows + [parameter.output(0) for parameter in paging],
        alibi_slopes=mask.alibi_slopes,
        sinks=None if sinks is None else np.broadcast_to(sinks.ravel(), heads),
        num_heads=heads,
        num_kv_heads=shape_of(rows[1])[1] // k_size,
        k_head_size=k_size,
        v_head_size=v_size,
        scale=1 / math.sqrt(k_size) if scale is None else scale.item(),
        sliding_window=mask.window,
    )
    by_head = reshape(node.output(0), [1, DYNAMIC, heads, v_size])
    replace(layer.node.output(0), transpose(by_head, (0, 2, 1, 3)))
    return dataclasses.replace(report_paged_layer(node), key_cache=caches[0], value_cache=caches[1])


def _report_sdpa(node: ov.Node) -> LayerReport:
    """As much as an SDPA's own shapes say, with 0 for the rest."""
    query, key, value = (
        [max(size, 0) for size in (1, 1, *shape_of(port))] for port in node.input_values()[:3]
    )
    heads, kv_heads = (shape[-3] if len(shape) > 5 else 1 for shape in (query, key))
    return LayerReport(
        node.get_friendly_name(), heads, kv_heads, key[-1], value[-1], sinks=node.get_input_size() > _SINKS
    )
