"""Routing and the experts' kernels against float64. Tests share shapes, and so programs."""

import re
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from benchmarks import experts as benchmark
from pagedcl.cl_kernels.checks.experts import RandomExperts, route, run_router
from pagedcl.cl_kernels.checks.reference import TOLERANCE, random_matrix, random_tensor
from pagedcl.cl_kernels.device.backends import usable_backends
from pagedcl.cl_kernels.device.tuned import Tuning
from pagedcl.cl_kernels.experts import ClampedGate, Experts, Router, Routing
from pagedcl.cl_kernels.experts.mixed import in_one_format
from pagedcl.cl_kernels.launch import Rows, replay
from pagedcl.cl_kernels.targets import TARGETS
from pagedcl.cl_kernels.tuning import search
from pagedcl.cli.programs import dry_run_on
from pagedcl.weight import Weight
from tests.intel.test_ocloc import CHIPS, spills
from tests.oracle import on_cpu
from tests.single_layer.attention_reference import assert_rows_close
from tests.single_layer.test_linear import MMA

USABLE = usable_backends(pagedcl.get_device().caps)
each_layout = pytest.mark.parametrize(
    "backend", [None, *sorted({"mma-emulated", "xmx8-emulated"} & {*USABLE})]
)
SIZES = (64, 96, 40)
INT4 = {"kind": "u4", "group_size": 32, "fused": True, "gate": ClampedGate(limit=1.5)}
GEMV_TOKENS, GEMM_TOKENS = 2, 23  # for 2 of 16 experts, with matrix units and without

GROUPED = Routing(24, 4, "sigmoid", "sum", 1e-20, 2.5, groups=4, top_groups=2, group_score="top2")
ROUTINGS = {
    "softmax first": Routing(128, 8, normalise="sum"),
    "not normalised": Routing(60, 4),
    "softmax last": Routing(5, 2, "logits", "softmax"),
    "every expert": Routing(3, 3, "sigmoid", "sum", epsilon=0.5),
    "groups by their best two": GROUPED,
    "groups by their best": replace(GROUPED, group_score="max", groups=12, top_groups=3, dropped_key=-np.inf),
}


def check_experts(random, ids, weights, dtype="f16", **options):
    result, exact = random.run(ids, weights, **options)
    assert_rows_close(result[:-1], exact, TOLERANCE[dtype])
    assert np.isnan(result[-1]).all()


def check_gemv_and_gemm(random, dtype="f16", **options):
    for tokens in (GEMV_TOKENS, GEMM_TOKENS):
        check_experts(random, *random.random_choices(tokens), dtype, **options)


def bound(device, layer, tokens):
    """Launches to look at, not to run."""
    rows = Rows(device.allocate(16), "f32", layer.inputs)
    return layer.bind(tokens, rows, replace(rows, dtype="i32"), rows, rows, rows.buffer)


def bound_names(device, layer, tokens):
    return [each.name for each in bound(device, layer, tokens)]


def check_routing(device, routing, tokens, biased=True):
    """With this bias, many keys are below those of the dropped groups."""
    rng = np.random.default_rng(0)
    logits = 2 * random_tensor(rng, (tokens, routing.experts), "f32")
    bias = 0.2 * random_tensor(rng, (routing.experts,), "f32", mean=-3) if biased else None
    ids, weights = run_router(Router(device, routing, bias), device, logits)
    exact_ids, exact_weights = route(routing, logits, bias)
    np.testing.assert_array_equal(ids, exact_ids)
    np.testing.assert_allclose(weights, exact_weights, rtol=1e-5)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("name", ROUTINGS)
def test_routing(device, name, biased):
    check_routing(device, ROUTINGS[name], 50, biased)


def test_ties_fall_as_in_openvinos_top_k(device):
    logits = np.random.default_rng(0).integers(0, 4, (20, 32)).astype(np.float32)
    given = ops.parameter(logits.shape, np.float32)
    top = ops.topk(given, 6, -1, "max", "value", "i32")
    expected = on_cpu(ov.Model([top.output(1)], [given]))(logits)[0]
    np.testing.assert_array_equal(run_router(Router(device, Routing(32, 6)), device, logits)[0], expected)


