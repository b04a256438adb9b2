"""The custom ops compute attention, in OpenVINO's GPU plugin and in a stand-in for it."""

from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.device.backends import BACKENDS
from pagedcl.custom_ops import PagedRequest
from pagedcl.custom_ops.target import ANY_GPU
from pagedcl.transformations import LOGIT_ROWS, sdpa_to_paged_attention, select_logit_rows
from pagedcl.transformations.graph import new_input
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS, cache_inputs, paged_attention
from tests.exports import model_path
from tests.models.examples import example, execute
from tests.single_layer.attention_reference import TOLERANCE, assert_rows_close, attend
from tests.subgraph.gpu_plugin import GpuPlugin
from tests.subgraph.graphs import f32, oracle, step_inputs

HEADS, KV_HEADS, BLOCKS = 6, 2, 48
PAGED_OPS = {"PagedclCheckTable", "PagedclWriteCache", "PagedclPagedDecode", "PagedclPagedPrefill"}
# On a processor the files are for an unknown GPU, so the ports are f32 at either precision.
each_size = pytest.mark.parametrize(
    ("sizes", "precision"), [((192, 128), "f16"), ((64, 128), "f32")], ids=str
)


class StockCore(ov.Core):
    """Keeps each program that the plugin builds in a folder, so that they can be counted."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def compile_model(self, model, device_name, config):
        return super().compile_model(model, device_name, config | {"CACHE_DIR": str(self.folder)})

    @property
    def programs(self):
        return [path for path in self.folder.iterdir() if b"pagedcl_" in path.read_bytes()]


@pytest.fixture(params=["stand-in", pytest.param("stock", marks=pytest.mark.gpu)])
def core(request, device, tmp_path):
    return GpuPlugin(device) if request.param == "stand-in" else StockCore(tmp_path / "cache")


def profiled(request):
    return {entry.node_type for entry in request.profiling_info}


def run_sdpa(core, folder, arrays, *extras, causal=False, dynamic=False, precision="f32", **options):
    shapes = [
        [-1 if dynamic and axis in (0, 2) else size for axis, size in enumerate(a.shape)] for a in arrays
    ]
    inputs = [new_input(f"in{i}", ov.Type(arrays[i].dtype), shape) for i, shape in enumerate(shapes)]
    node = ops.scaled_dot_product_attention(*inputs[:3], causal=causal)
    node.set_arguments([each.output(0) for each in (*inputs, *extras)])
    model, config = pagedcl.to_custom_gpu_ops(
        ov.Model([node], inputs), folder, precision=precision, **options
    )
    request = core.compile_model(model, "GPU", config | {"PERF_COUNT": True}).create_infer_request()
    out = request.infer({f"in{index}": array for index, array in enumerate(arrays)})[0]
    assert "PagedclSdpaPrefill" in profiled(request)
    return out


def random_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def check_sdpa(core, folder, sizes, queries, keys, precision, **options):
    arrays = random_arrays((2, 3, queries, sizes[0]), (2, 3, keys, sizes[0]), (2, 3, keys, sizes[1]))
    out = run_sdpa(core, folder, arrays, causal=queries > 1, precision=precision, **options)
    for batch in range(2):
        exact, _ = attend(*(array[batch] for array in arrays), causal=queries > 1)
        assert_rows_close(out[batch], exact, TOLERANCE[precision])


@each_size
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (1, 700)], ids=["prefill", "decode"])
def test_sdpa(core, tmp_path, sizes, precision, queries, keys):
    check_sdpa(core, tmp_path, sizes, queries, keys, precision)


def test_sdpa_in_f16_with_ragged_heads_and_any_number_of_queries(core, tmp_path):
    check_sdpa(core, tmp_path, (16, 8), 16, 17, "f16", dynamic=True)
    check_sdpa(core, tmp_path, (20, 12), 17, 17, "f16", dynamic=True)


def test_layers_that_need_different_launches(core, tmp_path):
    """Their values are of one size, and a launch's sizes can depend only on the output's shape."""
    query, key, value = random_arrays(*[(1, 4, 40, 16)] * 3)
    inputs = [new_input(f"in{index}", ov.Type.f32, query.shape) for index in range(3)]
    one_head = [ops.slice(each, [0], [1], [1], [1]) for each in inputs[1:]]
    layers = [ops.scaled_dot_product_attention(inputs[0], *each) for each in (inputs[1:], one_head)]
    model, config = pagedcl.to_custom_gpu_ops(ov.Model(layers, inputs), tmp_path, precision="f32")
    request = core.compile_model(model, "GPU", config).create_infer_request()
    outputs = request.infer({"in0": query, "in1": key, "in2": value})
    for index, heads in enumerate((4, 1)):
        exact, _ = attend(query[0], key[0, :heads], value[0, :heads], causal=False)
        assert_rows_close(outputs[index][0], exact, TOLERANCE["f32"])


def test_sdpa_with_a_boolean_mask_sinks_and_one_kv_head(core, tmp_path):
    *arrays, mask, sinks = random_arrays(
        (2, 3, 19, 20), (2, 1, 300, 20), (2, 1, 300, 44), (2, 1, 19, 300), (1, 3, 1, 1)
    )
    out = run_sdpa(core, tmp_path, [*arrays, mask > 0], f32(0.3), f32(sinks), dynamic=True)
    for batch in range(2):
        options = {"causal": False, "mask": mask[batch] > 0, "scale": 0.3, "sinks": sinks.ravel()}
        assert_rows_close(
            out[batch], attend(*(array[batch] for array in arrays), **options)[0], TOLERANCE["f32"]
        )


def test_sdpa_of_three_axes_with_a_view_and_a_scale_that_is_an_input(device, tmp_path):
    *arrays, mask = random_arrays((3, 5, 16), (3, 40, 16), (3, 40, 24), (5, 40))
    out = run_sdpa(
        GpuPlugin(device, views=True), tmp_path, [*arrays, mask, np.array(-0.2, np.float32)], device=device
    )
    assert_rows_close(out, attend(*arrays, causal=False, mask=mask, scale=-0.2)[0], TOLERANCE["f32"])


def paged_layer(sizes, tokens=-1, alibi_slopes=None, sinks=None, **attributes):
    widths = {"query": HEADS * sizes[0], "key": KV_HEADS * sizes[0], "value": KV_HEADS * sizes[1]}
    inputs = [new_input(name, ov.Type.f32, [tokens, width]) for name, width in widths.items()]
    inputs += [*cache_inputs(0), *(new_input(name, ov.Type.i32, [-1]) for name in BLOCK_TABLE_INPUTS)]
    attributes = {"scale": sizes[0] ** -0.5, "k_head_size": sizes[0], "v_head_size": sizes[1]} | attributes
    tensors = [each.output(0) for each in inputs]
    node = paged_attention(
        "layer", tensors, alibi_slopes, sinks, num_heads=HEADS, num_kv_heads=KV_HEADS, **attributes
    )
    return ov.Model([node], inputs)


def block_table(past, new):
    """Up to three sequences on shuffled blocks, with room for 512, 128 and 128 tokens."""
    values = (
        past,
        np.cumsum([0, *new]),
        np.random.default_rng(0).permutation(BLOCKS),
        [0, 32, 40, 48][: len(new) + 1],
    )
    return dict(zip(BLOCK_TABLE_INPUTS, values, strict=True))


def checked_steps(request, sizes, steps, rows=None, tolerance=TOLERANCE["f32"], **scoring):
    """A step is the numbers of new tokens of three sequences. Yields once each has matched float64."""
    shapes = [(3, 512, HEADS, sizes[0]), (3, 512, KV_HEADS, sizes[0]), (3, 512, KV_HEADS, sizes[1])]
    tensors = dict(zip(("query", "key", "value"), random_arrays(*shapes), strict=True))
    past = np.zeros(3, int)
    for new in steps:
        inputs = {}
        for name, tensor in tensors.items():
            flat = np.concatenate([tensor[i, past[i] : past[i] + new[i]] for i in range(3)]).reshape(
                sum(new), -1
            )
            inputs[name] = np.pad(flat, [(0, (rows or sum(new)) - sum(new)), (0, 0)], constant_values=np.nan)
        out = request.infer(inputs | block_table(past, new))[0].reshape(-1, HEADS, sizes[1])
        *results, padding = np.split(out, np.cumsum(new))
        for i in np.flatnonzero(new):
            query, key, value = (tensor[i, : past[i] + new[i]].swapaxes(0, 1) for tensor in tensors.values())
            exact, _ = attend(query[:, past[i] :], key, value, past[i], **scoring)
            assert_rows_close(results[i].swapaxes(0, 1), exact, tolerance)
        assert not padding.any()
        past += new
        yield


@each_size
def test_paged_prefill_and_decode_steps_that_compile_once(core, tmp_path, sizes, precision):
    model, config = pagedcl.to_custom_gpu_ops(
        paged_layer(sizes), tmp_path, precision=precision, num_blocks=BLOCKS, max_sequences=4
    )
    request = PagedRequest(model, config | {"PERF_COUNT": True}, core=core)
    # Padded to 512 and to 4. The first sequence's keys are in two parts, and some steps begin a block.
    steps = [(270, 14, 1), *[(1, 1, 1)] * 3, (2, 1, 1), (1, 0, 1), (200, 60, 2)]
    checks = checked_steps(request, sizes, steps, tolerance=TOLERANCE[precision])
    prefill, *later = (len(core.programs) for _ in checks)
    assert 0 < prefill < later[0] and later == later[:1] * 6
    assert profiled(request.request) >= PAGED_OPS


@pytest.mark.parametrize("tuned", [False, True], ids=["default", "subgroups"])
def test_paged_scoring_and_padding_at_a_fixed_number_of_rows(core, device, tmp_path, tuned):
    scoring = {
        "sliding_window": 21,
        "softcap": 3.0,
        "alibi_slopes": np.arange(HEADS) / 9,
        "sinks": np.arange(HEADS),
    }
    if tuned and "cl_intel_subgroups" in device.caps.extensions:
        device = pagedcl.get_device(device, "subgroups-intel")
    model = paged_layer((20, 44), tokens=50, **scoring)
    model, config = pagedcl.to_custom_gpu_ops(
        model, tmp_path, precision="f32", num_blocks=BLOCKS, device=device if tuned else None
    )
    request = PagedRequest(model, config, core=core)
    at_first, steps = len(core.programs), [(23, 0, 27), (1, 45, 1), (0, 1, 0), (30, 1, 2)]
    counts = [len(core.programs) for _ in checked_steps(request, (20, 44), steps, 50, **scoring)]
    assert counts == [at_first] * len(steps)


@pytest.mark.parametrize(
    ("kv_precision", "tolerance"), [("i8", 4e-2), pytest.param("f8e4m3", 1e-1, marks=pytest.mark.gpu)]
)
def test_caches_of_8_bits(core, tmp_path, kv_precision, tolerance):
    options = {"precision": "f16", "kv_precision": kv_precision, "num_blocks": BLOCKS}
    request = PagedRequest(
        *pagedcl.to_custom_gpu_ops(paged_layer((64, 32), 40), tmp_path, **options), core=core
    )
    assert request.caches["key_cache.0"].get_shape()[3] * 4 == 64 + 4  # a byte each, and the scale
    assert len(list(checked_steps(request, (64, 32), [(30, 1, 9), (1, 20, 1)], 40, tolerance))) == 2


def converted_decoder(paged, folder, **options):
    return pagedcl.to_custom_gpu_ops(paged, folder, num_blocks=BLOCKS, **{"precision": "f32"} | options)


@pytest.mark.parametrize("name", ["llama", "llama_int8", "llama_int4"])
def test_a_whole_decoder_gives_the_originals_logits(core, tmp_path, name):
    model = ov.Core().read_model(model_path(name))
    converted = converted_decoder(sdpa_to_paged_attention(model), tmp_path)
    request, original = PagedRequest(*converted, core=core), oracle(model)
    rng, past = np.random.default_rng(0), 0
    for new in (15, 1, 1, 1):
        inputs = step_inputs(model, rng, np.ones((1, past + new), np.int64), new)
        tokens = {name: inputs[name][0] for name in ("input_ids", "position_ids")}
        expected = original.infer(inputs)[0][0]
        logits = request.infer(tokens | block_table([past], [new]))[0]
        np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
        past += new


def test_padding_leaves_chosen_rows_as_they_are(core, tmp_path):
    """As many are chosen as the padded step has tokens."""
    model, chosen = ov.Core().read_model(model_path("llama")), [*range(13), -1, 0, -13]
    select_logit_rows(paged := sdpa_to_paged_attention(model))
    inputs = step_inputs(model, np.random.default_rng(0), np.ones((1, 13), np.int64), 13)
    tokens = {name: inputs[name][0] for name in ("input_ids", "position_ids")} | {LOGIT_ROWS: chosen}
    request = PagedRequest(*converted_decoder(paged, tmp_path), core=core)
    expected = oracle(model).infer(inputs)[0][0, chosen]
    logits = request.infer(tokens | block_table([0], [13]))["logits"]
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    with pytest.raises(pagedcl.InputError, match="logit_rows holds 13"):  # a row of the padding
        request.infer(tokens | {LOGIT_ROWS: [13]} | block_table([0], [13]))


@pytest.mark.parametrize("extensions", [(), ("cl_khr_fp16",)])
def test_f16_weights_stay_only_for_a_gpu_that_has_f16(tmp_path, monkeypatch, extensions):
    def has_f16(model):
        return any(node.get_element_type() == ov.Type.f16 for node in model.get_ops())

    target = Target(replace(ANY_GPU, extensions=frozenset(extensions)), BACKENDS["portable"])
    monkeypatch.setattr("pagedcl.custom_ops.convert.choose_target", lambda device: target)
    paged = sdpa_to_paged_attention(ov.Core().read_model(model_path("llama_int4")))
    converted, config = pagedcl.to_custom_gpu_ops(paged, tmp_path)
    assert has_f16(converted) == bool(extensions) == (config["INFERENCE_PRECISION_HINT"] == "f16")
    assert any(node.get_element_type() == ov.Type.u4 for node in converted.get_ops())
    assert has_f16(paged)


@pytest.mark.filterwarnings("ignore:the GPU plugin compiles")
def test_the_examples_in_the_docs(device, tmp_path, monkeypatch):
    model, plugin = ov.Core().read_model(model_path("llama")), GpuPlugin(device)
    original = oracle(model)
    plugin.read_model = lambda path: model
    monkeypatch.setattr(ov, "Core", lambda: plugin)
    monkeypatch.chdir(tmp_path)
    names = {"model": model}
    execute(example("custom-ops.md", "import openvino as ov"), names)
    execute(example("custom-ops.md", "import PagedRequest"), names)
    inputs = {
        "input_ids": [[5, 6, 7]],
        "position_ids": [[0, 1, 2]],
        "attention_mask": [[1] * 3],
        "beam_idx": [0],
    }
    expected = original.infer({name: np.array(values) for name, values in inputs.items()})[0][0]
    tolerance = TOLERANCE["f16" if device.caps.is_gpu else "f32"]  # the default precision
    np.testing.assert_allclose(names["logits"], expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def small_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return pagedcl.to_custom_gpu_ops(
        paged_layer((16, 16), tokens=4), folder, precision="f32", num_blocks=BLOCKS, max_sequences=2
    )


def test_a_plugin_that_copies_the_caches_is_refused(device, small_layer):
    with pytest.raises(pagedcl.DeviceError, match=r"a copy of key_cache\.0"):
        PagedRequest(*small_layer, core=GpuPlugin(device, copies_inputs=True))


def small_step(**changes):
    tokens = {name: np.ones((4, 16 * KV_HEADS), np.float32) for name in ("key", "value")}
    return tokens | {"query": np.ones((4, 16 * HEADS), np.float32)} | block_table([0, 0], [2, 2]) | changes


def test_sequences_may_write_to_different_slots_of_one_block(device, small_layer):
    request = PagedRequest(*small_layer, core=GpuPlugin(device))
    step = small_step(block_indices=[0] * BLOCKS, past_lens=[0, 2])
    request.infer(small_step())  # stamps the caches
    assert np.isfinite(request.infer(step)[0]).all()


def test_the_trial_token_is_nobodys_past(device, small_layer):
    request = PagedRequest(*small_layer, core=GpuPlugin(device))
    out = request.infer(small_step(block_indices=range(BLOCKS), past_lens=[1, 0]))[0]
    assert np.isnan(out[:2]).all()


def test_caches_that_lost_their_past_give_nan(device, small_layer):
    model, config = small_layer
    request = GpuPlugin(device).compile_model(model, "GPU", config)
    on_host = {
        name: np.zeros(model.input(name).shape, np.float32) for name in ("key_cache.0", "value_cache.0")
    }
    assert np.isfinite(request.infer(small_step(**on_host))[0]).all()
    assert np.isnan(request.infer(small_step(**on_host, past_lens=[2, 2]))[0]).all()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("past_lens", [0, 127], "too few blocks"),
        ("past_lens", [-1, 0], "past_lens"),
        ("subsequence_begins", [0, 2, 5], "past the 4 tokens"),
        ("subsequence_begins", [0, 3, 2], "backwards"),
        ("block_indices", [BLOCKS, *range(BLOCKS - 1)], "out of range"),
        ("block_indices_begins", [0, 32, BLOCKS + 1], "past the 48"),
        ("block_indices", [0] * BLOCKS, "one slot"),
    ],
)
def test_a_wrong_block_table_is_refused_and_changes_nothing(device, small_layer, name, values, message):
    request = PagedRequest(*small_layer, core=GpuPlugin(device))
    cache = request.caches["key_cache.0"]
    before = device.download(cache.buffer, cache.shape, np.float32)
    with pytest.raises(pagedcl.InputError, match=message):
        request.infer(small_step(**{name: values}))
    assert np.isnan(request.request.infer(small_step(**{name: values}))[0]).all()  # as a C++ caller would
    np.testing.assert_array_equal(device.download(cache.buffer, cache.shape, np.float32), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (block_table([0, 0, 0], [1, 1, 1]), "room for 2"),
        ({"query": np.ones((3, 16 * HEADS))}, "must be of shape"),
        ({"key_cache.0": 0}, "the inputs must be"),
    ],
)
def test_a_wrong_step_is_refused(device, small_layer, changes, message):
    with pytest.raises(pagedcl.Error, match=message):
        PagedRequest(*small_layer, core=GpuPlugin(device)).infer(small_step(**changes))
