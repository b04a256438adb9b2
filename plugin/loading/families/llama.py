"""A Llama-family decoder as a stateful IR, with the inputs, state and ops of an optimum-intel export."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.utils.node_factory import NodeFactory

from pagedcl.errors import ModelError
from pagedcl.loading.families.delta_net import DeltaNetConfig, causal_convolution, gated_delta_rule
from pagedcl.loading.families.experts import mixture
from pagedcl.loading.families.llama_config import LlamaConfig
from pagedcl.loading.families.weights import StoredTensor, weight_node
from pagedcl.loading.formats.checkpoint import same_tensor
from pagedcl.transformations.graph import DYNAMIC, new_input

_CACHE_PARAMS = "cache_params.past.{0}cache_params.present.{0}"  # an export's name for a recurrent state


def build_llama(config: LlamaConfig, weights: Mapping[str, StoredTensor]) -> ov.Model:
    """The model shares the weights' memory, so they must outlive it."""
    weights = {name: each for name, each in weights.items() if not name.startswith(config.unused_tensors)}
    if config.tied_embeddings:
        config, weights = _settle_tie(config, weights)
    shapes = config.tensor_shapes(weights)
    for name, shape in shapes.items():
        if name not in weights:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        if weights[name].shape != shape:
            raise ModelError(f"{name} has the shape {weights[name].shape}, but config.json implies {shape}")
    for name in weights:
        # Some checkpoints also store RoPE's frequencies, which transformers too computes afresh.
        if name not in shapes and not name.endswith("rotary_emb.inv_freq"):
            raise ModelError(f"the checkpoint has a tensor {name} that config.json gives no use for")
    return _Builder(config, weights).model()


def _settle_tie(
    config: LlamaConfig, weights: Mapping[str, StoredTensor]
) -> tuple[LlamaConfig, Mapping[str, StoredTensor]]:
    """A tied matrix may be stored under either name or both. Two that differ are not tied after all."""
    rest = dict(weights)
    head = rest.pop("lm_head.weight", None)
    if head is None:
        return config, weights
    embeddings = rest.setdefault(f"{config.root(weights)}.embed_tokens.weight", head)
    if isinstance(head, np.ndarray) and isinstance(embeddings, np.ndarray) and same_tensor(head, embeddings):
        return config, rest
    return replace(config, tied_embeddings=False), rest | {"lm_head.weight": head}


