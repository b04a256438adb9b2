"""The counter of hot loops, on assembly that is short enough to count by hand."""

import pytest

from benchmarks.intel import estimate, tables
from benchmarks.intel.assembly import Kernel
from benchmarks.intel.cases import CASES
from benchmarks.intel.chips import Chip
from benchmarks.intel.counts import Uncountable, hot_turn

DPAS = "dpas.8x8 (16|M0) r36:f r36:f r6:hf r15.0:hf {Compacted,$20} // $977"
LOAD = "(W) load.ugm.d32x64t.a64 (1|M0) r6:4 [r4:1+0x100] {$14} // ex_desc:0x100000"
SELECT = "(f2.0) sel (16|M0) r5.0<1>:f r5.0<1;1,0>:f r7.0<1;1,0>:f"


def kernel(*lines, platform="XE2"):
    return Kernel("\n".join(["//.kernel k", f"//.platform {platform}", "//.spill size 64", *lines]))


def loop(name, *body, counter="r1.0", limit="r9.0<0;1,0>:d"):
    """From 0 to the limit in twos. The counting takes three cycles a turn, and one before."""
    return "\n".join([
        f"(W) mov (1|M0) {counter}<1>:d 0:w", f"{name}:", *body,
        f"(W) add (1|M0) {counter}<1>:d {counter}<0;1,0>:d 2:w",
        f"(W) cmp (16|M0) (lt)f0.0 null<1>:d {counter}<0;1,0>:d {limit}",
        f"(W&f0.0) jmpi {name}",
    ])  # fmt: skip


def test_each_kind_of_instruction_has_its_cost():
    body = [DPAS, DPAS, LOAD, "math.exp (16|M0) r5.0<1>:f r5.0<1;1,0>:f", "sync.nop null {$3.src}"]
    body.append("add (16|M0) r20.0<1>:q r20.0<1;1,0>:q 8:w")
    turn = hot_turn(kernel(loop("steps", *body)))
    assert (turn.dpas, turn.other_cycles, turn.loaded_bytes) == (2, 1 + 4 + 2 + 3, 256)
    assert (turn.overhead, turn.kernel.spilled_bytes) == (10 / 32, 64)
    assert hot_turn(kernel(loop("steps", *body), platform="DG2")).other_cycles == 1 + 8 + 4 + 4


@pytest.mark.parametrize(("outside", "inside", "dpas"), [(DPAS, LOAD, 1), (LOAD, DPAS, 4)])
def test_an_inner_loop_counts_for_each_of_its_trips(outside, inside, dpas):
    turn = hot_turn(kernel(loop("steps", outside, loop("copy", inside, counter="r1.1", limit="0x8:uw"))))
    assert (turn.dpas, turn.other_cycles) == (dpas, 3 + 1 + 4 * 3 + 4 // dpas)


def test_unknown_trips_are_not_guessed():
    with pytest.raises(Uncountable, match="whose trips the assembly does not state"):
        hot_turn(kernel(loop("steps", DPAS, loop("copy", LOAD, counter="r1.1"))))


def test_the_unmasked_step_is_found_as_a_loop_or_as_a_path():
    masked, unmasked = loop("masked", DPAS, *[SELECT] * 8), loop("unmasked", DPAS)
    assert hot_turn(kernel(loop("items", masked, unmasked, counter="r1.1"))).other_cycles == 3

    rescale = ["(W&f1.1) jmpi kept", "math.exp (16|M0) r5.0<1>:f r5.0<1;1,0>:f", *[SELECT] * 8, "kept:"]
    turn = hot_turn(kernel(loop("steps", DPAS, "(W&f1.0) jmpi seen", *[SELECT] * 8, "seen:", *rescale)))
    assert (turn.other_cycles, turn.without_masks().other_cycles) == (25, 17)


def test_streamed_bytes_leave_out_the_other_operand():
    one_row = DPAS.replace("8x8", "8x1")
    turn = hot_turn(kernel(loop("steps", LOAD, LOAD, one_row, one_row)))
    assert turn.streamed_bytes(rows=1, bits=4) == 2 * 16 * 16 // 2
    assert turn.streamed_bytes(rows=1, bits=16) == turn.loaded_bytes == 512


def test_decoding_a_weight_is_not_taken_for_a_product():
    decode = "mad (16|M0) r20.0<1>:f r3.0<1;0>:f r4.0<1;0>:f r6.0<1>:f"
    multiply = "mad (16|M0) r30.0<1>:f r30.0<1;0>:f r20.0<1;0>:f r8.3<0>:f"
    square = "mad (16|M0) r31.0<1>:f r31.0<1;0>:f r8.0<1;0>:f r8.0<1>:f"
    turn = hot_turn(kernel(loop("steps", LOAD, *[decode, multiply, square] * 16)))
    assert (turn.products, turn.streamed_bytes(rows=1, bits=4)) == (256, 128)


def test_the_estimate_is_bound_by_the_slower_of_cycles_and_bytes():
    turn = hot_turn(kernel(loop("steps", LOAD, DPAS)))  # 2,048 products in 16 + 4 cycles
    turns = dict.fromkeys(CASES, turn)
    chip = Chip("a chip", "bmg", "xe2", engines=100, gigahertz=1, gigabytes_a_second=100)
    assert estimate.prefill_speed(chip, turns, True) == pytest.approx(1e11 * 2048 / 16 / 7.11e9, rel=0.01)
    assert estimate.prefill_speed(chip, turns, False) == pytest.approx(1e11 * 2048 / 20 / 7.11e9, rel=0.01)
    assert estimate.decode_speed(chip, turns) == pytest.approx(100 / 4.37, rel=0.01)
    assert estimate.decode_speed(chip._replace(engines=1), turns) < estimate.memory_speed(chip) / 2

    counts = {chip: dict.fromkeys(CASES, tables.Count(turn, 0))}
    assert "| int4 gemm 1024 | R 0.25, 256 B |" in tables.summary(counts)
    assert "| 1,440 | 1,799 | 23 | 23 |" in tables.estimates(counts)
