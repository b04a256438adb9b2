"""Small helpers for reading and rewiring graphs, and the base of the passes that match one node."""

import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import DTypeLike
from openvino.passes import Manager, Matcher, MatcherPass, Or, WrapType

from pagedcl.errors import InputError
from pagedcl.transformations.evaluate import constant_value
from pagedcl.transformations.lifetime import owning_ops

Shape = tuple[int, ...]
DYNAMIC = -1
TO_THE_END = 2**31 - 1  # exporters write "to the end" as a bound of this or more
SDPA = "ScaledDotProductAttention"
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_LONGEST_BLOCK = 500  # nodes between a residual's source and its sum
_running = threading.RLock()  # the collector has one switch for all threads


class NodePass(MatcherPass):
    """A pass that offers each node of the types in ROOTS to `rewrite`, in topological order."""

    ROOTS: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        super().__init__()
        pattern = Or([WrapType(root) for root in self.ROOTS])
        this = weakref.proxy(self)  # the collector cannot see a cycle through OpenVINO
        self.register_matcher(
            Matcher(pattern, type(self).__name__), lambda matcher: this.rewrite(matcher.get_match_root())
        )

    def rewrite(self, node: ov.Node) -> bool:
        """Returns whether the graph changed."""
        raise NotImplementedError


def require_model(model: object) -> None:
    if not isinstance(model, ov.Model):
        raise InputError(f"the model must be an ov.Model, not {type(model).__name__}: read it first")


def run_passes(model: ov.Model, *passes: object) -> None:
    """Runs passes in order. Validating the whole model after each would cost more than they do."""
    manager = Manager()
    manager.set_per_pass_validation(False)
    for each in passes:
        manager.register_pass(each)
    # get_target_inputs() gives bare pointers, so the collector must not free a dead consumer under a pass.
    with _running:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with owning_ops(model):
                manager.run_passes(model)
        finally:
            if was_collecting:
                gc.enable()


def kind_of(value: ov.Output) -> str:
    return value.get_node().get_type_name()


def shape_of(value: ov.Output) -> Shape:
    """The dimensions, with DYNAMIC for an unknown one. An unknown rank gives one unknown dimension."""
    return _parse_shape(value.get_partial_shape().to_string())


@lru_cache(maxsize=4096)
def _parse_shape(text: str) -> Shape:
    # Some twenty times faster than iterating over a PartialShape.
    return tuple(int(size) if size.isdigit() else DYNAMIC for size in text[1:-1].split(",") if size)


def integers(value: ov.Output) -> list[int] | None:
    """The elements of a constant, such as a list of axes."""
    values = constant_value(value)
    return None if values is None else [int(element) for element in values.ravel()]


def scalar(value: ov.Output) -> float | None:
    """The element of a constant that has only one."""
    values = constant_value(value, most=1)
    return None if values is None or values.size != 1 else float(values.ravel()[0])


def last_axis_constant(value: ov.Output, like: ov.Output) -> np.ndarray | None:
    """A constant as f32 [size], if it broadcasts to `like` and varies along the last axis only."""
    shape, target = shape_of(value), shape_of(like)
    if len(shape) > len(target) or any(size != 1 for size in shape[:-1]) or target[-1] == DYNAMIC:
        return None
    values = constant_value(value)
    if values is None or values.size not in (1, target[-1]):
        return None
    return np.broadcast_to(values.astype(np.float32).ravel(), target[-1])


def part_of_axis(value: ov.Output, axis: int) -> slice | None:
    """Which part of its source a value is, if it was cut from it along this axis, counted from the end."""
    node = value.get_node()
    if kind_of(value) not in ("Slice", "Split", "VariadicSplit"):
        return None
    whole, size = shape_of(node.input_value(0)), shape_of(value)[axis]
    if DYNAMIC in (whole[axis], size):
        return None
    if kind_of(value) != "Slice":
        start = sum(shape_of(part)[axis] for part in node.outputs()[: value.get_index()])
        return slice(start, start + size) if size < whole[axis] else None
    bounds = [scalar(source) for source in node.input_values()[1:]]
    if len(bounds) != 4 or bounds[3] not in (axis, len(whole) + axis):
        return None
    known = [int(bound) for bound in bounds if bound is not None]
    return slice(*known[:3]) if len(known) == 4 else None


def port_name(port: ov.Node | ov.Output) -> str:
    """The name by which a caller knows an input or output, given it or its node."""
    port = port.output(0) if isinstance(port, ov.Node) else port
    names, friendly = port.get_names(), port.get_node().get_friendly_name()
    return friendly if friendly in names or not names else min(names)


