"""The implementations that the attention benchmark times: ours, and whichever peers are installed."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import pagedcl
from benchmarks.attention_cases import PAGE, Data
from benchmarks.attention_vllm import flash_attention_3, flash_mla
from pagedcl.cl_kernels import Device, Launch
from pagedcl.cl_kernels.arrays import Strided, to_device
from pagedcl.cl_kernels.attention import bind_sdpa
from pagedcl.cl_kernels.launch import replay

_BURST_SECONDS = 0.01


@dataclass
class Runner:
    burst: Callable[[int], Callable[[], None]]  # gives a function that runs so many calls and waits for them
    output: Callable[[], np.ndarray]  # [tokens, heads, size] of the last call


def time_together(runners: list[Runner], rounds: int = 21) -> list[float]:
    """Each one's seconds a call, from bursts of calls with no wait between them.

    The runners take turns, in a new order each round, since a GPU slows down as it warms up.
    """
    bursts = []
    for runner in runners:
        warm_up = runner.burst(3)
        warm_up()
        calls = max(1, round(3 * _BURST_SECONDS / _clock(warm_up)))
        bursts.append((warm_up, runner.burst(calls), calls))

    seconds, rng = np.empty((rounds, len(runners))), np.random.default_rng(0)
    for times in seconds:
        for index in rng.permutation(len(runners)):
            warm_up, burst, calls = bursts[index]
            warm_up()  # pays for the GPU's switch between OpenCL and CUDA
            times[index] = _clock(burst) / calls
    return typical_times(seconds)


def typical_times(seconds: np.ndarray) -> list[float]:
    """From [rounds, runners]: the first runner's median, and the others by their median ratio to it.

    A GPU's clock wanders by a tenth between rounds, but little within one. Plain medians would be from
    different rounds, and misjudge two like kernels by up to 1%.
    """
    first = seconds[:, :1]
    return (np.median(first) * np.median(seconds / first, axis=0)).tolist()


def _clock(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _replayed(device: Device, launches: list[Launch], out: Strided) -> Runner:
    def run(calls: int) -> None:
        replay(device.queue, launches * calls)
        device.queue.finish()

    return Runner(
        lambda calls: partial(run, calls), lambda: device.download(out.buffer, out.shape, np.float16)
    )


def _poisoned_output(device: Device, data: Data) -> Strided:
    return to_device(
        device, np.full((len(data.query), data.case.heads * data.case.v_size), np.nan, np.float16)
    )


def paged(device: Device, data: Data, cache: Any = None, **options: Any) -> Runner:
    attention = paged_attention(device, data, **options)
    plan = attention.plan(data.past, data.token_begins, data.pages, data.page_begins)
    query, out = to_device(device, data.query), _poisoned_output(device, data)
    cache = cache or filled_cache(attention, data)
    return _replayed(device, attention.bind(plan, query.as_rows(), None, None, cache, out.as_rows()), out)


def paged_attention(device: Device, data: Data, **options: Any) -> Any:
    case = data.case
    sizes = (case.heads, case.kv_heads, case.k_size, case.v_size)
    return pagedcl.PagedAttention(*sizes, PAGE, device=device, **case.options, **options)


def filled_cache(attention: Any, data: Data) -> Any:
    cache, slots = attention.new_cache(len(data.pages)), len(data.keys)
    values = None if data.case.options.get("latent") else data.values.reshape(slots, -1)
    cache.write(data.keys.reshape(slots, -1), values, np.arange(slots))
    return cache


def dense(device: Device, data: Data) -> Runner:
    case, (query, key, value) = data.case, data.dense()
    out = to_device(device, np.full((*query.shape[:3], case.v_size), np.nan, np.float16))
    launches = bind_sdpa(
        device, *(to_device(device, each) for each in (query, key, value)), out, causal=data.new[0] > 1
    )
    runner = _replayed(device, launches, out)
    return Runner(runner.burst, lambda: runner.output().swapaxes(1, 2))


def peers(device: Device, data: Data) -> Iterator[tuple[str, Callable[[], Runner]]]:
    """The peers that may run this case on this device, each with a function that sets it up."""
    if device.caps.is_cpu and data.case.is_uniform:
        yield "OpenVINO CPU", partial(_openvino, data)
    if not device.caps.nvidia_arch or not find_spec("torch"):
        return
    import torch

    tensors = [torch.from_numpy(each).cuda() for each in (data.query, data.keys, data.values)]
    if device.caps.nvidia_arch == 90 and find_spec("vllm"):
        for layout in ("paged", "packed"):
            yield (
                f"FlashAttention-3: {layout}",
                partial(_set_up_graphed, flash_attention_3, data, tensors, layout),
            )
        if data.case.options.get("latent") and data.new[0] == 1:
            yield "FlashMLA", partial(_set_up_graphed, flash_mla, data, tensors)
    if data.case.is_uniform:
        yield "cuDNN", partial(_torch_sdpa, data, tensors, "CUDNN_ATTENTION")
        if data.new[0] > 1 and data.case.k_size == data.case.v_size:
            yield "FlashAttention-2", partial(_torch_sdpa, data, tensors, "FLASH_ATTENTION")
    if find_spec("flashinfer") and data.case.k_size == data.case.v_size:
        for path in ("fa2", "fa3", "BatchAttention"):
            yield f"FlashInfer: {path}", partial(flashinfer_runner, data, tensors, path)


def _set_up_graphed(set_up: Callable[..., Callable[[], Any]], *arguments: Any) -> Runner:
    return _graphed(set_up(*arguments))


def _graphed(call: Callable[[], Any]) -> Runner:
    import torch

    def burst(calls: int) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()

        def run() -> None:
            graph.replay()
            torch.cuda.synchronize()

        return run

    call()  # compiles and allocates, which a capture does not allow
    return Runner(burst, lambda: call().cpu().numpy())


def _torch_sdpa(data: Data, tensors: list, backend: str) -> Runner:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    case, slots = data.case, torch.from_numpy(data.dense_slots()).cuda()
    query = tensors[0].view(len(data.past), -1, case.heads, case.k_size)
    query, key, value = (
        each.transpose(1, 2).contiguous() for each in (query, tensors[1][slots], tensors[2][slots])
    )

    def call() -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=bool(data.new[0] > 1), enable_gqa=case.heads > case.kv_heads
            ).transpose(1, 2)

    return _graphed(call)


def flashinfer_runner(data: Data, tensors: list, path: str) -> Runner:
    import flashinfer
    import torch

    case, lengths = data.case, data.past + data.new
    tables = [torch.from_numpy(each).cuda() for each in (data.token_begins, data.page_begins, data.pages)]
    pages = tuple(each.view(-1, PAGE, *each.shape[1:]) for each in tensors[1:])
    types = {"causal": True, "q_data_type": torch.float16, "kv_data_type": torch.float16}
    if path == "BatchAttention":
        wrapper = flashinfer.BatchAttention(kv_layout="NHD")
        sizes = (case.heads, case.kv_heads, case.k_size, case.v_size, PAGE)
        wrapper.plan(*tables, torch.from_numpy(lengths).cuda(), *sizes, **types)
        return _graphed(lambda: wrapper.run(tensors[0], pages)[0])
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=path)
    last_page = torch.from_numpy((lengths - 1) % PAGE + 1).cuda()
    wrapper.plan(*tables, last_page, case.heads, case.kv_heads, case.k_size, PAGE, **types)
    return _graphed(lambda: wrapper.run(tensors[0], pages))


def _openvino(data: Data) -> Runner:
    """In f32, which is what the CPU plugin has on every processor. It broadcasts over a group of heads."""
    import openvino as ov
    import openvino.opset13 as ops

    case, batch = data.case, len(data.past)
    inputs = [
        np.ascontiguousarray(each, np.float32).reshape(batch * case.kv_heads, -1, *each.shape[2:])
        for each in data.dense()
    ]
    parameters = [ops.parameter(each.shape, np.float32) for each in inputs]
    model = ov.Model(
        [ops.scaled_dot_product_attention(*parameters, causal=bool(data.new[0] > 1))], parameters
    )
    request = (
        ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    )

    def run(calls: int) -> None:
        for _ in range(calls):
            request.infer(inputs, share_inputs=True, share_outputs=True)

    def output() -> np.ndarray:
        return request.get_output_tensor().data.reshape(batch, case.heads, -1, case.v_size).swapaxes(1, 2)

    return Runner(lambda calls: partial(run, calls), output)