@pytest.mark.parametrize("name", ROUTINGS)
def test_any_logits_choose_different_experts(device, name):
    routing = ROUTINGS[name]
    odd = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 0], np.float32)
    logits = np.random.default_rng(0).choice(odd, (40, routing.experts))
    logits[: len(odd)] = odd[:, None]
    ids = np.sort(run_router(Router(device, routing), device, logits)[0])
    assert ids.min() >= 0 and ids.max() < routing.experts and np.diff(ids).all()


@pytest.mark.parametrize("backend", USABLE)
def test_each_back_end(backend):
    """The second GEMV on NVIDIA's kind finds the counters as the first left them."""
    random = RandomExperts(pagedcl.get_device(backend=backend), 16, 2, SIZES, **INT4)
    check_experts(random, *random.random_choices(1))
    check_gemv_and_gemm(random)


@each_layout
def test_uneven_and_odd_choices(backend):
    """All on two experts, which takes several blocks each; then repeated ids, and ids of no expert."""
    random = RandomExperts(pagedcl.get_device(backend=backend), 16, 2, SIZES, **INT4)
    for tokens in (GEMV_TOKENS, GEMM_TOKENS):
        ids, weights = random.random_choices(tokens)
        check_experts(random, np.broadcast_to([15, 3], ids.shape), weights)
        ids[:2], ids[2::3, 0] = [[7, 7], [-1, 16]], 2**31 - 1
        check_experts(random, ids, weights)


