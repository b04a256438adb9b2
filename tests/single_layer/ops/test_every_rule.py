"""A new lowering rule, or a new version of an op that has one, needs a property test."""

import contextlib

from pagedcl.lowering.nodes import RULES
from tests.single_layer.ops import test_elementwise, test_movement, test_reductions, test_state, test_windows
from tests.single_layer.ops.harness import factory

TESTED_WITH_THEIR_KERNELS = {"Linear", "PagedAttention", "ScaledDotProductAttention", "RoPE"}
TESTED_WITH_THEIR_KERNELS |= {"CausalConv", "GatedDeltaRule", "SelectiveScan", "Experts", "Router"}
LEFT_TO_THE_CPU_PLUGIN = {"BatchNormInference-1", "GatherND-5", "Interpolate-1", "MVN-2"}


def versions_of(kind):
    for number in range(1, 32):
        with contextlib.suppress(RuntimeError):  # there is no such opset, or the op is not in it
            yield factory(f"opset{number}").create(kind).get_type_info().version_id.removeprefix("opset")


def test_every_version_of_every_lowered_op_has_a_case():
    modules = test_elementwise, test_movement, test_reductions, test_state, test_windows
    checked = {op.name for module in modules for op in module.CHECKED}
    lowered = {
        f"{kind}-{version}"
        for kind in RULES.keys() - TESTED_WITH_THEIR_KERNELS
        for version in list(versions_of(kind)) or ["pagedcl"]
    }
    assert lowered - LEFT_TO_THE_CPU_PLUGIN == checked