class _Builder:
    def __init__(self, config: LlamaConfig, weights: Mapping[str, StoredTensor]) -> None:
        self.config = config
        self.weights = weights
        self.root = config.root(weights)
        self.input_ids = new_input("input_ids", ov.Type.i64, [DYNAMIC, DYNAMIC])
        self.attention_mask = new_input("attention_mask", ov.Type.i64, [DYNAMIC, DYNAMIC])
        self.position_ids = new_input("position_ids", ov.Type.i64, [DYNAMIC, DYNAMIC])
        self.beam_idx = new_input("beam_idx", ov.Type.i32, [DYNAMIC])
        self.assigns: list[ov.Node] = []

        self.batch = ops.gather(ops.shape_of(self.input_ids), _ints(0), 0)
        self.cos, self.sin = self.rotations()
        self.masks = {window: self.mask(window) for window in set(config.windows)}

    def model(self) -> ov.Model:
        embeddings = self.weight(f"{self.root}.embed_tokens.weight")
        x = ops.gather(embeddings, ops.convert(self.input_ids, ov.Type.i32), 0)
        for index in range(len(self.config.windows)):
            layer = f"{self.root}.layers.{index}"
            x = ops.add(x, self.mix_tokens(self.norm(x, f"{layer}.input_layernorm"), index))
            x = ops.add(x, self.feed_forward(self.norm(x, f"{layer}.post_attention_layernorm"), index))
        head = embeddings if self.config.tied_embeddings else self.weight("lm_head.weight")
        logits = ops.matmul(self.norm(x, f"{self.root}.norm"), head, False, True)
        logits.output(0).set_names({"logits"})
        inputs = [self.input_ids, self.attention_mask, self.position_ids, self.beam_idx]
        return ov.Model([ops.result(logits)], self.assigns, inputs, "llama")

    def mix_tokens(self, x: ov.Node, index: int) -> ov.Node:
        delta_net = self.config.delta_net
        if delta_net and index in delta_net.layers:
            return self.recurrence(x, index, delta_net)
        return self.attention(x, index)

    def attention(self, x: ov.Node, index: int) -> ov.Node:
        config, name = self.config, f"{self.root}.layers.{index}.self_attn"

        def project(letter: str, heads: int, size: int = config.head_size) -> ov.Node:
            return ops.reshape(self.linear(x, f"{name}.{letter}_proj"), _ints(0, 0, heads, size), True)

        def by_head(y: ov.Node, letter: str) -> ov.Node:
            if config.qk_norm and letter != "v":
                y = self.norm(y, f"{name}.{letter}_norm")
            return ops.transpose(y, _ints(0, 2, 1, 3))

        if config.gated_attention:
            both = project("q", config.heads, 2 * config.head_size)
            query, gate = (_part(both, at, at + config.head_size) for at in (0, config.head_size))
        else:
            query, gate = project("q", config.heads), None
        query = self.rotate(by_head(query, "q"))
        key = self.with_past(self.rotate(by_head(project("k", config.kv_heads), "k")), f"{index}.key")
        value = self.with_past(by_head(project("v", config.kv_heads), "v"), f"{index}.value")
        mask, scale = self.masks[config.windows[index]], _float(config.head_size**-0.5)
        y = ops.scaled_dot_product_attention(
            query, self.repeat(key), self.repeat(value), mask, scale, name=name
        )
        y = ops.transpose(y, _ints(0, 2, 1, 3))
        if gate:
            y = ops.multiply(y, ops.sigmoid(gate))
        y = ops.reshape(y, _ints(0, 0, config.heads * config.head_size), True)
        return self.linear(y, f"{name}.o_proj")

    def recurrence(self, x: ov.Node, index: int, config: DeltaNetConfig) -> ov.Node:
        name, number = f"{self.root}.layers.{index}.linear_attn", config.layers.index(index)
        x = self.without_padding(x)
        qkv, z, a, b = (self.linear(x, f"{name}.in_proj_{part}") for part in ("qkv", "z", "a", "b"))

        history, variable = self.state(_CACHE_PARAMS.format(f"conv.{number}"), *config.history_shape)
        qkv, history = causal_convolution(qkv, self.weight(f"{name}.conv1d.weight"), history, config.taps)
        self.assigns.append(ops.assign(history, variable))

        rate = ops.negative(ops.exp(self.weight(f"{name}.A_log")))
        log_decay = ops.multiply(rate, ops.softplus(ops.add(a, self.weight(f"{name}.dt_bias"))))
        state, variable = self.state(_CACHE_PARAMS.format(f"ssm.{number}"), *config.state_shape)
        y, updated = gated_delta_rule(config, _silu(qkv), log_decay, ops.sigmoid(b), state)
        self.assigns.append(ops.assign(updated, variable))

        gate = _silu(ops.reshape(z, _ints(0, 0, config.v_heads, config.v_head_size), True))
        y = ops.multiply(self.rms_norm(y, self.weight(f"{name}.norm.weight"), f"{name}.norm"), gate)
        return self.linear(ops.reshape(y, _ints(0, 0, config.widths[2]), True), f"{name}.out_proj")

    def without_padding(self, x: ov.Node) -> ov.Node:
        """Zeros in its place, so that padding on the left leaves a state at zero."""
        new, total = (
            ops.gather(ops.shape_of(each), _ints(1), 0) for each in (self.input_ids, self.attention_mask)
        )
        real = ops.slice(self.attention_mask, ops.subtract(total, new), total, _ints(1), _ints(1))
        return ops.multiply(x, ops.unsqueeze(ops.convert(real, ov.Type.f32), 2))

    def feed_forward(self, x: ov.Node, index: int) -> ov.Node:
        experts, name = self.config.experts, f"{self.root}.layers.{index}.mlp"
        if experts and index in experts.layers:
            return mixture(experts, x, name, self.weights, self.weight)
        return self.mlp(x, name)

    def mlp(self, x: ov.Node, name: str) -> ov.Node:
        gate = _silu(self.linear(x, f"{name}.gate_proj"))
        return self.linear(ops.multiply(gate, self.linear(x, f"{name}.up_proj")), f"{name}.down_proj")

    def linear(self, x: ov.Node, name: str) -> ov.Node:
        y = ops.matmul(x, self.weight(f"{name}.weight"), False, True, name=name)
        return ops.add(y, self.weight(f"{name}.bias")) if f"{name}.bias" in self.weights else y

    def norm(self, x: ov.Node, name: str) -> ov.Node:
        weight = self.weight(f"{name}.weight")
        return self.rms_norm(x, ops.add(weight, _float(1)) if self.config.norms_add_one else weight, name)

    def rms_norm(self, x: ov.Node | ov.Output, weight: ov.Node, name: str) -> ov.Node:
        variance = ops.reduce_mean(ops.power(x, _float(2)), _ints(-1), keep_dims=True)
        scale = ops.divide(_float(1), ops.sqrt(ops.add(variance, _float(self.config.epsilon))))
        return ops.multiply(weight, ops.multiply(x, scale), name=name)

    def weight(self, name: str) -> ov.Node:
        return weight_node(self.weights[name], name)

    def rotations(self) -> tuple[ov.Node, ov.Node]:
        """RoPE's cosines and sines, [batch, 1, tokens, head size]."""
        frequencies = ops.constant(np.array(self.config.frequencies, np.float32).reshape(1, -1, 1))
        positions = ops.convert(ops.unsqueeze(self.position_ids, 1), ov.Type.f32)
        angles = ops.transpose(ops.matmul(frequencies, positions, False, False), _ints(0, 2, 1))
        angles = ops.concat([angles, angles], -1)
        cos, sin = ops.cos(angles), ops.sin(angles)
        if (gain := self.config.rope_gain) != 1:
            cos, sin = ops.multiply(cos, _float(gain)), ops.multiply(sin, _float(gain))
        return ops.unsqueeze(cos, 1), ops.unsqueeze(sin, 1)

    def rotate(self, x: ov.Node) -> ov.Node:
        half, size = len(self.config.frequencies), self.config.head_size
        start = x if 2 * half == size else _part(x, 0, 2 * half)
        turned = ops.concat(
            [ops.multiply(_part(start, half, 2 * half), _float(-1)), _part(start, 0, half)], -1
        )
        rotated = ops.add(ops.multiply(start, self.cos), ops.multiply(turned, self.sin))
        return rotated if start is x else ops.concat([rotated, _part(x, 2 * half, size)], -1)

    def with_past(self, new: ov.Node, name: str) -> ov.Node:
        """The state that `beam_idx` selects with `new` appended, which becomes the next state."""
        heads, size = self.config.kv_heads, self.config.head_size
        past, variable = self.state(f"past_key_values.{name}present.{name}", heads, -1, size)
        present = ops.concat([past, new], -2)
        self.assigns.append(ops.assign(present, variable))
        return present

    def state(self, name: str, *shape: int) -> tuple[ov.Node, ov.op.util.Variable]:
        """The rows of a new variable that `beam_idx` selects. It starts as zeros; an axis of -1 grows."""
        info = ov.op.util.VariableInfo()
        info.variable_id, info.data_type, info.data_shape = name, ov.Type.f32, ov.PartialShape([-1, *shape])
        variable = ov.op.util.Variable(info)
        zeros = ops.broadcast(_float(0), ops.concat([self.batch, ops.constant(_ints(*shape).clip(0))], 0))
        return ops.gather(ops.read_value(zeros, variable), self.beam_idx, 0), variable

    def repeat(self, x: ov.Node) -> ov.Node:
        """Each key or value head, once for each query head of its group."""
        group = self.config.heads // self.config.kv_heads
        if group == 1:
            return x
        x = ops.broadcast(ops.unsqueeze(x, 2), _ints(1, 1, group, 1, 1), broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(x, _ints(0, self.config.heads, -1, self.config.head_size), True)

    def mask(self, window: int) -> ov.Node:
        """What is added to the scores, [batch, 1, queries, keys]."""
        new, total = (ops.gather(ops.shape_of(x), 1, 0) for x in (self.input_ids, self.attention_mask))
        keys = ops.range(0, total, 1, ov.Type.i64)
        queries = ops.unsqueeze(ops.range(ops.subtract(total, new), total, 1, ov.Type.i64), 1)
        visible = ops.less_equal(keys, queries)
        if window:
            visible = ops.bitwise_and(visible, ops.greater(keys, ops.subtract(queries, _ints(window))))
        real = ops.unsqueeze(ops.convert(self.attention_mask, ov.Type.boolean), _ints(1, 2))
        return ops.select(ops.bitwise_and(visible, real), _float(0), _float(-65504))


def _silu(x: ov.Node) -> ov.Node:
    """Not ops.swish, which adds a second input that exports do not have."""
    return NodeFactory("opset13").create("Swish", x.outputs())


def _part(heads: ov.Node, start: int, stop: int) -> ov.Node:
    return ops.slice(heads, _ints(start), _ints(stop), _ints(1), _ints(3))


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _float(value: float) -> ov.Node:
    return ops.constant(np.float32(value))
