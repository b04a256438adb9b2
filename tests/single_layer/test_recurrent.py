"""The convolution, the delta rule and Mamba-2's scan against float64. Those named tiny suit Oclgrind."""

import numpy as np
import pytest

import pagedcl
from benchmarks import recurrent as benchmark
from pagedcl.cl_kernels.checks.recurrent_step import KnownLayer, RecurrentStep
from pagedcl.cl_kernels.checks.reference import TOLERANCE
from pagedcl.cl_kernels.device.backends import usable_backends
from pagedcl.cl_kernels.launch import Rows
from pagedcl.cl_kernels.recurrent import Convolution, DeltaRule, StatePlan
from pagedcl.cl_kernels.recurrent.tiling import Tiling
from pagedcl.errors import CapacityError, InputError
from tests.single_layer.attention_reference import BACKENDS

MIXED = [(5, 1), (0, 35), (9, 0), (0, 2), (70, 17)]  # past and new tokens
MMA = "mma" if "mma" in BACKENDS else "mma-emulated" if "mma-emulated" in BACKENDS else None


def check(known, sequences=MIXED, spare=2, shift=0, **slots):
    step = RecurrentStep(known, sequences, spare, shift)
    out = step.run(**slots)
    assert step.error(out) <= TOLERANCE["f32"]
    assert np.isnan(out[step.begins[-1] :]).all()
    return step, out


def tiny_layers(device):
    return {
        "convolution": KnownLayer.convolution(device, 37, 4, history=4),
        "delta rule": KnownLayer.delta_rule(device, 4, 2, 12, 20),
        "scan": KnownLayer.selective_scan(device, 2, 1, 5, 7),
    }


each_layer = pytest.mark.parametrize("kind", ["convolution", "delta rule", "scan"])


@each_layer
def test_a_tiny_mixed_step_gives_the_same_twice(device, kind):
    step, out = check(tiny_layers(device)[kind])
    np.testing.assert_array_equal(step.run(), out)


@each_layer
def test_tiny_sequences_read_one_slot_and_write_others(device, kind):
    check(tiny_layers(device)[kind], [(3, 1), (3, 20), (4, 2)], slots=[3, 4, 2], sources=[0, 0, 2])


@each_layer
@pytest.mark.parametrize("spare", [0, 3])
def test_decode_and_more_sequences_than_run_at_once(device, kind, spare):
    check(tiny_layers(device)[kind], [(index % 3, 1) for index in range(40)] + [(1, spare)], spare)


@pytest.mark.parametrize(("taps", "silu", "history"), [(1, True, None), (3, False, 20), (17, False, None)])
def test_convolutions_of_other_lengths(device, taps, silu, history):
    check(KnownLayer.convolution(device, 300, taps, silu, history))


@pytest.mark.parametrize("backend", usable_backends(pagedcl.get_device().caps))
def test_each_back_end(backend):
    device = pagedcl.get_device(backend=backend)
    check(KnownLayer.convolution(device, 37, 4, history=4))
    check(KnownLayer.delta_rule(device, 2, 1, 72, 36))
    check(KnownLayer.selective_scan(device, 4, 2, 36, 72))


def test_unaligned_inputs_and_keys_that_are_not_normalised_with_lanes():
    device = pagedcl.get_device(backend=MMA)
    check(KnownLayer.delta_rule(device, 2, 2, 40, 8, epsilon=None), shift=1)
    check(KnownLayer.selective_scan(device, 4, 2, 35, 130), [(0, 9), (2, 1)])


def test_the_ring_that_hides_asynchronous_copies(monkeypatch):
    """NVIDIA's two stages, on any device."""
    defines = Tiling.defines
    monkeypatch.setattr(Tiling, "defines", lambda *given: defines(*given) | {"STAGES": 2})
    known = KnownLayer.delta_rule(pagedcl.get_device(backend=MMA), 1, 1, 72, 36)
    check(known, MIXED + [(1, 1)] * 30)


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [[(9, 1)] * 3, [(0, 300), (9, 1), (40, 77)]], ids=["decode", "mixed"])
def test_sizes_of_real_models(device, sequences):
    check(KnownLayer.convolution(device, 8192, 4), sequences)
    check(KnownLayer.delta_rule(device, 32, 16, 128, 128), sequences)
    check(KnownLayer.selective_scan(device, 48, 1, 64, 128), sequences)


@each_layer
def test_slots_are_copied_and_kept(device, kind):
    layer = tiny_layers(device)[kind].layer
    states, contents = (
        layer.new_states(4),
        np.random.default_rng(0).random((4, *layer.state_shape), np.float32),
    )
    states.write([0, 1, 2, 3], contents)
    states.copy_slots([1, 0, 0, 3], [0, 1, 2, 3])
    grown = states.resized(5)
    np.testing.assert_array_equal(grown.read(range(5)), [*contents[[1, 0, 0, 3]], 0 * contents[0]])
    np.testing.assert_array_equal(grown.resized(1).read([0]), contents[[1]])
    assert grown.nbytes == 5 * layer.bytes_per_slot >= 5 * contents[0].nbytes


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (([1], [0, 1], [3]), InputError, "slots holds 3"),
        (([1], [0, 1], [0], [-1]), InputError, "sources holds -1"),
        (([1, 1], [0, 1, 2], [0, 0]), InputError, "different slots"),
        (([1, 1], [0, 1, 2], [0, 1], [1, 1]), InputError, "reads slot 1, which another writes"),
        (([1, 1], [0, 9, 2], [0, 1]), InputError, "never go backwards"),
        (([1, 1], [0, 2], [0, 1]), InputError, "one more of subsequence_begins"),
        (([1], [0, 5], [0]), CapacityError, "do not fit"),
    ],
)
def test_a_wrong_step_is_refused(device, step, error, message):
    with pytest.raises(error, match=message):
        RecurrentStep(tiny_layers(device)["convolution"], [(1, 2)], spare=2).plan.update(*step)


def test_wrong_layers_and_states_are_refused(device):
    with pytest.raises(CapacityError, match="17 taps, not 18"):
        Convolution(device, np.ones((2, 18)))
    with pytest.raises(InputError, match="3 heads cannot share 2"):
        DeltaRule(device, 3, 2, 4, 4)
    layer, plan = Convolution(device, np.ones((2, 3))), StatePlan(device, 1, 1)
    plan.update([0], [0, 1], [2])
    with pytest.raises(InputError, match="names slot 2, but there are 2"):
        layer.bind(plan, layer.new_states(2), *[Rows(device.allocate(8), "f32", 2)] * 2)
    with pytest.raises(InputError, match=r"shape \(2, 2\)"):
        layer.new_states(1).write([0], np.ones((1, 2, 3)))


def test_the_benchmark_checks_what_it_times(capsys, monkeypatch):
    arguments = ["--batch", "2", "--prefill", "20", "--divide-heads", "16"]
    monkeypatch.setattr(benchmark, "_SECONDS", 0)
    assert benchmark.main(arguments) == 0
    assert capsys.readouterr().out.count("right") == 9
    monkeypatch.setattr(StatePlan, "update", lambda *step: None)
    assert benchmark.main(arguments) == 1
