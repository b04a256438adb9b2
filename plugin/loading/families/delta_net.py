"""Qwen3.5's recurrent layer: a short causal convolution, then the gated delta rule in a loop over tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import constant

_L2_EPSILON = 1e-6  # of queries and keys, whatever rms_norm_eps is
_END = 2**63 - 1


@dataclass(frozen=True)
class DeltaNetConfig:
    k_heads: int
    v_heads: int
    k_head_size: int
    v_head_size: int
    taps: int
    layers: tuple[int, ...]  # the others have attention

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's query, key and value."""
        return (self.k_heads * self.k_head_size,) * 2 + (self.v_heads * self.v_head_size,)

    @property
    def history_shape(self) -> tuple[int, int]:
        return sum(self.widths), self.taps

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.v_heads, self.k_head_size, self.v_head_size

    def tensor_shapes(self, name: str, hidden: int) -> dict[str, tuple[int, ...]]:
        channels, values = sum(self.widths), self.widths[2]
        return {
            f"{name}.in_proj_qkv.weight": (channels, hidden),
            f"{name}.in_proj_z.weight": (values, hidden),
            f"{name}.in_proj_a.weight": (self.v_heads, hidden),
            f"{name}.in_proj_b.weight": (self.v_heads, hidden),
            f"{name}.conv1d.weight": (channels, 1, self.taps),
            f"{name}.A_log": (self.v_heads,),
            f"{name}.dt_bias": (self.v_heads,),
            f"{name}.norm.weight": (self.v_head_size,),
            f"{name}.out_proj.weight": (hidden, values),
        }


def causal_convolution(x: ov.Node, weight: ov.Node, history: ov.Node, taps: int) -> tuple[ov.Node, ov.Node]:
    """x is [batch, tokens, channels], and history [batch, channels, taps]. Returns the next history too."""

    def from_token(start: int) -> ov.Node:
        return ops.slice(joined, constant([start]), constant([_END]), constant([1]), constant([2]))

    swap = constant([0, 2, 1])
    joined = ops.concat([history, ops.transpose(x, swap)], 2)
    y = ops.group_convolution(from_token(1), ops.unsqueeze(weight, constant([1])), [1], [0], [0], [1])
    return ops.transpose(y, swap), from_token(-taps)


def gated_delta_rule(
    config: DeltaNetConfig, qkv: ov.Node, log_decay: ov.Node, beta: ov.Node, state: ov.Node
) -> tuple[ov.Output, ov.Node]:
    """Returns the output, [batch, tokens, value heads, size], and the next state."""

    def unit_heads(x: ov.Output) -> ov.Node:
        """Each head with a length of 1, once for each value head that shares it."""
        y = ops.reshape(x, constant([0, 0, config.k_heads, config.k_head_size]), True)
        squares = ops.reduce_sum(ops.multiply(y, y), constant([-1]), keep_dims=True)
        y = ops.divide(y, ops.sqrt(ops.add(squares, constant(_L2_EPSILON, np.float32))))
        sharing = np.arange(config.k_heads).repeat(config.v_heads // config.k_heads)
        return ops.gather(y, constant(sharing), constant(2))

    query, key, value = ops.variadic_split(qkv, constant(-1), constant(config.widths)).outputs()
    inputs = [
        ops.multiply(unit_heads(query), constant(config.k_head_size**-0.5, np.float32)),
        unit_heads(key),
        ops.reshape(value, constant([0, 0, config.v_heads, config.v_head_size]), True),
        log_decay,
        beta,
    ]
    return _for_each_token(_delta_step, state, inputs)


def _delta_step(
    state: ov.Node, query: ov.Node, key: ov.Node, value: ov.Node, log_decay: ov.Node, beta: ov.Node
) -> tuple[ov.Node, ov.Node]:
    """S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  out = q @ S"""

    def column(x: ov.Node) -> ov.Node:
        return ops.unsqueeze(x, constant([-1]))

    def times_state(x: ov.Node) -> ov.Node:
        return ops.reduce_sum(ops.multiply(state, column(x)), constant([-2]))

    state = ops.multiply(state, column(column(ops.exp(log_decay))))
    delta = ops.multiply(ops.subtract(value, times_state(key)), column(beta))
    state = ops.add(state, ops.multiply(column(key), ops.unsqueeze(delta, constant([-2]))))
    return times_state(query), state


def _for_each_token(
    step: Callable[..., tuple[ov.Node, ov.Node]], state: ov.Node, inputs: Sequence[ov.Node]
) -> tuple[ov.Output, ov.Node]:
    """`step` takes the state and a token of each input, and gives an output and the next state."""
    axis, forwards = constant([1]), {"start": 0, "stride": 1, "part_size": 1, "end": -1, "axis": 1}
    tokens = [ops.parameter([-1, 1, *list(each.get_output_partial_shape(0))[2:]]) for each in inputs]
    carried = ops.parameter(state.get_output_partial_shape(0))
    output, updated = step(carried, *(ops.squeeze(token, axis) for token in tokens))
    results = [ops.result(each) for each in (ops.constant([True]), ops.unsqueeze(output, axis), updated)]

    loop = ops.loop(ops.gather(ops.shape_of(inputs[-1]), constant(1), constant(0)), ops.constant(True))
    loop.set_function(ov.Model(results, [*tokens, carried]))
    loop.set_special_body_ports([-1, 0])  # no counter; the first result says to go on
    for token, whole in zip(tokens, inputs, strict=True):
        loop.set_sliced_input(token, whole.output(0), *forwards.values())
    loop.set_merged_input(carried, state.output(0), results[2].output(0))
    outputs = loop.get_concatenated_slices(results[1].output(0), *forwards.values())
    last = loop.get_iter_value(results[2].output(0), -1)
    loop.validate_and_infer_types()
    return outputs, ops.convert(last, ov.Type.f32)  # ops.assign takes only a node of one output
