"""A layer's mixture of experts: its tensors, and the graph that optimum-intel writes for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import constant

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    width: int
    normalised: bool  # whether a token's weights add up to 1
    layers: frozenset[int]  # the others have a plain MLP

    def tensor_shapes(self, name: str, hidden: int, stored: Collection[str]) -> dict[str, tuple[int, ...]]:
        """Stacked, as transformers 5 holds them, unless the stored names have a tensor for each expert."""
        shapes: dict[str, tuple[int, ...]] = {f"{name}.gate.weight": (self.count, hidden)}
        if not _are_apart(name, stored):
            return shapes | {
                f"{name}.experts.gate_up_proj": (self.count, 2 * self.width, hidden),
                f"{name}.experts.down_proj": (self.count, hidden, self.width),
            }
        sizes = (self.width, hidden), (self.width, hidden), (hidden, self.width)
        for expert in range(self.count):
            for projection, shape in zip(_PROJECTIONS, sizes, strict=True):
                shapes[f"{name}.experts.{expert}.{projection}.weight"] = shape
        return shapes


def mixture(
    config: ExpertsConfig, x: ov.Node, name: str, stored: Collection[str], weight: Callable[[str], ov.Node]
) -> ov.Node:
    """Every expert on every token, times a weight that is 0 for those not chosen. `fuse` undoes the waste."""

    def project(rows: ov.Node | ov.Output, projection: str) -> ov.Node:
        if _are_apart(name, stored):
            names = (f"{name}.experts.{expert}.{projection}.weight" for expert in range(config.count))
            stack = ops.concat([ops.unsqueeze(weight(each), first_axis) for each in names], 0)
        else:
            stack = weight(f"{name}.experts.{projection}")
        return ops.matmul(rows, stack, False, True, name=f"{name}.experts.{projection}")

    first_axis, hidden = constant([0]), x.get_output_partial_shape(0)[2].get_length()
    rows = ops.reshape(x, constant([-1, hidden]), False)
    logits = ops.matmul(rows, weight(f"{name}.gate.weight"), False, True, name=f"{name}.gate")
    weights, ids = ops.topk(ops.softmax(logits, -1), config.top_k, -1, "max", "value").outputs()
    if config.normalised:
        weights = ops.divide(weights, ops.reduce_sum(weights, constant([-1]), keep_dims=True))
    zeros = ops.broadcast(constant(0, np.float32), ops.shape_of(logits))
    by_expert = ops.transpose(ops.scatter_elements_update(zeros, ids, weights, constant(1)), constant([1, 0]))

    copies = ops.tile(ops.unsqueeze(rows, first_axis), constant([config.count, 1, 1]))
    if _are_apart(name, stored):
        gate, up = project(copies, "gate_proj"), project(copies, "up_proj")
    else:
        gate, up = ops.split(project(copies, "gate_up_proj"), constant(-1), 2).outputs()
    results = project(ops.multiply(ops.swish(gate), up), "down_proj")
    total = ops.reduce_sum(ops.multiply(results, ops.unsqueeze(by_expert, constant([2]))), first_axis)
    return ops.reshape(total, ops.shape_of(x), False)


def _are_apart(name: str, stored: Collection[str]) -> bool:
    return any(f"{name}.experts.0.{projection}.weight" in stored for projection in _PROJECTIONS)
