"""Follows the tokens through a static model, to prove that only attention and recurrences mix them.

Each value is one of four things. A constant. PerToken: a function of one token's inputs. PerStep:
made from lengths, padding or all the positions, like a mask. Or Mixed: made from several tokens'
contents. The outputs must be per token. A PerStep value may feed a PerToken one only if it has a
simple form, such as a constant or a position; that is assumed here, and probed afterwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import openvino as ov

from pagedcl.transformations.graph import (
    DYNAMIC,
    SDPA,
    Shape,
    integers,
    port_name,
    shape_of,
    sole_consumer,
    upstream,
)
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.experts import Dispatches, lists_tokens
from pagedcl.transformations.paging.fits import Fit, IndexFit, ShapeFit
from pagedcl.transformations.paging.layouts import (
    Layout,
    MixesTokens,
    is_shape_input,
    layout_after,
    layout_of_shape,
)
from pagedcl.transformations.paging.static_model import BATCH, NEW, POSITION_INPUT, StaticModel
from pagedcl.transformations.paging.token_fits import AnglesFit, BranchFit, PositionFit
from pagedcl.transformations.recurrent.recurrence import Recurrence
from pagedcl.transformations.report import TokenAxes


@dataclass(frozen=True)
class PerToken:
    layout: Layout
    content: bool  # False if it depends on nothing but the token's position


@dataclass(frozen=True)
class PerStep:
    pass


@dataclass(frozen=True)
class Mixed:
    reason: str


Kind = PerToken | PerStep | Mixed | None  # None is a constant


@dataclass(frozen=True)
class Assumption:
    """Input `index` of `node` has the form that `fit` describes."""

    node: ov.Node
    index: int
    fit: Fit

    @property
    def value(self) -> ov.Output:
        return self.node.input_value(self.index)


class Flow:
    def __init__(self, static: StaticModel, recurrences: Sequence[Recurrence]) -> None:
        self._static = static
        self._position_axes = static.position_axes
        self._recurrences = {each.output.value.get_node().get_instance_id(): each for each in recurrences}
        self._sizes = static.sizes
        self._kinds: dict[int, Kind] = {}
        self._assumed: dict[int, dict[int, Fit]] = {}
        self._dispatches = Dispatches(self._sizes)
        self._dispatched: dict[int, list[ov.Output]] = {}  # by the node that gives the experts' result
        for parameter in static.model.get_parameters():
            self._kinds[parameter.get_instance_id()] = Mixed("the cache is also read outside attention")
        if static.padding:
            self._kinds[static.padding.get_instance_id()] = PerStep()
        for parameter in static.zero_inputs:
            self._kinds[parameter.get_instance_id()] = PerStep()
        for parameter in static.token_inputs:
            layout = layout_of_shape(shape_of(parameter.output(0)), self._sizes)
            self._kinds[parameter.get_instance_id()] = PerToken(
                layout, port_name(parameter) != POSITION_INPUT
            )
        for node in static.model.get_ordered_ops():
            if node.get_type_name() not in ("Parameter", "Constant", "Result"):
                self._kinds[node.get_instance_id()] = self._classify(node)

    def kind(self, value: ov.Output) -> Kind:
        return self._kinds.get(value.get_node().get_instance_id())

    def has_content(self, value: ov.Output) -> bool:
        return _has_content(self.kind(value))

    def axes(self, value: ov.Output, what: str) -> TokenAxes:
        """Where the tokens lie in a value that must hold each once, on two axes of their own."""
        kind, shape = self.kind(value), shape_of(value)
        if isinstance(kind, Mixed):
            raise Declined(kind.reason)
        if isinstance(kind, PerToken) and self._sizes[NEW] in shape and self._sizes[BATCH] in shape:
            return TokenAxes(shape.index(self._sizes[BATCH]), shape.index(self._sizes[NEW]))
        raise Declined(f"{what} does not hold one result for each token")

    def live_nodes(self) -> list[ov.Node]:
        """The per-token nodes that the paged model keeps, in topological order."""
        layers = {layer.node.get_instance_id(): layer for layer in self._static.layers}

        def sources(node: ov.Node) -> list[ov.Output]:
            if layer := layers.get(node.get_instance_id()):
                return [layer.query, layer.key.new, layer.value.new]
            if recurrence := self._recurrences.get(node.get_instance_id()):
                return [each.value for each in recurrence.inputs]
            values = self._dispatched.get(node.get_instance_id()) or node.input_values()
            return [value for value in values if isinstance(self.kind(value), PerToken)]

        return list(upstream((result.input_value(0) for result in self._static.results.values()), sources))

    def assumptions(self, node: ov.Node) -> list[Assumption]:
        assumed = self._assumed.get(node.get_instance_id(), {})
        return [Assumption(node, index, fit) for index, fit in assumed.items()]

    def table_limit(self, node: ov.Node) -> Assumption | None:
        """If a node looks positions up in a table, that they stay inside it."""
        kind = node.get_type_name()
        if kind not in ("Gather", "GatherElements") or self.has_content(node.output(0)):
            return None
        axes = integers(node.input_value(2)) if kind == "Gather" else [node.get_attributes()["axis"]]
        return Assumption(node, 1, IndexFit(shape_of(node.input_value(0))[axes[0]])) if axes else None

    def _classify(self, node: ov.Node) -> Kind:
        name = node.get_type_name()
        kinds = [self.kind(value) for value in node.input_values()]
        if not any(kinds) and name not in ("RandomUniform", "Multinomial"):
            return None
        if name == "ShapeOf":
            return PerStep()
        is_replaced = name == SDPA or node.get_instance_id() in self._recurrences
        if is_replaced and DYNAMIC not in shape_of(node.output(0)):
            return PerToken(layout_of_shape(shape_of(node.output(0)), self._sizes), content=True)
        if mixed := next((kind for kind in kinds if isinstance(kind, Mixed)), None):
            return self._after_experts(node) or mixed
        content = any(_has_content(kind) for kind in kinds)
        try:
            return PerToken(self._layout(node, kinds), content)
        except MixesTokens:
            if not content:
                return PerStep()
            return Mixed(f"{name} {node.get_friendly_name()!r} is not known to treat each token apart")

    def _after_experts(self, node: ov.Node) -> PerToken | None:
        """Tokens that were gathered by expert are apart again once the experts' results are summed."""
        inputs = self._dispatches.inputs(node)
        if not inputs or not all(map(self._has_a_token_a_row, inputs.rows)):
            return None
        if not all(isinstance(self.kind(value), PerToken | None) for value in inputs.measured):
            return None
        self._dispatched[node.get_instance_id()] = [*inputs.rows, *inputs.measured]
        return PerToken(layout_of_shape(shape_of(node.output(0)), self._sizes), content=True)

    def _has_a_token_a_row(self, value: ov.Output) -> bool:
        kind, shape = self.kind(value), shape_of(value)
        if not isinstance(kind, PerToken) or not lists_tokens(shape, self._sizes):
            return False
        return kind.layout == layout_of_shape(shape, self._sizes)

    def _layout(self, node: ov.Node, kinds: list[Kind]) -> Layout:
        layouts = [kind.layout if isinstance(kind, PerToken) else {} for kind in kinds]
        assumed: dict[int, Fit] = {}
        for index in (index for index, kind in enumerate(kinds) if isinstance(kind, PerStep)):
            if is_shape_input(node, index, layouts[0]):
                assumed[index] = ShapeFit()
                continue
            shape = shape_of(node.input_value(index))
            layouts[index] = layout_of_shape(shape, self._sizes)
            assumed[index] = self._simple_form(shape, layouts[index])
        layout = layout_after(node, layouts, self._sizes)
        reads_tokens = any(isinstance(kind, PerToken) for kind in kinds)
        if not reads_tokens and not self._starts_tokens(node, layout, assumed):
            raise MixesTokens
        self._assumed[node.get_instance_id()] = assumed
        return layout

    def _simple_form(self, shape: Shape, layout: Layout) -> Fit:
        axes = tuple(dict.fromkeys(layout[factor][0] for factor in (BATCH, NEW) if factor in layout))
        if NEW not in layout:
            return BranchFit(axes, self._position_axes)
        if math.prod(shape) == math.prod(self._sizes[factor] for factor in layout):
            return PositionFit()
        return AnglesFit(axes, self._position_axes)

    def _starts_tokens(self, node: ov.Node, layout: Layout, assumed: dict[int, Fit]) -> bool:
        """Whether a node turns per-step values into per-token ones.

        It does if it spreads a constant over the tokens, widens positions into angles or embeddings,
        or starts to work out which stretch of the context each position is in.
        """
        if node.get_type_name() == "Convert" and NEW in layout and _leads_to_floor(node.output(0)):
            return True
        if all(isinstance(fit, ShapeFit) for fit in assumed.values()):
            return bool(layout)
        tokens = math.prod(self._sizes[factor] for factor in layout)
        return NEW in layout and math.prod(shape_of(node.output(0))) > tokens


def _leads_to_floor(value: ov.Output) -> bool:
    while node := sole_consumer(value, "Add", "Subtract", "Multiply", "Divide"):
        value = node.output(0)
    return value.get_element_type().is_real() and sole_consumer(value, "Floor") is not None


def _has_content(kind: Kind) -> bool:
    return isinstance(kind, Mixed) or (isinstance(kind, PerToken) and kind.content)