def before(value: ov.Output, *kinds: str) -> ov.Output:
    """The value from which a chain of nodes of these types makes this one, each from its first input."""
    while kind_of(value) in kinds:
        value = value.get_node().input_value(0)
    return value


def elements_read(node: ov.Node) -> list[ov.Output]:
    """The inputs of which a node reads more than the shape."""
    return [] if node.get_type_name() == "ShapeOf" else node.input_values()


def consumers(value: ov.Output) -> list[ov.Node]:
    """The nodes that read a value's elements, oldest first."""
    nodes = (target.get_node() for target in value.get_target_inputs())
    return sorted((node for node in nodes if node.get_type_name() != "ShapeOf"), key=ov.Node.get_instance_id)


def sole_consumer(value: ov.Output, *kinds: str) -> ov.Node | None:
    """The one node that reads a value's elements, if it is of one of these types."""
    nodes = consumers(value)
    return nodes[0] if len(nodes) == 1 and nodes[0].get_type_name() in kinds else None


def either_order(node: ov.Node) -> tuple[tuple[ov.Output, ov.Output], ...]:
    """The operands of a commutative op, both ways round."""
    first, second = node.input_values()
    return (first, second), (second, first)


def other_operand(node: ov.Node, operand: ov.Output) -> ov.Output:
    first, second = node.input_values()
    return second if first == operand else first


def upstream(
    values: Iterable[ov.Output], sources: Callable[[ov.Node], Iterable[ov.Output]] = ov.Node.input_values
) -> Iterator[ov.Node]:
    """Each node that the values depend on, after its own sources. `sources` may cut the walk short."""
    seen = set()
    stack = [(value.get_node(), False) for value in values]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node.get_instance_id() not in seen:
            seen.add(node.get_instance_id())
            stack.append((node, True))
            stack.extend((source.get_node(), False) for source in sources(node))


def is_constant(value: ov.Output) -> bool:
    return all(node.get_input_size() or node.get_type_name() == "Constant" for node in upstream([value]))


def is_near_source(source: ov.Output, value: ov.Output) -> bool:
    """Whether a value is computed from this one, within about a layer."""
    is_static = DYNAMIC not in shape_of(source)
    waiting, seen = deque([value]), {value}
    while waiting and source not in seen and len(seen) < _LONGEST_BLOCK:
        for each in waiting.popleft().get_node().input_values():
            if each not in seen and (is_static or DYNAMIC in shape_of(each)):
                seen.add(each)
                waiting.append(each)
    return source in seen


def replace(old: ov.Output, new: ov.Output) -> None:
    """Gives `new` the consumers and names of `old`."""
    names = old.get_names()
    for target in old.get_target_inputs():
        target.replace_source_output(new)
    if names and kind_of(new) != "Parameter":  # an input keeps the names that callers know
        old.set_names(set())
        new.add_names(names)


def replace_with_node(old: ov.Node, new: ov.Node) -> None:
    """Gives `new` the consumers and names of `old`. Both have one output."""
    new.set_friendly_name(old.get_friendly_name())
    replace(old.output(0), new.output(0))


def new_input(name: str, element_type: ov.Type, shape: Sequence[int]) -> ov.Node:
    parameter = ov.op.Parameter(element_type, ov.PartialShape(list(shape)))
    parameter.set_friendly_name(name)
    parameter.output(0).set_names({name})
    return parameter


def constant(values: object, dtype: DTypeLike = np.int64) -> ov.Output:
    return ov.op.Constant(np.array(values, dtype)).output(0)


def convert(value: ov.Output, element_type: ov.Type) -> ov.Output:
    return value if value.get_element_type() == element_type else ops.convert(value, element_type).output(0)


def reshape(value: ov.Output, shape: Sequence[int]) -> ov.Output:
    """In `shape`, 0 keeps a dimension and -1 takes what is left. Reshapes in a row become one."""
    source = value if 0 in shape else before(value, *RESHAPES)
    return ops.reshape(source, constant(shape), special_zero=True).output(0)


def transpose(value: ov.Output, order: Sequence[int]) -> ov.Output:
    """Transposes in a row become one, or none."""
    while kind_of(value) == "Transpose" and (earlier := integers(value.get_node().input_value(1))):
        value, order = value.get_node().input_value(0), [earlier[axis] for axis in order]
    return value if list(order) == sorted(order) else ops.transpose(value, constant(order)).output(0)


def dimension(value: ov.Output, axis: int) -> ov.Output:
    """One dimension of a value as it runs, as an i64 scalar."""
    return ops.gather(ops.shape_of(value), constant(axis), constant(0)).output(0)
