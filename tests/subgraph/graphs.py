"""Small models of one attention layer over a KV cache, built by hand as a user would."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

# Ways to spell "causal, within the window, and not padding". All of them can be paged.
MASKS = ("boolean", "additive", "arithmetic", "infinite", "table")
SLOPES = [0.5, 0.25, 0.125, 0.0625]  # ALiBi's, for the default four heads
TABLE_ROWS = 96  # the "table" mask is cut from a constant, so it ends here
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def oracle(model):
    """An infer request on OpenVINO's CPU plugin, in f32 throughout."""
    return ov.Core().compile_model(model, "CPU", EXACT).create_infer_request()


def i64(values):
    return ops.constant(np.array(values, np.int64))


def f32(values):
    return ops.constant(np.array(values, np.float32))


def dimension(value, axis):
    return ops.gather(ops.shape_of(value), i64(axis), i64(0))


def variable(name, shape, element_type=ov.Type.f32):
    info = VariableInfo()
    info.variable_id, info.data_type, info.data_shape = name, element_type, ov.PartialShape(shape)
    return Variable(info)


class AttentionGraph:
    """Inputs query [batch, heads, new, k_size], key and value (with kv_heads), and output "out".

    `beam` adds the input beam_idx, and `padding` the input attention_mask [batch, past + new].
    `sizes` is (k_size, v_size). The parts are attributes, so that a test can build on them or replace
    them before it calls `model`.
    """

    def __init__(self, heads=4, kv_heads=2, sizes=(16, 16), beam=True, padding=True, batch=-1):
        self.heads, self.kv_heads, self.sizes = heads, kv_heads, sizes
        self.inputs, self.sinks = [], []
        self.query = self.add_input("query", [batch, heads, -1, sizes[0]])
        self.key = self.add_input("key", [batch, kv_heads, -1, sizes[0]])
        self.value = self.add_input("value", [batch, kv_heads, -1, sizes[1]])
        self.padding = self.add_input("attention_mask", [batch, -1], np.int64) if padding else None
        self.beam = self.add_input("beam_idx", [batch], np.int32) if beam else None
        self.batch = ops.unsqueeze(dimension(self.query, 0), i64(0))
        self.past_key, self.key_state = self._state("key", batch, sizes[0])
        self.past_value, self.value_state = self._state("value", batch, sizes[1])

        self.past = dimension(self.past_key, 2)
        self.total = ops.add(self.past, dimension(self.query, 2))
        self.key_index = ops.range(i64(0), self.total, i64(1), "i64")
        self.query_index = ops.range(self.past, self.total, i64(1), "i64")
        self.distance = ops.subtract(ops.unsqueeze(self.query_index, i64([0, 1, 3])), self.key_index)

    def add_input(self, name, shape, dtype=np.float32):
        parameter = ops.parameter(shape, dtype, name=name)
        parameter.output(0).set_names({name})
        self.inputs.append(parameter)
        return parameter

    def mask(self, spelling="boolean", window=0, alibi_slopes=None):
        if spelling == "arithmetic":  # no comparison at all: how far each key is outside the allowed band
            distance = ops.convert(self.distance, "f32")
            outside = ops.relu(ops.negative(distance))
            if window:
                outside = ops.add(outside, ops.relu(ops.subtract(distance, f32(window - 1))))
            if self.padding:
                kept = ops.unsqueeze(ops.convert(self.padding, "f32"), i64([1, 2]))
                outside = ops.add(outside, ops.subtract(f32(1), kept))
            mask = ops.multiply(ops.minimum(outside, f32(1)), f32(-1e9))
        else:
            mask = self.without_padding(self._band(spelling, window))
            if spelling == "boolean" and alibi_slopes is None:
                return mask
            mask = ops.select(mask, f32(0), f32(-np.inf if spelling == "infinite" else -65504))
        if alibi_slopes is None:
            return mask
        # Exporters go by the key's position alone, which differs from the distance by a constant a row.
        nearness = ops.negative(self.distance) if spelling == "arithmetic" else self.key_index
        bias = ops.multiply(f32(np.reshape(alibi_slopes, (1, -1, 1, 1))), ops.convert(nearness, "f32"))
        return ops.add(mask, bias)

    def without_padding(self, visible):
        if not self.padding:
            return visible
        return ops.logical_and(visible, ops.unsqueeze(ops.convert(self.padding, "boolean"), i64([1, 2])))

    def attention(self, mask=None, causal=False, scale=None, sinks=None):
        """SDPA over the cache with `key` and `value` appended."""
        keys, values = self.keys_and_values()
        if sinks is not None and scale is None:
            scale = self.sizes[0] ** -0.5
        if scale is not None and mask is None:
            mask = f32(0)
        extras = [mask, None if scale is None else f32(scale)]
        extras.append(None if sinks is None else f32(np.reshape(sinks, (1, -1, 1, 1))))
        node = ops.scaled_dot_product_attention(self.query, keys, values, causal=causal)
        node.set_arguments(node.input_values() + [extra.output(0) for extra in extras if extra is not None])
        return node

    def keys_and_values(self):
        """Appends the new tokens to both caches, and repeats their heads to match the query's."""
        keys = self.repeat_heads(self._append(self.past_key, self.key, self.key_state), self.sizes[0])
        values = self.repeat_heads(self._append(self.past_value, self.value, self.value_state), self.sizes[1])
        return keys, values

    def repeat_heads(self, cache, size):
        if self.kv_heads == self.heads:
            return cache
        group = i64([1, 1, self.heads // self.kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(cache, i64(2)), group, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, i64([0, self.heads, -1, size]), special_zero=True)

    def model(self, out, *more_outputs):
        out.output(0).add_names({"out"})
        return ov.Model([ops.result(value) for value in (out, *more_outputs)], self.sinks, self.inputs)

    def _band(self, spelling, window):
        if spelling != "table":
            visible = ops.greater_equal(self.distance, i64(0))
            return ops.logical_and(visible, ops.less(self.distance, i64(window))) if window else visible
        table = np.triu(np.tri(TABLE_ROWS, dtype=bool), 1 - (window or TABLE_ROWS))[None, None]
        past, total = ops.unsqueeze(self.past, i64(0)), ops.unsqueeze(self.total, i64(0))
        starts, stops = ops.concat([past, i64([0])], 0), ops.concat([total, total], 0)
        return ops.slice(ops.constant(table), starts, stops, i64([1, 1]), i64([2, 3]))

    def _state(self, name, batch, size):
        state = variable(f"past_{name}", [batch, self.kv_heads, -1, size])
        empty = ops.broadcast(f32(0), ops.concat([self.batch, i64([self.kv_heads, 0, size])], 0))
        past = ops.read_value(empty, state)
        return (ops.gather(past, self.beam, i64(0)) if self.beam else past), state

    def _append(self, past, new, state):
        cache = ops.concat([past, new], 2)
        self.sinks.append(ops.assign(cache, state))
        return cache


def stateful_attention(mask="boolean", window=0, alibi_slopes=None, scale=None, sinks=None, **graph_options):
    """The model of an AttentionGraph. `mask` is one of MASKS, or one of these:

    "causal": no mask but causal=True. "none": no mask at all. "input": the float input "mask".
    "dilated": causal, but only every other key. Of these only "causal" with `beam` can be paged.
    """
    if mask in ("causal", "none", "input"):
        graph_options["padding"] = False
    graph = AttentionGraph(**graph_options)
    if mask in MASKS:
        node = graph.mask(mask, window, alibi_slopes)
    elif mask == "dilated":
        even = ops.equal(ops.floor_mod(graph.distance, i64(2)), i64(0))
        node = ops.logical_and(graph.mask(), even)
    else:
        node = graph.add_input("mask", [-1, 1, -1, -1]) if mask == "input" else None
    return graph.model(graph.attention(node, causal=mask == "causal", scale=scale, sinks=sinks))


def step_inputs(model, rng, kept, new, beam_idx=None):
    """Random inputs for one step of a model made here or of a tiny export.

    kept is [batch, past + new], 0 at padding.
    """
    batch, total = kept.shape
    special = {
        "attention_mask": kept,
        "beam_idx": np.arange(batch) if beam_idx is None else beam_idx,
        "position_ids": np.maximum(np.cumsum(kept, axis=1) - 1, 0)[:, -new:],
        "input_ids": rng.integers(3, 128, (batch, new)),
        "mask": rng.standard_normal((batch, 1, new, total)),
    }
    inputs = {}
    for port in model.inputs:
        value = special.get(port.any_name)
        if value is None and not port.any_name.startswith("past_key_values"):
            sizes = [size.get_length() if size.is_static else -1 for size in port.partial_shape]
            value = rng.standard_normal([batch, *(new if size < 0 else size for size in sizes[1:])])
        if value is not None:
            inputs[port.any_name] = np.asarray(value, port.element_type.to_dtype())
    return inputs
