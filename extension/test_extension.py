"""The native extension builds, and stock OpenVINO runs a paged model with it.

These need CMake and a C++ compiler, so they are apart from tests/: run `pytest extension`.
"""

import math
import shlex
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pagedcl.cli import main
from pagedcl.custom_ops import register_gpu_ops
from pagedcl.transformations import PADDED_POSITIONS, RecurrentOp, register_ops, sdpa_to_paged_attention
from tests.exports import model_path, unpack
from tests.models.examples import example, link_checkout, shell
from tests.subgraph.graphs import EXACT, AttentionGraph, oracle, stateful_attention, step_inputs

BLOCK_SIZE, BLOCKS, SLOTS = 4, 12, 3
HYBRIDS = ["hybrids/qwen3_5_text", "hybrids/lfm2", "hybrids/granitemoehybrid"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, prefix = (
        link_checkout(tmp_path_factory.mktemp("build")),
        tmp_path_factory.mktemp("installed here"),
    )
    script = example("extension.md", "cmake -B", {"PREFIX": shlex.quote(str(prefix))})
    printed = shell(script, folder, VIRTUAL_ENV=sys.prefix)
    for path in unpack("llama").glob("openvino_model.*"):
        shutil.copy(path, folder)
    (library,), (sample,) = prefix.glob("*/*pagedcl_extension.*"), prefix.glob("bin/pagedcl_generate*")
    return SimpleNamespace(folder=folder, printed=printed, library=library, sample=sample)


def saved(model, folder):
    ov.save_model(sdpa_to_paged_attention(model), folder / "paged.xml", compress_to_fp16=False)
    return folder / "paged.xml"


def stock_core(built):
    core = ov.Core()
    core.add_extension(str(built.library))
    return core


def paged_request(built, path, config=EXACT):
    core = stock_core(built)
    model = core.read_model(path)
    request = core.compile_model(model, "CPU", config).create_infer_request()
    for node in model.get_ops():
        for port in (1, 2) if node.get_type_name() == "PagedAttention" else ():
            width = node.get_input_partial_shape(port)[1].get_length()
            cache = ov.Tensor(ov.Type.f32, [BLOCKS, BLOCK_SIZE * width])
            cache.data[:] = np.nan
            request.set_tensor(node.input_value(port + 2).any_name, cache)
    for name, shape in state_shapes(path).items():
        request.set_tensor(name, ov.Tensor(np.full(shape, np.nan, np.float32)))
    return request


def python_core():
    core = ov.Core()
    register_ops(core)
    return core


def state_shapes(path):
    core = python_core()
    nodes = [node for node in core.read_model(path).get_ops() if isinstance(node, RecurrentOp)]
    return {node.state.any_name: (SLOTS, math.prod(node.state_shape)) for node in nodes}


def block_table(past, new):
    """Two sequences of one length, on shuffled blocks."""
    table = {
        "past_lens": [past, past],
        "subsequence_begins": [0, new, 2 * new],
        "block_indices": np.random.default_rng(0).permutation(BLOCKS),
        "block_indices_begins": [0, BLOCKS // 2, BLOCKS],
    }
    return {name: np.int32(values) for name, values in table.items()}


def flattened(values):
    """[2, new] or [2, heads, new, size] as rows of tokens."""
    values = values.swapaxes(1, 2) if values.ndim == 4 else values
    return values.reshape(-1, *values.shape[2:])


def steps(model, request):
    """For a prefill, a chunk and two decode steps: the paged model's output, and the original's."""
    rng, original, past = np.random.default_rng(0), oracle(model), 0
    for new in (11, 3, 1, 1):
        inputs = step_inputs(model, rng, np.ones((2, past + new), np.int64), new)
        flat = {name: flattened(inputs[name]) for name in inputs.keys() - {"attention_mask", "beam_idx"}}
        flat |= {PADDED_POSITIONS: np.tile(np.arange(past, past + new), 2), "state_slots": np.int32([2, 0])}
        flat = {port.any_name: flat[port.any_name] for port in request.model_inputs if port.any_name in flat}
        yield request.infer(flat | block_table(past, new))[0], flattened(original.infer(inputs)[0])
        past += new


@pytest.mark.parametrize("name", ["llama", "bloom", "gpt_oss", "deepseek_v3", *HYBRIDS])
def test_stock_openvino_gives_the_originals_logits(built, tmp_path, name):
    model = ov.Core().read_model(model_path(name))
    for got, expected in steps(model, paged_request(built, saved(model, tmp_path))):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())


def test_the_cache_persists_at_the_plugins_default_precision(built, tmp_path):
    model = stateful_attention("table", sizes=(8, 24))
    for got, expected in steps(model, paged_request(built, saved(model, tmp_path), config={})):
        np.testing.assert_allclose(got, expected, atol=5e-2)


def test_caches_that_infer_copies_are_noticed(built, tmp_path):
    model = stateful_attention("table", heads=1, kv_heads=1, sizes=(1, 1))
    request = stock_core(built).compile_model(saved(model, tmp_path), "CPU", EXACT).create_infer_request()
    inputs = {name: np.ones((2, 1, 1), np.float32) for name in ("query", "key", "value")}
    inputs |= {f"{name}_cache.0": np.zeros((BLOCKS, BLOCK_SIZE), np.float32) for name in ("key", "value")}
    request.infer(inputs | block_table(0, 1))
    with pytest.raises(RuntimeError, match="the cache lacks token 0"):
        request.infer(inputs | block_table(1, 1))


def test_the_soft_cap(built, tmp_path):
    path = saved(stateful_attention("table", heads=1, kv_heads=1, sizes=(1, 1)), tmp_path)
    path.write_text(path.read_text().replace('softcap="0"', 'softcap="2"'))
    tensors = {"query": [1, 1] * 2, "key": [0, 50] * 2, "value": [0, 1] * 2}
    inputs = {name: np.float32(values).reshape(4, 1, 1) for name, values in tensors.items()}
    out = paged_request(built, path).infer(inputs | block_table(0, 2))[0]
    assert out[1].item() == pytest.approx(1 / (1 + np.exp(-2)))


@pytest.mark.parametrize(
    ("slots", "past", "message"),
    [([0, SLOTS], 0, "state_slots holds 3"), ([1, 1], 0, "a slot of its own"), ([0, 1], 1, "slot 0 lacks")],
)
def test_wrong_slots_and_states_that_infer_copies_are_noticed(built, tmp_path, slots, past, message):
    path = saved(ov.Core().read_model(model_path("hybrids/lfm2")), tmp_path)
    request = paged_request(built, path)
    inputs = {name: np.zeros(shape, np.float32) for name, shape in state_shapes(path).items()}
    inputs |= {port.any_name: np.ones(2, np.int64) for port in request.model_inputs if "i64" in str(port)}
    with pytest.raises(RuntimeError, match=message):
        request.infer(inputs | block_table(past, 1) | {"state_slots": np.int32(slots)})


def test_a_query_sees_only_its_own_chunk(built, tmp_path):
    path = saved(stateful_attention("table", heads=1, kv_heads=1, sizes=(1, 1)), tmp_path)
    path.write_text(path.read_text().replace('chunk_size="0"', 'chunk_size="2"'))
    tensors = {"query": [0] * 8, "key": [0] * 8, "value": [0, 2, 4, 6] * 2}
    inputs = {name: np.float32(values).reshape(8, 1, 1) for name, values in tensors.items()}
    assert (
        paged_request(built, path).infer(inputs | block_table(0, 4))[0].ravel().tolist() == [0, 1, 4, 5] * 2
    )


def test_a_node_that_does_not_write_reads_what_the_caches_hold(built, tmp_path):
    path = saved(stateful_attention("table", heads=1, kv_heads=1, sizes=(1, 1)), tmp_path)
    path.write_text(path.read_text().replace('write_kv_cache="true"', 'write_kv_cache="false"'))
    request = paged_request(built, path)
    request.get_tensor("key_cache.0").data[:], request.get_tensor("value_cache.0").data[:] = 1, 7
    inputs = dict.fromkeys(("query", "key", "value"), np.ones((2, 1, 1), np.float32))
    assert request.infer(inputs | block_table(0, 1))[0].ravel().tolist() == [7, 7]


@pytest.mark.parametrize("name", [None, *HYBRIDS[::2]])
def test_both_definitions_of_the_ops_save_the_same_ir(built, tmp_path, name):
    options = {"window": 5, "alibi_slopes": [0.5, 0.3, 0.2, 0.1], "sinks": [1, 2, 3, 4], "scale": 0.3}
    attention = stateful_attention("table", sizes=(24, 8), **options)
    path = saved(ov.Core().read_model(model_path(name)) if name else attention, tmp_path)
    files = []
    for core in (python_core(), stock_core(built)):
        ov.save_model(core.read_model(path), tmp_path / "again.xml", compress_to_fp16=False)
        files.append([(tmp_path / name).read_bytes() for name in ("again.xml", "again.bin")])
    assert files[0] == files[1]


def described(model):
    """Each custom op's attributes and output."""
    return [
        (
            node.get_type_name(),
            node.get_attributes(),
            str(node.output(0).partial_shape),
            node.get_element_type(),
        )
        for node in model.get_ordered_ops()
        if node.get_type_name().startswith("Pagedcl")
    ]


@pytest.mark.parametrize(("kind", "count"), [("paged", 4), ("sdpa", 3)])
def test_both_definitions_of_the_gpu_ops_infer_the_same_shapes(built, tmp_path, kind, count):
    graph = AttentionGraph(kv_heads=4, sizes=(24, 8), beam=False, padding=False)
    sdpa = ov.Model([ops.scaled_dot_product_attention(graph.query, graph.key, graph.value)], graph.inputs)
    ov.save_model(
        sdpa if kind == "sdpa" else stateful_attention("boolean", sizes=(24, 8)), tmp_path / "in.xml"
    )
    options = ["-o", str(tmp_path / "out.xml"), "--custom-ops", "--precision", "f16"]
    assert main(["transform", str(tmp_path / "in.xml"), *options]) == 0
    gpu_core = ov.Core()
    register_gpu_ops(gpu_core)
    models = [core.read_model(tmp_path / "out.xml") for core in (gpu_core, stock_core(built))]
    assert len(described(models[0])) == count
    for length in (-1, 1, 5, 40, 700, 100_000):
        for model in models:
            ports = [model.input(name) for name in ("query", "key", "value")]
            shapes = [list(port.partial_shape) for port in ports]
            if kind == "sdpa":
                shapes = [[2, 4, length, shape[3]] for shape in shapes]
            else:
                shapes = [[length, *shape[1:]] for shape in shapes]
            model.reshape({port: ov.PartialShape(shape) for port, shape in zip(ports, shapes, strict=True)})
        assert described(models[0]) == described(models[1])


def test_a_newer_format_is_refused(built, tmp_path):
    path = saved(stateful_attention("table"), tmp_path)
    path.write_text(path.read_text().replace('format_version="1"', 'format_version="2"'))
    with pytest.raises(RuntimeError, match="format version 2"):
        stock_core(built).read_model(path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("past_lens", [0, 23]),
        ("past_lens", [-1, 0]),
        ("subsequence_begins", [0, 2, 5]),
        ("block_indices", [*range(BLOCKS - 1), BLOCKS]),
        ("block_indices", [0] * BLOCKS),
        ("block_indices_begins", [0, BLOCKS]),
    ],
)
def test_a_wrong_block_table_changes_nothing(built, tmp_path, name, values):
    request = paged_request(built, saved(stateful_attention("table", kv_heads=4), tmp_path))
    inputs = dict.fromkeys(("query", "key", "value"), np.ones((4, 4, 16), np.float32))
    with pytest.raises(RuntimeError, match=name):
        request.infer(inputs | block_table(0, 2) | {name: np.int32(values)})
    assert np.isnan(request.get_tensor("key_cache.0").data).all()


