"""Runs rewritten models with no OpenCL: our ops in plain numpy, and the others as OpenVINO defines them."""

import numpy as np
import openvino as ov

from pagedcl import transformations
from pagedcl.cl_kernels.checks.reference import ACTIVATIONS
from pagedcl.transformations.evaluate import evaluator
from pagedcl.transformations.experts.op import gated, route
from pagedcl.transformations.experts.weights import each_expert
from pagedcl.transformations.recurrent.convolution import causal_conv
from pagedcl.transformations.recurrent.loops import gated_delta_rule, selective_scan
from pagedcl.transformations.report import leading_mask
from tests.subgraph.graphs import oracle, step_inputs


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + epsilon) * weight


def linear(node, x, *others):
    weights = np.concatenate([matrix.floats() for matrix in node.matrices], dtype=np.float64)
    result = (rms_norm(x, *node.norm) if node.norm else x) @ weights.T
    if node.bias is not None:
        result += node.bias
    if node.gate:
        first, second = np.split(result, 2, axis=-1)
        result = ACTIVATIONS[node.gate](first) * second
    return result + others[-1] if node.residual else result


def experts(node, x, ids, weights, *others):
    def project(projection, rows, expert):
        bias = node.biases[projection]
        return matrices[projection][expert].floats() @ rows + (0 if bias is None else bias[expert])

    matrices = list(map(each_expert, node.projections))
    rows = (rms_norm(x, *node.norm) if node.norm else x).reshape(-1, x.shape[-1])
    result = np.zeros((len(rows), matrices[2][0].outputs))
    for index, (expert, weight) in enumerate(zip(ids.ravel(), weights.ravel(), strict=True)):
        gate, up = (project(each, rows[index // node.top_k].astype(np.float64), expert) for each in (0, 1))
        result[index // node.top_k] += weight * project(2, gated(gate, up, node.attributes), expert)
    return result.reshape(*x.shape[:-1], -1) + (others[-1] if node.residual else 0)


def rope(node, x, cos, sin):
    heads = x.reshape(*x.shape[:-1], -1, node.attributes["head_size"]).copy()
    part = heads[..., : cos.shape[-1]]
    if node.attributes["interleaved"]:
        partners = np.stack([-part[..., 1::2], part[..., ::2]], -1).reshape(part.shape)
    else:
        first, second = np.split(part, 2, axis=-1)
        partners = np.concatenate([-second, first], -1)
    part[...] = part * cos[..., None, :] + partners * sin[..., None, :]
    return heads.reshape(x.shape)


def paged_attention(node, query, key, value, key_cache, value_cache, past_lens, begins, *_):
    """Here a cache is a list with each sequence's rows, and there are no blocks."""
    options = node.attributes
    heads, kv_heads = options["num_heads"], options["num_kv_heads"]
    results = []
    for index, rows in enumerate(map(slice, begins[:-1], begins[1:])):
        for cache, new in ((key_cache, key), (value_cache, value)):
            cache[index] = [*cache[index], *new[rows]] if options["write_kv_cache"] else cache[index]
        keys, values = (
            np.reshape(cache[index], (len(cache[index]), kv_heads, -1)).repeat(heads // kv_heads, axis=1)
            for cache in (key_cache, value_cache)
        )
        queries = query[rows].reshape(-1, heads, options["k_head_size"]).astype(np.float64)
        scores = np.einsum("qhd,khd->hqk", queries, keys) * options["scale"]
        distance = past_lens[index] + np.arange(len(queries))[:, None] - np.arange(len(keys))
        if node.alibi_slopes is not None:
            scores -= node.alibi_slopes[:, None, None] * distance
        weights = np.exp(scores) * ((distance >= 0) & (distance < (options["sliding_window"] or np.inf)))
        if chunk := options["chunk_size"]:
            weights *= distance <= (distance[:, :1] % chunk)
        sinks = 0 if node.sinks is None else np.exp(node.sinks)[:, None, None]
        weights /= weights.sum(-1, keepdims=True) + sinks
        results.append(np.einsum("hqk,khd->qhd", weights, values).reshape(len(queries), -1))
    return np.concatenate(results)


def recurrent(maths):
    """Here a state is a list with each sequence's slot, which is None at first."""

    def run_op(node, *arguments):
        *inputs, states, _, past_lens, begins = arguments
        tokens, constants = inputs[: len(node.widths)], inputs[len(node.widths) :]
        results = []
        for index, rows in enumerate(map(slice, begins[:-1], begins[1:])):
            if rows.start < rows.stop:
                state = states[index] if past_lens[index] else np.zeros((1, *node.state_shape))
                own = [each[None, rows].astype(np.float64) for each in tokens]
                output, states[index] = maths(node.attributes, state, *own, *constants)
                results.append(output.reshape(rows.stop - rows.start, -1))
        return np.concatenate(results)

    return run_op


OURS = {
    "CausalConv": recurrent(causal_conv),
    "GatedDeltaRule": recurrent(gated_delta_rule),
    "SelectiveScan": recurrent(selective_scan),
    "Experts": experts,
    "Linear": linear,
    "PagedAttention": paged_attention,
    "RMSNorm": lambda node, x, weight: rms_norm(x, weight, node.attributes["epsilon"]),
    "RoPE": rope,
}


def run(model, inputs):
    """The model's outputs, in order."""
    values = {}
    for node in model.get_ordered_ops():
        kind, arguments = node.get_type_name(), [values[source] for source in node.input_values()]
        if kind == "Parameter":
            results = [inputs.get(node.get_friendly_name())]
        elif kind == "Result":
            continue
        elif kind == "Router":
            results = route(arguments[0], node.bias, node.attributes)
        elif kind in OURS:
            results = [OURS[kind](node, *arguments).astype(np.float32)]
        else:
            results = _standard(node, arguments)
        values.update(zip(node.outputs(), results, strict=True))
    return [values[result.input_value(0)] for result in model.get_results()]


def _standard(node, arguments):
    if node.get_type_name() == "Multiply" and node.get_element_type() == ov.Type.f16:
        return [np.multiply(*arguments, dtype=np.float32)]  # like the CPU plugin, do not round decompression
    return evaluator(node)(*arguments)


class PagedRunner:
    """Feeds a Rewrite the inputs of the original model, as a runtime would."""

    def __init__(self, rewrite, batch):
        self.rewrite = rewrite
        names = [port.any_name for port in rewrite.model.inputs if "_cache." in port.any_name]
        self.caches = {name: [[] for _ in range(batch)] for name in names}
        self.caches |= {f"state.{number}": [None] * batch for number in range(len(rewrite.states))}

    def step(self, inputs, kept, new, order, **extra):
        new_kept = kept[:, -new:].astype(bool)
        self.caches = {name: [cache[row] for row in order] for name, cache in self.caches.items()}
        flat = {
            name: np.moveaxis(inputs[name], (axes.batch, axes.sequence), (0, 1))[new_kept]
            for name, axes in self.rewrite.inputs.items()
        }
        flat[transformations.TOKEN_POSITIONS] = (kept.cumsum(1) - 1)[:, -new:][new_kept]
        flat[transformations.PADDED_POSITIONS] = np.nonzero(new_kept)[1] + kept.shape[1] - new
        flat[transformations.LEADING_MASK] = leading_mask(kept.astype(bool), new)[new_kept]
        furthest = np.max(inputs.get("position_ids", 0))
        flat[transformations.FURTHEST_POSITIONS] = np.full(new_kept.sum(), furthest)
        flat["past_lens"] = kept[:, :-new].sum(1)
        flat["subsequence_begins"] = np.append(0, new_kept.sum(1).cumsum())
        return run(self.rewrite.model, flat | self.caches | extra)


def assert_matches_original(model, rewrite, batch=3, last_rows_only=False):
    """Over a left-padded prefill, a chunk, a beam reorder and decode steps, against the CPU plugin."""
    rng, request, runner = np.random.default_rng(0), oracle(model), PagedRunner(rewrite, batch)
    pasts = {
        port.any_name: np.zeros(
            (batch, port.partial_shape[1].get_length(), 0, port.partial_shape[3].get_length())
        )
        for port in model.inputs
        if port.any_name.startswith("past_key_values")
    }
    kept = np.zeros((batch, 0), np.int64)
    for step, new in enumerate((11, 3, 1, 1)):
        reorders = step == 2 and rewrite.beam_input
        order = np.maximum(np.arange(batch)[::-1], batch // 2) if reorders else np.arange(batch)
        kept = np.pad(kept[order], ((0, 0), (0, new)), constant_values=1)
        if step == 0 and rewrite.padding_input and not rewrite.padding_reaches_state:
            kept[np.arange(new) < 3 * np.arange(batch)[:, None]] = 0
        inputs = step_inputs(model, rng, kept, new, order)
        expected = request.infer(inputs | pasts)
        pasts = {name: expected[name.replace("past_key_values", "present")] for name in pasts}
        rows = kept[:, -new:].sum(1).cumsum() - 1 if last_rows_only else np.arange(kept[:, -new:].sum())
        actual = runner.step(inputs, kept, new, order, logit_rows=rows)
        for got, (index, axes) in zip(actual, rewrite.outputs.items(), strict=True):
            wanted = np.moveaxis(expected[index], (axes.batch, axes.sequence), (0, 1))[kept[:, -new:] == 1]
            wanted = wanted if index else wanted[rows]
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())
    variables = {state.name: state.state.data for state in request.query_state()} if rewrite.states else {}
    for number, state in enumerate(rewrite.states):
        got, wanted = np.concatenate(runner.caches[f"state.{number}"]), variables[state.variable]
        np.testing.assert_allclose(got, wanted.transpose(state.axes), atol=1e-4 * np.abs(wanted).max())