def test_work_groups_as_on_a_gpu(device, monkeypatch):
    """A processor routes and groups with one work-item. Here there are more tokens than work-items."""
    monkeypatch.setattr(device, "caps", replace(device.caps, is_cpu=False))
    check_routing(device, replace(GROUPED, experts=160), 9)
    monkeypatch.undo()
    random, bind = RandomExperts(device, 16, 2, SIZES, **INT4), Experts._bind_group

    def bind_for_a_gpu(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(device, "caps", replace(device.caps, is_cpu=False))
            return bind(*arguments)

    monkeypatch.setattr(Experts, "_bind_group", bind_for_a_gpu)
    check_experts(random, *random.random_choices(300))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_token_gets_the_same_bits_whatever_the_others_hold(device):
    random = RandomExperts(device, 16, 2, SIZES)
    ids, weights = random.random_choices(GEMM_TOKENS)
    x = random_tensor(random.rng, (GEMM_TOKENS, SIZES[0]), "f32")
    first = random.run(ids, weights, x)[0]
    ids[::2], x[::2] = 5, np.nan
    np.testing.assert_array_equal(random.run(ids, weights, x)[0][1:-1:2], first[1:-1:2])


@pytest.mark.parametrize("backend", [None, MMA])
def test_values_far_outside_the_range_of_f16(backend):
    """Between the products they reach 1e16."""
    options = {"kind": "u4", "group_size": 32} if backend else {}
    random = RandomExperts(pagedcl.get_device(backend=backend), 16, 2, SIZES, **options)
    for tokens in (GEMV_TOKENS, GEMM_TOKENS):
        x = random_tensor(random.rng, (tokens, SIZES[0]), "f32") * np.geomspace(1e-8, 1e8, tokens)[:, None]
        result, exact = random.run(*random.random_choices(tokens), x.astype(np.float32))
        lengths = np.linalg.norm(exact, axis=1, keepdims=True)
        assert_rows_close(result[:-1] / lengths, exact / lengths, TOLERANCE["f16"])


def test_sizes_that_divide_by_nothing_in_f32(device):
    check_gemv_and_gemm(
        RandomExperts(device, 7, 3, (37, 13, 21), "f32", "f32", fused=True, gate="gelu"), "f32"
    )


def test_tensors_in_bf16(device):
    check_gemv_and_gemm(RandomExperts(device, 16, 2, SIZES, "bf16", "bf16"), "bf16", outer_type="bf16")


@pytest.mark.parametrize(("kinds", "bits"), [(("i4", "u4", "i8"), 8), (("u4", "i4", "u4"), 4)])
def test_mixed_integer_formats_stay_compressed(device, kinds, bits):
    rng = np.random.default_rng(0)
    drawn = [random_matrix(rng, 192, 192, *each) for each in zip(kinds, (2, 3, 1), strict=True)]
    mixed, exact = zip(*drawn, strict=True)
    np.testing.assert_allclose([each.floats() for each in in_one_format(mixed)], exact, rtol=1e-6)
    assert Experts(device, mixed, mixed[::-1], mixed, 1, "f16").nbytes == 9 * 192 * (192 * bits // 8 + 6 * 4)


@each_layout
def test_an_expert_may_span_buffers(backend, monkeypatch):
    device = pagedcl.get_device(backend=backend)
    with monkeypatch.context() as patch:
        patch.setattr(device, "caps", replace(device.caps, max_buffer=15_000))
        random = RandomExperts(device, 16, 2, SIZES, **INT4)
    assert bound_names(device, random.layer, 1).count("experts_gemv") >= 10
    check_gemv_and_gemm(random)


def test_many_tokens_go_in_passes(device, monkeypatch):
    """The last pass is short enough for GEMV."""
    monkeypatch.setattr("pagedcl.cl_kernels.experts.experts.rows_per_launch", lambda *_: GEMM_TOKENS)
    random, tokens = RandomExperts(device, 16, 2, SIZES, **INT4), 2 * GEMM_TOKENS + 1
    names = bound_names(device, random.layer, tokens)
    assert names.count("group_pairs") == 2 and "experts_gemv" in names
    check_experts(random, *random.random_choices(tokens))


def test_the_scratch_memory_fits_one_buffer(device, monkeypatch):
    random = RandomExperts(device, 16, 2, SIZES, **INT4)
    monkeypatch.setattr(device, "caps", replace(device.caps, max_buffer=160_000))
    check_experts(random, *random.random_choices(100))


def test_decoding_takes_two_launches_where_work_groups_see_each_other():
    device = pagedcl.get_device(backend=MMA)
    layer = RandomExperts(device, 16, 2, SIZES, **INT4).layer
    assert len(bound_names(device, layer, 1)) == (2 if MMA else 3)


@pytest.mark.parametrize("tokens", [GEMV_TOKENS, GEMM_TOKENS])
def test_a_router_and_stacks_on_tensors_inside_one_buffer(device, tokens):
    """Each row holds a token's x, logits, ids, weights and result."""
    rng, routing = np.random.default_rng(0), Routing(16, 2, normalise="sum")
    gate_up, down = (random_tensor(rng, shape, "f16") / 8 for shape in [(16, 192, 64), (16, 40, 96)])
    gates, ups = (Weight(gate_up).select(slice(first, None, 2)) for first in (0, 1))
    layer, table = (
        Experts(device, gates, ups, Weight(down), 2, "f16"),
        random_tensor(rng, (tokens, 136), "f32"),
    )
    buffer = device.upload(table)
    x, logits, ids, weights, out = (
        Rows(buffer, "i32" if offset == 88 else "f32", 136, offset) for offset in (8, 72, 88, 91, 96)
    )
    launches = Router(device, routing).bind(tokens, logits, ids, weights)
    launches += layer.bind(tokens, x, ids, weights, out, device.allocate(layer.scratch_bytes(tokens)))
    replay(device.queue, launches)

    exact_ids, exact_weights = route(routing, table[:, 72:88])
    sums = np.einsum("ti,tcoi->tco", table[:, 8:72].astype(np.float64), gate_up[exact_ids])
    hidden = sums[..., ::2] / (1 + np.exp(-sums[..., ::2])) * sums[..., 1::2]
    exact = np.einsum("tc,tch,tcoh->to", exact_weights, hidden, down[exact_ids])
    assert_rows_close(device.download(buffer, table.shape, np.float32)[:, 96:], exact, TOLERANCE["f16"])


@pytest.mark.parametrize("gated", [False, True])
def test_tuning_reaches_the_experts(device, monkeypatch, gated):
    """The workload must pose the very problem that a model's layer did."""
    monkeypatch.setattr(device, "tuning", Tuning())
    monkeypatch.setattr(search, "measure_speedup", lambda *_: 2)
    layer = RandomExperts(device, 16, 2, SIZES).layer
    before = bound(device, layer, 1)[not gated].program
    [problem] = [each for each in device.tuning.asked if each.expert.gated == gated]
    assert search.tune(device, problem, deadline=0).changes
    assert bound(device, layer, 1)[not gated].program is not before


def test_the_benchmark_checks_its_output(capsys, monkeypatch):
    arguments = [
        "--experts",
        "16",
        "--top-k",
        "2",
        "--sizes",
        "64",
        "96",
        "--formats",
        "int4",
        "--tokens",
        "1",
        "--rounds",
        "1",
    ]
    benchmark.main([*arguments, "--bandwidth=1", "--tflops=1"])
    assert re.search(r"\| int4 \| 1 \| 2 \|.*% \| route [\d.,]+, gemv", capsys.readouterr().out)
    bind = Experts.bind
    monkeypatch.setattr(Experts, "bind", lambda *given: bind(*given)[1:])
    with pytest.raises(SystemExit, match="is off by"):
        benchmark.main(arguments)


@pytest.mark.ocloc
@pytest.mark.parametrize(("chip", "tokens"), [("mtl", 1), ("bmg", 2048)])
def test_the_products_of_a_real_model_do_not_spill(chip, tokens):
    device = dry_run_on(TARGETS[CHIPS[chip]])
    up, down = (
        [Weight(np.zeros((outputs, inputs // 2), np.uint8), "u4", np.ones((1, inputs // 128)), 8)] * 128
        for outputs, inputs in [(768, 2048), (2048, 768)]
    )
    layer = Experts(device, up, up, down, 8, "f16", norm=(np.ones(2048), 1e-6))
    first = next(each for each in bound(device, layer, tokens) if each.name.startswith("experts_gem"))
    assert spills({first.name: first.program.source}, chip) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["f16", "u4"])
def test_sizes_of_a_real_model(device, kind):
    """Each number of tokens takes another tiling on NVIDIA's matrix units."""
    random = RandomExperts(device, 32, 8, (2048, 768, 2048), kind, group_size=128, fused=True, distinct=5)
    for tokens in (1, 1, 16, 64, 128, 512, 1100):
        check_experts(random, *random.random_choices(tokens))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "cannot choose 9 of 8"),
        ({"experts": 5000}, "up to 1,024"),
        ({"scores": "tanh"}, "scores must be one of"),
        ({"groups": 3}, "3 equal groups of 8"),
        ({"groups": 8, "group_score": "top2"}, "no best two"),
        ({"dropped_key": np.nan}, "NaN"),
    ],
)
def test_a_routing_must_make_sense(options, message):
    with pytest.raises(pagedcl.Error, match=message):
        Routing(**{"experts": 8, "top_k": 2, **options})


def test_the_experts_arguments_must_agree(device):
    up, down = (Weight(np.ones(shape, np.float16)) for shape in [(4, 16, 8), (4, 8, 16)])
    for arguments, options, message in [
        ((up, up, up), {}, r"not \(4, 16, 8\), \(4, 16, 8\), \(4, 16, 8\)"),
        ((up, [up.expert(0)] * 3, down), {}, r"\(3, 16, 8\)"),
        (([], [], []), {}, "not nothing"),
        ((up.expert(0), up, down), {}, "three axes"),
        ((up, up, down), {"up_bias": np.ones(16)}, "must be 4 x 16"),
    ]:
        with pytest.raises(pagedcl.Error, match=message):
            Experts(device, *arguments, 2, "f16", **options)
    rows = Rows(device.allocate(16), "f32", 8)
    with pytest.raises(pagedcl.Error, match="ids must be i32"):
        Router(device, Routing(4, 2)).bind(1, rows, rows, rows)