def test_ctest_and_the_installed_sample(built):
    assert "100% tests passed, 0 tests failed out of 2" in built.printed
    command = [built.sample, built.library, "build/native/tiny-llama/paged.xml", 20, 5, 6, 7]
    check_tokens(shell(shlex.join(map(str, command)), built.folder))


@pytest.mark.parametrize("name", [*HYBRIDS[::2], "contexts/phi3"])
def test_the_sample_with_recurrent_layers_or_long_rope(built, tmp_path, name):
    path = saved(ov.Core().read_model(model_path(name)), tmp_path)
    check_tokens(
        shell(shlex.join(map(str, [built.sample, built.library, path, 20, 5, 6, 7])), tmp_path), name
    )


def test_the_sample_on_the_cpu_plugin(built):
    check_tokens(shell(example("extension.md", "pagedcl transform"), built.folder))


@pytest.mark.skipif("GPU" not in " ".join(ov.Core().available_devices), reason="needs a real GPU")
@pytest.mark.gpu
def test_the_sample_on_the_gpu_plugin(built):
    shell(example("custom-ops.md", "pagedcl transform"), built.folder)
    check_tokens(shell(example("custom-ops.md", "pagedcl_generate"), built.folder))


def check_tokens(printed, name="llama"):
    """The last line must be the 20 tokens that the original model generates after 5, 6 and 7."""
    original, tokens = oracle(ov.Core().read_model(model_path(name))), [5, 6, 7]
    past = 0
    while len(tokens) < 23:
        inputs = {"input_ids": [tokens[past:]], "position_ids": [range(past, len(tokens))], "beam_idx": [0]}
        inputs["attention_mask"] = [[1] * len(tokens)]
        past = len(tokens)
        given = {port.any_name: np.array(inputs[port.any_name]) for port in original.model_inputs}
        tokens.append(original.infer(given)[0][0, -1].argmax())
    assert list(map(int, printed.splitlines()[-1].split())) == tokens[3:]
