"""A model's nodes as plain Python objects, and the table of rules that lower them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.lowering.lengths import Shape
from pagedcl.lowering.tensors import Known, Tensor
from pagedcl.transformations.ops import CustomOp


@dataclass(eq=False)
class Value:
    """One output of a node."""

    dtype: str
    dims: tuple[int | None, ...] | None  # None where the size, or the rank, is dynamic
    constant: bool = False
    known: Known | None = None  # a constant that needs no computing
    readers: int = 0  # the nodes that need its elements on the device
    decides_shape: bool = False
    feeds_matrix_units: bool = False
    needs_f32: bool = False
    between_linears: bool = False  # one Linear writes it, and only the product of another reads it
    bounds: np.ndarray | None = None  # of the magnitudes in each column, if loading has proved any

    @classmethod
    def of(cls, port: ov.Output) -> "Value":
        shape = port.get_partial_shape()
        dims = (
            [dim.get_length() if dim.is_static else None for dim in shape] if shape.rank.is_static else None
        )
        return cls(port.get_element_type().get_type_name(), None if dims is None else tuple(dims))

    @property
    def narrow(self) -> bool:
        """Whether storing it in the model's precision loses nothing: its readers would round it anyway."""
        return self.feeds_matrix_units and not self.needs_f32

    def settle(self, shape: Sequence[int]) -> Shape:
        """The shape, with the sizes that the model fixes no longer marked as lengths."""
        if self.dims is None or len(self.dims) != len(shape):
            return tuple(shape)
        return tuple(fixed if fixed == size else size for fixed, size in zip(self.dims, shape, strict=True))


@dataclass(eq=False)
class Node:
    op: ov.Node
    type: str
    rule: "LoweringRule"
    attributes: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    prepared: Any = None  # what the rule's `prepare` returned
    on_host: bool = False  # evaluate it on the host, if that has all its inputs

    @property
    def name(self) -> str:
        return self.op.get_friendly_name()

    @property
    def dtype(self) -> str:
        return self.outputs[0].dtype


@dataclass(eq=False)
class Dataflow:
    """What a trace walks. `Graph` reads it from a model."""

    nodes: list[Node] = field(default_factory=list)  # each after those that it reads
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    producers: dict[Value, Node] = field(default_factory=dict)
    on_device: dict[Value, Tensor] = field(default_factory=dict)  # the constants that the host must not read


@dataclass(frozen=True)
class LoweringRule:
    """`lower(trace, node, *inputs)` returns the node's tensor, or a list of them."""

    lower: Callable[..., Any]
    host_inputs: Sequence[int] = ()  # inputs that decide shapes; the rule gets them as Known
    rounded_inputs: Callable[[Node], Sequence[int]] = field(default=lambda node: ())  # to the precision
    moves: Sequence[int] = ()  # inputs whose rounding is as good as rounding the outputs
    accepts: Callable[[ov.Node], bool] = field(default=lambda op: True)
    operands: Callable[[ov.Node], list[ov.Output]] = field(default=lambda op: op.input_values())
    prepare: Callable[..., Any] | None = None  # called once, with the node, the device and the precision


EVERY = range(1 << 16)  # for `host_inputs` and `moves`
RULES: dict[str, LoweringRule] = {}


def is_ours(op: ov.Node) -> bool:
    """OpenVINO has internal ops with the same type names as ours."""
    return isinstance(op, CustomOp)


def lowers(*types: str, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes the function the rule for nodes of these types."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(types, LoweringRule(function, **options)))
        return function

    return register
