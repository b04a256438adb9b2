"""Core, the compiled model and the infer request, used as programs written for OpenVINO use them."""

import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino.properties as properties
import openvino.properties.intel_gpu.hint as gpu_hint
import pytest
from openvino._offline_transformations import paged_attention_transformation

import pagedcl
from pagedcl.api.infer_queue import AsyncInferQueue
from pagedcl.loading import ModelSource
from tests import exports
from tests.oracle import conversation, core, on_cpu, on_device, relative_error

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((2, 3), np.float32)
F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def named(node, name):
    node.set_friendly_name(name)
    node.output(0).set_names({name})
    return node


def sum_and_product(shape=(-1, 3)):
    a, b = (named(ops.parameter(shape, np.float32), name) for name in "ab")
    return ov.Model([named(a + b, "sum"), named(a * b, 'the "product" */ é')], [a, b], "two results")


def with_fallback():
    """No rule lowers Unique, and the shape of its result depends on the data."""
    x = ops.parameter([-1, 3], np.float32)
    found = named(ops.unique(ops.relu(x)), "distinct").output(0)
    return ov.Model(
        [
            ops.reduce_sum(ops.multiply(found, found), ops.constant([0])),
            ops.reverse_sequence(x, [2, 3], 0, 1),
        ],
        [x],
    )


@pytest.fixture(scope="module")
def compiled():
    return on_device(sum_and_product())


def test_devices_and_their_properties(device):
    assert {"CPU", "OCL", "OCL.0"} <= set(core().available_devices)
    assert core().get_property("OCL", properties.device.full_name) == device.caps.name
    default = ov.Type.f16 if device.caps.is_gpu else ov.Type.f32
    assert core().get_property("OCL", properties.hint.inference_precision) == default
    for name in core().get_property("OCL", "SUPPORTED_PROPERTIES"):
        assert core().get_property("OCL", name) is not None
    assert core().get_versions("OCL")["OCL"].build_number == pagedcl.__version__
    with pytest.raises(pagedcl.InputError, match="NO_SUCH"):
        core().get_property("OCL", "NO_SUCH")
    with pytest.raises(pagedcl.DeviceError, match=r"OCL\.77"):
        core().compile_model(sum_and_product(), "OCL.77")


def test_other_devices_are_openvinos_own():
    assert type(core().compile_model(sum_and_product(), "CPU")) is ov.CompiledModel
    assert core().get_property("CPU", "FULL_DEVICE_NAME") == ov.Core().get_property("CPU", "FULL_DEVICE_NAME")
    assert set(core().query_model(sum_and_product(), "CPU").values()) == {"CPU"}
    with pytest.raises(RuntimeError, match="OCLX"):
        core().compile_model(sum_and_product(), "OCLX")


def test_settings_of_the_core_reach_the_compiled_model(tmp_path):
    own, folder = pagedcl.Core(), tmp_path / "my caché"
    own.set_property({properties.cache_dir: str(folder)})
    own.set_property("OCL", {"INFERENCE_PRECISION_HINT": ov.Type.f16, "PERFORMANCE_HINT": "THROUGHPUT"})
    compiled = own.compile_model(sum_and_product(), "OCL", {"PERF_COUNT": "YES"})
    compiled([A, B])
    assert compiled.get_property("INFERENCE_PRECISION_HINT") == ov.Type.f16
    assert compiled.get_property(properties.enable_profiling) is True
    assert compiled.get_property("NETWORK_NAME") == "two results"
    assert any((folder / "programs").iterdir())


def test_settings_in_the_other_forms_that_openvino_takes(tmp_path):
    own = pagedcl.Core()
    own.set_property(properties.cache_dir(str(tmp_path)))
    own.set_property("OCL", properties.hint.inference_precision(ov.Type.f16))
    own.set_property(properties={"PERF_COUNT": True}, device_name="OCL")
    compiled = own.compile_model(sum_and_product(), "OCL", dict([properties.hint.num_requests(2)]))
    keys = ["CACHE_DIR", "INFERENCE_PRECISION_HINT", "PERF_COUNT", "PERFORMANCE_HINT_NUM_REQUESTS"]
    assert [compiled.get_property(key) for key in keys] == [str(tmp_path), ov.Type.f16, True, 2]


