"""SDPA over a growing KV cache becomes PagedAttention, if that can be proved right for every layer."""

import dataclasses
import math
from itertools import chain

import numpy as np
import openvino as ov
from openvino.passes import ModelPass

from pagedcl.transformations.graph import (
    DYNAMIC,
    SDPA,
    constant,
    convert,
    new_input,
    port_name,
    replace,
    reshape,
    shape_of,
    transpose,
)
from pagedcl.transformations.ops import PagedAttention, RecurrentOp
from pagedcl.transformations.paged_interface import (
    BLOCK_TABLE_INPUTS,
    cache_inputs,
    paged_attention,
    report_paged_layer,
    report_state,
    state_input,
    store_limits,
)
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.caches import SCALE, SINKS
from pagedcl.transformations.paging.fits import ConstantFit
from pagedcl.transformations.paging.flatten import Flattener, to_rows
from pagedcl.transformations.paging.probe import SHORTEST_USEFUL
from pagedcl.transformations.paging.proof import Proof, ProvedLayer, prove
from pagedcl.transformations.recurrent.recurrence import Recurrence
from pagedcl.transformations.report import STATE_SLOTS, LayerReport, Rewrite, StateReport


class SDPAToPagedAttention(ModelPass):
    """Leaves its report in `rewrite`. If that says the layers were left, the model is spoilt: discard it."""

    rewrite: Rewrite

    def __init__(self, padded_batches: bool) -> None:
        super().__init__()
        self._padded_batches = padded_batches

    def run_on_model(self, model: ov.Model) -> bool:
        nodes = [node for node in model.get_ordered_ops() if node.get_type_name() == SDPA]
        layers = [_report_sdpa(node) for node in nodes]
        try:
            self.rewrite = (
                _page(model, prove(model, nodes), self._padded_batches) if nodes else Rewrite(model, ())
            )
        except Declined as declined:
            self.rewrite = Rewrite(model, _with_reasons(layers, declined))
        except RuntimeError as error:  # the model may still run as it is
            cause = str(error).strip().splitlines()[-1]
            rejected = Declined(f"OpenVINO rejects the flat model: {cause}")
            self.rewrite = Rewrite(model, _with_reasons(layers, rejected))
        return bool(nodes)


def _with_reasons(layers: list[LayerReport], declined: Declined) -> tuple[LayerReport, ...]:
    def reason(index: int) -> str:
        return str(declined) if declined.layer in (None, index) else f"in layer {declined.layer}, {declined}"

    return tuple(dataclasses.replace(layer, reason=reason(index)) for index, layer in enumerate(layers))


def _page(model: ov.Model, proof: Proof, padded_batches: bool) -> Rewrite:
    static = proof.static
    if padded_batches and any(0 < proved.mask.chunk < SHORTEST_USEFUL for proved in proof.layers):
        raise Declined("it attends within chunks, which count padding and which ordinary batches would pass")
    inputs = {port_name(node): axes for node, axes in zip(static.token_inputs, static.axes, strict=True)}
    block_table = {name: new_input(name, ov.Type.i32, [DYNAMIC]) for name in BLOCK_TABLE_INPUTS}
    states = [state_input(index) for index in range(len(proof.recurrences))]
    slots = {STATE_SLOTS: new_input(STATE_SLOTS, ov.Type.i32, [DYNAMIC])} if states else {}
    recurrent_ops = [
        _recurrent_op(recurrence, {"state": state} | slots | block_table)
        for recurrence, state in zip(proof.recurrences, states, strict=True)
    ]

    flattener = Flattener(static, padded_batches)
    for assumption in proof.confirmed:
        flattener.substitute(assumption)
    for node in proof.live_nodes:
        flattener.respell(node)
    flattener.add_switches(proof.confirmed)
    for index, axes in proof.outputs.items():
        flattener.flatten_output(static.results[index], axes)

    caches: list[list[ov.Node]] = []
    layers: list[PagedAttention] = []
    for proved in proof.layers:
        if (writer := proved.layer.writer) is None:
            caches.append(cache_inputs(len(caches)))
            paging = [parameter.output(0) for parameter in (*caches[-1], *block_table.values())]
            layers.append(_replace_layer(proved, [*_new_rows(proved), *paging]))
        else:
            layers.append(_replace_layer(proved, layers[writer].input_values()[1:9]))
    reports = tuple(map(_report_layer, proof.layers, layers))
    state_reports = tuple(map(_replace_recurrence, proof.recurrences, recurrent_ops))
    flattener.connect_inputs()
    for parameter in model.get_parameters():
        model.remove_parameter(parameter)
    model.add_parameters(
        list(chain(flattener.inputs.values(), block_table.values(), *caches, slots.values(), states))
    )
    model.validate_nodes_and_infer_types()

    rewrite = Rewrite(
        model,
        reports,
        proof.context_limit,
        inputs,
        proof.outputs,
        padding_input=port_name(static.padding) if proof.drops_padding else None,
        beam_input=port_name(static.beam) if static.beam else None,
        states=state_reports,
        padding_reaches_state=proof.padding_reaches_state,
        zero_inputs=tuple(map(port_name, static.zero_inputs)),
        position_switch=proof.position_switch,
        limit_reason=proof.limit_reason,
        images=proof.images,
    )
    store_limits(rewrite)
    return rewrite


