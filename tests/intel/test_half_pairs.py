"""tile/half_pairs.cl is assembly that only a GPU runs. Here numpy runs what the compiler makes of it."""

import re

import numpy as np
import pytest

from benchmarks.intel.compiler import build
from pagedcl.cl_kernels.device import Source
from pagedcl.cl_kernels.device.source import assemble
from pagedcl.cl_kernels.pieces import PieceFormat

pytestmark = pytest.mark.ocloc

# Each operand is one load of a size of its own, by which it is known in the assembly.
PROBE = """
kernel SUBGROUP_ATTRIBUTE void probe(global const uint *from, global uint *to) {
    const uint4 raised = intel_sub_group_block_read4(from);
    const uint2 scale = intel_sub_group_block_read2(from + 256);
    const int8 pairs = scale_pairs(raised.s01233210, scale.x, scale.y, LOWERED);
    intel_sub_group_block_write8(to, as_uint8(pairs));
}
"""


def run(code, lanes, loads):
    """The registers that are stored. Only what works on whole registers is followed."""
    registers, stored = {}, []

    def read(operand):
        if operand.startswith("0x"):
            return np.uint16(int(operand.partition(":")[0], 16)).view(np.float16)
        sign, name = re.match(r"(-?)(\w+)\.0<(?:1;1,0|8;8,1|16;16,1)>", operand).groups()
        return -registers[name] if sign else registers[name]

    def span(operand):
        first, count = map(int, re.fullmatch(r"r(\d+):(\d+)", operand).groups())
        return [f"r{first + each}" for each in range(count)]

    for each in code:
        if each.op == "load" and each.loaded_registers in loads:
            registers |= zip(span(each.operands[0]), loads[each.loaded_registers], strict=True)
        elif each.op == "store":
            stored += [registers[name] for name in span(each.operands[-1])]
        elif each.op in ("add", "mul") and each.operands[0].endswith(".0<1>:hf") and each.lanes == 2 * lanes:
            a, b = map(read, each.operands[1:])
            registers[each.operands[0].partition(".")[0]] = a + b if each.op == "add" else a * b
        elif each.op == "mov" and each.operand_bytes == [4, 4] and each.lanes >= lanes:
            to, source = (re.match(r"r?(\d*)", operand)[1] for operand in each.operands)
            for at in range(each.lanes // lanes if to and source else 0):
                registers[f"r{int(to) + at}"] = registers.get(f"r{int(source) + at}")
    return np.array(stored)


@pytest.mark.parametrize(("chip", "lanes"), [("acm-g10", 8), ("pvc", 16)])
@pytest.mark.parametrize("lowered", [False, True])
def test_the_assembly_takes_the_zero_point_and_scales_each_half(chip, lanes, lowered):
    defines = {**PieceFormat("u4", "f16").defines(), "LANES": lanes, "CHECK_LANES": False, "LOWERED": lowered}
    (kernel,) = build(Source(assemble("tile/half_pairs.cl", PROBE, defines=defines)), chip, "ocloc")
    rng = np.random.default_rng(0)
    raised, (zero, step) = (rng.integers(1, 40, (count, 2 * lanes)).astype(np.float16) for count in (4, 2))
    zeros = np.array([zero, zero - 960 * lowered] * 4)
    exact = (raised[[0, 1, 2, 3, 3, 2, 1, 0]] - zeros) * step
    np.testing.assert_array_equal(run(kernel.code, lanes, {4: raised, 2: [zero, step]}), exact)