@pytest.mark.parametrize(
    "config",
    [
        {"OCL_NO_SUCH": 1},
        {"INFERENCE_PRECISION_HINT": "f64"},
        {"OCL_CPU_FALLBACK": "maybe"},
        {"CACHE_DIR": 3},
        {"GPU_NO_SUCH": 1},
        {"DEVICE_ID": "first"},
        {"CONFIG_FILE": "layers.xml"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(config):
    with pytest.raises(pagedcl.InputError, match=next(iter(config))):
        core().compile_model(sum_and_product(), "OCL", config)
    with pytest.raises(pagedcl.InputError, match=next(iter(config))):
        core().set_property("OCL", config)


def test_every_setting_of_the_gpu_plugin_is_taken(device):
    keys = {
        key for key, access in ov.Core().get_property("GPU", "SUPPORTED_PROPERTIES").items() if "W" in access
    }
    assert keys - core().get_property("OCL", "SUPPORTED_PROPERTIES").keys() == {"CONFIG_FILE", "MODEL_PTR"}
    throttle = gpu_hint.queue_throttle
    config = dict([throttle(gpu_hint.ThrottleLevel.LOW)]) | {"CONFIG_FILE": ""}
    compiled = core().compile_model(sum_and_product(), "OCL", config | {"DEVICE_ID": device.id[4:]})
    assert compiled.get_property(throttle) == gpu_hint.ThrottleLevel.LOW
    with pytest.raises(RuntimeError, match=r"OCL\.77"):
        core().compile_model(sum_and_product(), "OCL", {"DEVICE_ID": 77})


def runs_on(compiled):
    """The kind of device. While it starts, AUTO answers "(CPU)"."""
    return "".join(compiled.get_property("EXECUTION_DEVICES")).strip("(")[:3]


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("AUTO:OCL,CPU", {"ENABLE_STARTUP_FALLBACK": False, "INFERENCE_NUM_THREADS": 1}, "OCL"),
        ("AUTO:NPU.7,OCL,CPU", {}, "OCL"),
        ("AUTO:CPU,OCL", {"OCL_CPU_FALLBACK": False, "OCL": F32}, "CPU"),
        ("AUTO", {"MULTI_DEVICE_PRIORITIES": "OCL,CPU"}, "OCL"),
        ("HETERO:OCL,CPU", {}, "OCL"),
    ],
)
def test_a_list_of_devices_runs_on_the_first_that_there_is(name, config, expected):
    compiled = core().compile_model(sum_and_product(), name, config)
    assert runs_on(compiled) == expected
    np.testing.assert_array_equal(compiled([A, B])[0], A + B)


def test_auto_gives_each_device_its_own_settings():
    own = pagedcl.Core()
    own.set_property("AUTO", {"MULTI_DEVICE_PRIORITIES": "OCL,CPU"})
    apart = properties.device.properties({"OCL": {"PERF_COUNT": True}, "CPU": {"NUM_STREAMS": 3}})
    compiled = own.compile_model(sum_and_product(), config=dict([apart]))
    assert [compiled.get_property(key) for key in ("PERF_COUNT", "NUM_STREAMS")] == [True, 1]
    assert own.get_versions("AUTO:OCL,CPU").keys() == {"OCL", "CPU"}
    assert set(own.query_model(with_fallback(), "AUTO:OCL,CPU").values()) == {"OCL", "CPU"}


def test_auto_says_why_it_does_not_use_ocl():
    strict = {"OCL_CPU_FALLBACK": False}
    with pytest.warns(UserWarning, match="AUTO passes over OCL: there is no OpenCL lowering for"):
        assert runs_on(core().compile_model(with_fallback(), "AUTO:OCL,CPU", strict)) == "CPU"
    with pytest.warns(UserWarning, match=r"no OpenCL device 'OCL\.77'"):
        assert runs_on(core().compile_model(sum_and_product(), "AUTO:OCL.77,OCL")) == "OCL"
    with pytest.raises(pagedcl.ModelError, match="no OpenCL lowering"):
        core().compile_model(with_fallback(), "AUTO:OCL", strict)
    with pytest.raises(pagedcl.InputError, match="NO_SUCH"):
        core().compile_model(sum_and_product(), "AUTO:OCL,CPU", {"NO_SUCH": 1})
    with pytest.raises(pagedcl.DeviceError, match="MULTI:OCL,CPU cannot use OCL"):
        core().compile_model(sum_and_product(), "MULTI:OCL,CPU")


def test_a_queues_request_is_busy_until_its_callback_returns(compiled):
    queue, release = AsyncInferQueue(compiled), threading.Event()
    queue.set_callback(lambda request, _: release.wait(60))
    queue.start_async([A, B], "first")
    assert not queue.is_ready()
    release.set()
    assert queue.get_idle_request_id() == 0 and queue.userdata == ["first"]
    np.testing.assert_array_equal(queue[0].results["sum"], A + B)


def test_a_queue_raises_each_error_once_and_goes_on(compiled):
    queue, quotients = AsyncInferQueue(compiled, 2), []
    queue.set_callback(lambda request, divisor: quotients.append(6 // divisor))
    with pytest.raises(pagedcl.InputError, match="has shape"):
        queue.start_async([A, np.ones(7)], 1)
    for b, divisor, error in [(np.ones((5, 3)), 1, pagedcl.InputError), (B, 0, ZeroDivisionError)]:
        queue.start_async([A, b], divisor)
        with pytest.raises(error):
            queue.wait_all()
    queue.start_async([A, B], 2)
    queue.wait_all()
    assert quotients == [3]


def test_ports(compiled):
    assert [port.any_name for port in compiled.inputs] == ["a", "b"]
    assert compiled.input("b") == compiled.input(1)
    assert compiled.output("sum").partial_shape == ov.PartialShape([-1, 3])
    with pytest.raises(pagedcl.InputError, match="say which output"):
        compiled.output()


def test_inputs_that_have_a_second_name():
    model = core().read_model(exports.model_path("llama"))
    for number, port in enumerate(model.inputs):
        port.add_names({str(number)})  # as tracing numbers them; this is then the port's any_name
    inputs = {"input_ids": [[5, 6]], "attention_mask": [[1, 1]], "position_ids": [[0, 1]], "beam_idx": [0]}
    expected = on_cpu(model)({name: np.array(value) for name, value in inputs.items()})[0]
    assert relative_error(on_device(model)(inputs)[0], expected) < 5e-3
    [done] = pagedcl.LLM(ModelSource(model), config=F32, num_blocks=4).generate([5, 6], 1)
    assert done.token_ids == [expected[0, -1].argmax()]


def test_generating_with_a_model_that_openvino_paged():
    model, paged = (core().read_model(exports.model_path("llama")) for _ in range(2))
    paged_attention_transformation(paged)  # its logits are [tokens, 1, vocabulary]
    expected, actual = (
        pagedcl.LLM(ModelSource(each), config=F32, num_blocks=4).generate([[5, 6, 7], [9]], 4)
        for each in (model, paged)
    )
    assert actual == expected


def test_blank_cache_tensors_and_huge_positions_in_a_model_that_openvino_paged():
    model = core().read_model(exports.model_path("llama"))
    paged_attention_transformation(model)
    compiled = on_device(model)
    inputs = {"input_ids": [5, 6], "position_ids": [0, 1], "past_lens": [0], "subsequence_begins": [0, 2]}
    inputs |= {"block_indices": [0], "block_indices_begins": [0, 1]}
    request = compiled.create_infer_request()
    assert list(request.get_tensor("key_cache.0").shape) == [0, 0, 0, 0]
    np.testing.assert_array_equal(request.infer(inputs)[0], compiled(inputs)[0])
    with pytest.raises(pagedcl.InputError, match="position_ids holds 4294967296"):
        request.infer(inputs | {"position_ids": [0, 2**32]})


def test_inputs_and_results_by_name_index_or_port(compiled):
    original = sum_and_product()
    forms = [[A, B], (A, B), {"a": A, 1: B.tolist()}, {compiled.input(0): ov.Tensor(A), original.input(1): B}]
    for inputs in forms:
        results = compiled.infer_new_request(inputs)
        for key in ["sum", 0, compiled.output(0)]:
            np.testing.assert_array_equal(results[key], A + B)
        np.testing.assert_array_equal(results.to_tuple()[1], A * B)
    with pytest.raises(pagedcl.InputError, match="the input b has no value"):
        compiled.infer_new_request({"a": A})
    with pytest.raises(pagedcl.InputError, match=r"do not fit (Add 'sum'|Multiply 'the)"):
        compiled([A, np.ones((3, 3))])


def test_a_model_without_inputs():
    assert on_device(ov.Model([ops.relu(ops.constant(A - 1))], []))([])[0].sum() == 10


def test_an_f64_input_beyond_f32_is_refused():
    x = ops.parameter([1], np.float64)
    with pytest.raises(pagedcl.InputError, match=r"cannot hold 1e\+300"):
        on_device(ov.Model([ops.negative(x)], [x]))([np.array([1e300])])


def test_tensors_are_shared_with_the_caller():
    request = on_device(sum_and_product((2, 3))).create_infer_request()
    product, total = np.zeros((2, 3), np.float32), request.get_tensor("sum")
    request.set_output_tensor(1, ov.Tensor(product, shared_memory=True))
    request.set_tensor("a", ov.Tensor(A))
    request.get_input_tensor(1).data[:] = 2
    first = request.infer()
    request.get_tensor("b").data[:] = 3
    request.infer()
    np.testing.assert_array_equal(first["sum"], A + 2)
    np.testing.assert_array_equal(total.data, A + 3)
    np.testing.assert_array_equal(product, A * 3)


def test_the_keywords_of_openvinos_request():
    for compiled in on_cpu(sum_and_product((2, 3))), on_device(sum_and_product((2, 3))):
        request, total = compiled.create_infer_request(), ov.Tensor(B)
        request.set_input_tensors(inputs={0: ov.Tensor(B)})
        request.set_tensors(inputs={"b": ov.Tensor(A)})
        request.set_tensor(name="a", tensor=ov.Tensor(A))
        request.set_input_tensor(index=1, tensor=ov.Tensor(B))
        request.set_output_tensors(outputs={1: ov.Tensor(B)})
        request.set_output_tensor(index=0, tensor=total)
        request.infer()
        np.testing.assert_array_equal(total.data, A + B)
        np.testing.assert_array_equal(request.get_tensor(port=compiled.output(1)).data, A * B)


def test_tensors_are_set_together_or_not_at_all(compiled):
    request = compiled.create_infer_request()
    request.infer([A, B])
    with pytest.raises(pagedcl.InputError, match="sum needs a tensor of f32"):
        request.set_tensors({"a": ov.Tensor(B), "sum": ov.Tensor(np.zeros((2, 3), int))})
    np.testing.assert_array_equal(request.infer()["sum"], A + B)


def test_the_model_is_unchanged_and_may_change_afterwards():
    model = core().read_model(exports.model_path("llama"))
    before = [op.get_friendly_name() for op in model.get_ordered_ops()]
    compiled = on_device(model)
    assert [op.get_friendly_name() for op in model.get_ordered_ops()] == before
    model.output(0).set_names({"renamed"})
    assert compiled.output().any_name == "logits"


def test_a_callback_reads_the_results_and_starts_the_next_run(compiled):
    request, seen = compiled.create_infer_request(), []

    def on_done(step):
        seen.append((step, request.get_output_tensor(0).data[0, 1]))
        if step < 3:
            request.start_async([A * (step + 1), B], step + 1)

    request.set_callback(on_done, 1)
    request.start_async([A, B])
    request.wait()
    assert seen == [(1, 2), (2, 3), (3, 4)]


def test_a_running_request_is_busy_and_wait_raises_its_error(compiled):
    request, release, holding = compiled.create_infer_request(), threading.Event(), threading.Event()

    def hold_the_device():
        with compiled.lock:
            holding.set()
            release.wait(60)

    threading.Thread(target=hold_the_device).start()
    holding.wait()
    request.start_async([A, np.ones((5, 3))])
    assert not request.wait_for(1)
    with pytest.raises(pagedcl.InputError, match="busy"):
        request.infer([A, B])
    release.set()
    with pytest.raises(pagedcl.InputError, match="do not fit"):
        request.wait()
    np.testing.assert_array_equal(request.infer([A, B])[0], A + B)


def test_requests_of_one_decoder_from_several_threads():
    compiled = on_device(exports.model_path("llama"))

    def talk(seed):
        return conversation(compiled.create_infer_request(), exports.VOCABULARY, seed)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(talk, range(4)))
    for seed, logits in enumerate(together):
        np.testing.assert_array_equal(logits, talk(seed))


def test_profiling_by_node():
    request = on_device(exports.model_path("llama"), PERF_COUNT=True).create_infer_request()
    expected = conversation(on_cpu(exports.model_path("llama")).create_infer_request(), exports.VOCABULARY)
    assert relative_error(conversation(request, exports.VOCABULARY), expected) < 5e-3
    ran = [each for each in request.profiling_info if each.status == ov.ProfilingInfo.Status.EXECUTED]
    assert [each.node_type for each in ran].count("PagedAttention") == 2
    assert sum(each.real_time.total_seconds() for each in ran) > 0
    assert all(each.node_name and each.exec_type for each in ran)


def test_a_node_without_a_lowering_runs_on_the_cpu_plugin_with_one_warning():
    model = with_fallback()
    with pytest.warns(UserWarning, match="Unique 'distinct'") as warnings:
        compiled = on_device(model, OCL_CPU_FALLBACK=True)
        for x in [A - 2, A - 4]:
            for actual, expected in zip(compiled(x).values(), on_cpu(model)(x).values(), strict=True):
                np.testing.assert_array_equal(actual, expected)
    assert len(warnings) == 1
    with pytest.raises(pagedcl.ModelError, match="Unique 'distinct'"):
        on_device(model)


def test_query_model_lists_what_runs_on_the_device():
    model = with_fallback()
    supported = core().query_model(model, "OCL")
    left = {op.get_type_name() for op in model.get_ops() if op.get_friendly_name() not in supported}
    assert left == {"Unique", "ReverseSequence"}
    assert set(supported.values()) == {"OCL"}


def test_no_buffer_exceeds_the_devices_limit(device, monkeypatch):
    x = ops.parameter([-1, 1000], np.float32)
    compiled = on_device(ov.Model([ops.cum_sum(ops.cum_sum(ops.tile(x, [2, 1]), 0), 0)], [x]))
    monkeypatch.setattr(device, "caps", replace(device.caps, max_buffer=80_000))
    assert compiled(np.ones((10, 1000)))[0][-1, 0] == 210
    with pytest.raises(pagedcl.CapacityError, match="88,000 bytes"):
        compiled(np.ones((11, 1000)))


def test_weights_that_cannot_fit_are_refused_before_any_is_sent(device, monkeypatch):
    monkeypatch.setattr(device, "caps", replace(device.caps, global_memory=10_000))
    monkeypatch.delattr(type(device), "allocate")
    with pytest.raises(pagedcl.CapacityError, match=r"weights need .* has 10,000"):
        on_device(exports.model_path("llama"))


def test_the_weights_are_freed_with_the_last_reference_to_the_model():
    gc.disable()
    try:
        request = on_device(exports.model_path("llama")).create_infer_request()
        conversation(request, exports.VOCABULARY)
        request.get_compiled_model().reset_state()  # of the request that the model keeps for being called
        nodes = request.get_compiled_model().executable.graph.nodes
        weights = weakref.ref(next(node.prepared for node in nodes if node.type == "Linear"))
        del request, nodes
        assert weights() is None
    finally:
        gc.enable()


@pytest.fixture
def files(tmp_path):
    folder = shutil.copytree(exports.unpack("llama"), tmp_path / "modèle 1")
    return folder / "openvino_model.xml", folder / "openvino_model.bin"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda xml, bin: bin.unlink(), r"openvino_model\.bin is missing"),
        (lambda xml, bin: bin.write_bytes(bin.read_bytes()[:-99]), r"openvino_model\.bin is truncated"),
        (lambda xml, bin: bin.write_bytes(b""), r"openvino_model\.bin is truncated"),
        (lambda xml, bin: xml.write_bytes(xml.read_bytes()[:9000]), r"openvino_model\.xml is damaged"),
        (lambda xml, bin: xml.write_bytes(b"\xff\x00 no XML"), r"openvino_model\.xml is damaged"),
        (lambda xml, bin: xml.write_bytes(xml.read_bytes().replace(b'"Swish"', b'"Swash"')), "Swash"),
        (lambda xml, bin: xml.unlink(), "no model file"),
    ],
)
def test_a_damaged_file_is_named(files, damage, message):
    damage(*files)
    with pytest.raises(pagedcl.ModelError, match=message):
        on_device(files[0])


def test_a_file_saved_by_a_windows_editor(files):
    files[0].write_bytes(b"\xef\xbb\xbf" + files[0].read_bytes().replace(b"\n", b"\r\n"))
    assert on_device(str(files[0])).output().any_name == "logits"
