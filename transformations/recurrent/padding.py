"""Shows that padding before a sequence leaves its states at zero, so that dropping it changes nothing.

Exports multiply a layer's input by the padding mask. The zeros must last until they reach the state.
"""

from collections.abc import Collection, Iterable, Sequence

import openvino as ov

from pagedcl.transformations.graph import RESHAPES
from pagedcl.transformations.ops import CausalConv, GatedDeltaRule, SelectiveScan
from pagedcl.transformations.recurrent.recurrence import Recurrence

_ZERO_IF_ANY = ("Multiply", "MatMul")
_ZERO_IF_ALL = ("Add", "Subtract", "Concat")
_ZERO_IF_FIRST = frozenset(
    """Broadcast Convert Divide Gather Gelu Negative NormalizeL2 Relu Slice Split StridedSlice Swish Tanh Tile
    Transpose VariadicSplit""".split()  # noqa: SIM905
).union(RESHAPES)
_FACTORS_OF_UPDATE = {
    CausalConv: ("x",),
    GatedDeltaRule: ("key", "value", "beta"),
    SelectiveScan: ("x", "b", "dt"),
}


def padding_reaches_state(
    recurrences: Sequence[Recurrence], nodes: Iterable[ov.Node], masks: Collection[ov.Output]
) -> bool:
    """`nodes` treat each token apart and are in order. `masks` are the values that are 0 at padding."""
    if not recurrences:
        return False
    by_output = {each.output.value: each for each in recurrences}
    zeros = set(masks)
    for node in nodes:
        if recurrence := by_output.get(node.output(0)):
            form = recurrence.form
            factors = [recurrence.inputs[form.op.INPUTS.index(name)] for name in _FACTORS_OF_UPDATE[form.op]]
            if not any(factor.value in zeros for factor in factors):
                return True
            is_zero = form.op is not CausalConv or not form.constants[1].size  # but for a bias
        else:
            is_zero = _keeps_zero(node.get_type_name(), [value in zeros for value in node.input_values()])
        if is_zero:
            zeros.update(node.outputs())
    return False


def _keeps_zero(kind: str, inputs: list[bool]) -> bool:
    if kind in _ZERO_IF_ANY:
        return any(inputs)
    return all(inputs) if kind in _ZERO_IF_ALL else kind in _ZERO_IF_FIRST and inputs[0]