def _recurrent_op(recurrence: Recurrence, paging: dict[str, ov.Node]) -> RecurrentOp:
    form = recurrence.form
    inputs = [convert(to_rows(each.value, each.order), ov.Type.f32) for each in recurrence.inputs]
    inputs += [constant(values, np.float32) for values in form.constants]
    node = form.op(inputs + [paging[name].output(0) for name in form.op.STATE_INPUTS], **form.attributes)
    node.set_friendly_name(recurrence.output.value.get_node().get_friendly_name())
    return node


def _replace_recurrence(recurrence: Recurrence, node: RecurrentOp) -> StateReport:
    old = recurrence.output
    rows = reshape(convert(node.output(0), old.value.get_element_type()), [1, DYNAMIC, *old.token_shape])
    replace(old.value, transpose(rows, np.argsort(old.order).tolist()))
    return dataclasses.replace(report_state(node), variable=recurrence.state.name, axes=recurrence.form.axes)


def _new_rows(proved: ProvedLayer) -> list[ov.Output]:
    """The step's keys and values, as [tokens, heads * size]."""
    layer, rows = proved.layer, []
    for cached, cache in ((layer.key, proved.key_cache), (layer.value, proved.value_cache)):
        batch, head, length, size = cache.axes
        rows.append(convert(to_rows(cached.new, (batch, length, head, size)), layer.query.get_element_type()))
    return rows


def _replace_layer(proved: ProvedLayer, inputs: list[ov.Output]) -> PagedAttention:
    """`inputs` are the new node's, from the key to the block table."""
    layer, fits, mask = proved.layer, proved.fits, proved.mask
    _, heads, _, k_size = shape_of(layer.query)
    v_size = shape_of(layer.node.output(0))[3]
    constants = {index: fit.value for index, fit in fits.items() if isinstance(fit, ConstantFit)}
    scale, sinks = constants.get(SCALE), constants.get(SINKS)
    node = paged_attention(
        layer.node.get_friendly_name(),
        [to_rows(layer.query, (0, 2, 1, 3)), *inputs],
        alibi_slopes=mask.alibi_slopes,
        sinks=None if sinks is None else np.broadcast_to(sinks.ravel(), heads),
        num_heads=heads,
        num_kv_heads=shape_of(inputs[0])[1] // k_size,
        k_head_size=k_size,
        v_head_size=v_size,
        scale=1 / math.sqrt(k_size) if scale is None else scale.item(),
        sliding_window=mask.window,
        chunk_size=mask.chunk,
        write_kv_cache=layer.writer is None,
    )
    by_head = reshape(node.output(0), [1, DYNAMIC, heads, v_size])
    replace(layer.node.output(0), transpose(by_head, (0, 2, 1, 3)))
    return node


def _report_layer(proved: ProvedLayer, node: PagedAttention) -> LayerReport:
    report = report_paged_layer(node)
    if report.shares_cache:
        return report
    return dataclasses.replace(report, key_cache=proved.key_cache, value_cache=proved.value_cache)


def _report_sdpa(node: ov.Node) -> LayerReport:
    """As much as an SDPA's own shapes say, with 0 for the rest."""
    query, key, value = (
        [max(size, 0) for size in (1, 1, *shape_of(port))] for port in node.input_values()[:3]
    )
    heads, kv_heads = (shape[-3] if len(shape) > 5 else 1 for shape in (query, key))
    return LayerReport(
        node.get_friendly_name(), heads, kv_heads, key[-1], value[-1], sinks=node.get_input_size() > SINKS
    )
