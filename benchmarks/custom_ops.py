"""Attention as custom ops in OpenVINO's GPU plugin, beside the plugin's own attention and the OCL device.

    python -m benchmarks.custom_ops
    python -m benchmarks.custom_ops --profile   # also each op's time, by the plugin's counters

In the plugin, the time is what one more layer adds to an infer request whose tensors are on the device.
"OCL" is the same SDPA model on that device, by its counters. "Kernels" is `pagedcl.PagedAttention` alone, on
f16 tensors, and does not write its cache. Every output is checked against float64.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import pagedcl
from benchmarks import attention_runners as runners
from benchmarks.attention import TOLERANCE
from benchmarks.attention_cases import Case, Data, decode, prefill
from benchmarks.attention_runners import Runner
from pagedcl.cl_kernels import Device
from pagedcl.cli.gpu_plugin import find_gpu
from pagedcl.custom_ops import PagedRequest
from pagedcl.custom_ops.target import plugin_reads_f16
from pagedcl.transformations.graph import new_input
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS, cache_inputs, paged_attention

CASES = [
    Case("prefill of 2,048", prefill(1, 2048), kv_heads=32),
    Case("prefill of 2,048, 192/128", prefill(1, 2048), 192, kv_heads=32),
    Case("8 decodes at 4,096, 8 KV heads", decode(8, 4096)),
    Case("8 decodes at 4,096, 32 KV heads", decode(8, 4096), kv_heads=32),
]
COLUMNS = ("Paged ops", "With an i8 cache", "SDPA ops", "The plugin's SDPA", "OCL", "Kernels")
TENSORS = ("query", "key", "value")
LAYERS = 5


def sdpa_model(arrays: list[np.ndarray], causal: bool, layers: int) -> ov.Model:
    inputs = [
        [
            new_input(f"{name}.{layer}", ov.Type(array.dtype), array.shape)
            for name, array in zip(TENSORS, arrays, strict=True)
        ]
        for layer in range(layers)
    ]
    nodes = [ops.scaled_dot_product_attention(*each, causal=causal) for each in inputs]
    return ov.Model(nodes, [port for each in inputs for port in each])


def paged_model(case: Case, dtype: np.dtype, tokens: int, layers: int) -> ov.Model:
    widths = case.heads * case.k_size, case.kv_heads * case.k_size, case.kv_heads * case.v_size
    sizes = {"num_heads": case.heads, "num_kv_heads": case.kv_heads}
    sizes |= {"k_head_size": case.k_size, "v_head_size": case.v_size}
    table = [new_input(name, ov.Type.i32, [-1]) for name in BLOCK_TABLE_INPUTS]
    inputs, nodes = list(table), []
    for layer in range(layers):
        own = [
            new_input(f"{name}.{layer}", ov.Type(dtype), [tokens, width])
            for name, width in zip(TENSORS, widths, strict=True)
        ]
        own += cache_inputs(layer)
        tensors = [each.output(0) for each in (*own, *table)]
        nodes.append(paged_attention(f"layer {layer}", tensors, None, None, scale=case.k_size**-0.5, **sizes))
        inputs += own
    return ov.Model(nodes, inputs)


@dataclass
class Plugin:
    """OpenVINO's GPU plugin, on the device that OCL uses."""

    core: Any
    name: str
    device: Device
    folder: Path

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float16 if plugin_reads_f16(self.device.caps) else np.float32)

    def convert(self, model: ov.Model, **options: Any) -> tuple[ov.Model, dict]:
        folder = tempfile.mkdtemp(dir=self.folder)
        return pagedcl.to_custom_gpu_ops(model, folder, precision="f16", device=self.device, **options)

    def upload(self, array: np.ndarray) -> Any:
        context = self.core.get_default_context(self.name)
        tensor = context.create_tensor(ov.Type(array.dtype), ov.Shape(array.shape), {})
        tensor.copy_from(ov.Tensor(np.ascontiguousarray(array)))
        return tensor

    def bind(self, model: ov.Model, config: dict, tensors: dict[str, Any]) -> tuple[Any, Runner]:
        """Every layer reads the same tensors, and has an output of its own."""
        for index, port in enumerate(model.outputs):
            port.set_names({f"out.{index}"})  # a remote tensor can be set only by name
        request = self.core.compile_model(model, self.name, config).create_infer_request()
        for port in model.inputs:
            request.set_tensor(port.any_name, tensors[port.any_name.split(".")[0]])
        poison = np.full(tuple(model.outputs[0].shape), np.nan, self.dtype)
        outputs = [self.upload(poison) for _ in model.outputs]
        for index, tensor in enumerate(outputs):
            request.set_tensor(f"out.{index}", tensor)

        def run(calls: int) -> None:
            for _ in range(calls):
                request.start_async()
                request.wait()

        def output() -> np.ndarray:
            copy = ov.Tensor(poison)
            outputs[-1].copy_to(copy)
            return copy.data.copy()

        return request, Runner(lambda calls: partial(run, calls), output)


class InPlugin:
    """One kind of attention in the plugin, in a model of one layer and in one of LAYERS."""

    def __init__(
        self,
        plugin: Plugin,
        build: Callable[[int], tuple[ov.Model, dict]],
        tensors: dict[str, Any],
        by_token: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.runners = [plugin.bind(*build(layers), tensors)[1] for layers in (1, LAYERS)]
        self._plugin, self._build, self._tensors, self._by_token = plugin, build, tensors, by_token

    def output(self) -> np.ndarray:
        return self._by_token(self.runners[1].output())

    def profile(self) -> dict[str, float]:
        model, config = self._build(1)
        request, runner = self._plugin.bind(model, config | {"PERF_COUNT": True}, self._tensors)
        runner.burst(100)()
        return _profiled(request)


def _profiled(request: Any) -> dict[str, float]:
    """The seconds of each type of node."""
    seconds: dict[str, float] = {}
    for entry in request.profiling_info:
        seconds[entry.node_type] = seconds.get(entry.node_type, 0) + entry.real_time.total_seconds()
    return {name: time for name, time in seconds.items() if time and name not in ("Parameter", "Result")}


def paged_ops(plugin: Plugin, data: Data, kv_precision: str | None = None) -> InPlugin:
    case, sequences = data.case, len(data.past)
    room = {"num_blocks": len(data.pages), "max_sequences": sequences, "kv_precision": kv_precision}

    def build(layers: int, tokens: int = len(data.query)) -> tuple[ov.Model, dict]:
        return plugin.convert(paged_model(case, plugin.dtype, tokens, layers), **room)

    def new_tokens(slots: np.ndarray) -> list[np.ndarray]:
        return [each[slots].reshape(len(slots), -1).astype(plugin.dtype) for each in (data.keys, data.values)]

    length = sum(case.lengths[0])
    filler = PagedRequest(*build(1, length), plugin.name, plugin.core)
    query = np.zeros((length, case.heads * case.k_size), plugin.dtype)
    for sequence in np.flatnonzero(data.past):
        table = [0], [0, length], data.pages, data.page_begins[sequence : sequence + 2]
        names = [*(f"{name}.0" for name in TENSORS), *BLOCK_TABLE_INPUTS]
        filler.infer(dict(zip(names, [query, *new_tokens(data.slots(sequence)), *table], strict=True)))

    slots = np.concatenate([data.slots(sequence)[past:] for sequence, past in enumerate(data.past)])
    arrays = [data.query.reshape(len(slots), -1).astype(plugin.dtype), *new_tokens(slots)]
    arrays += [data.past, data.token_begins, data.pages, data.page_begins]
    tensors = dict(zip((*TENSORS, *BLOCK_TABLE_INPUTS), map(plugin.upload, arrays), strict=True))
    return InPlugin(
        plugin, build, tensors | {name.split(".")[0]: each for name, each in filler.caches.items()}
    )


class Dense:
    """A case as SDPA. In decode, the query heads that share a KV head are that head's queries."""

    def __init__(self, data: Data, dtype: np.dtype) -> None:
        query, key, value = data.dense()
        self.causal = query.shape[2] > 1
        query = query if self.causal else query.reshape(*key.shape[:2], -1, key.shape[3])
        self.arrays = [np.ascontiguousarray(each, dtype) for each in (query, key, value)]

    def model(self, layers: int) -> ov.Model:
        return sdpa_model(self.arrays, self.causal, layers)

    def by_token(self, out: np.ndarray) -> np.ndarray:
        return out.swapaxes(1, 2) if self.causal else out


class Comparison:
    def __init__(self, plugin: Plugin, case: Case) -> None:
        self.data = data = Data(case)
        self.dense = dense = Dense(data, plugin.dtype)
        tensors = dict(zip(TENSORS, map(plugin.upload, dense.arrays), strict=True))
        own = {"INFERENCE_PRECISION_HINT": ov.Type(plugin.dtype).get_type_name()}
        self.in_plugin = {
            "Paged ops": paged_ops(plugin, data),
            "SDPA ops": InPlugin(plugin, lambda n: plugin.convert(dense.model(n)), tensors, dense.by_token),
            "The plugin's SDPA": InPlugin(plugin, lambda n: (dense.model(n), own), tensors, dense.by_token),
        }
        if not dense.causal:
            self.in_plugin["With an i8 cache"] = paged_ops(plugin, data, "i8")
        self.kernels = runners.paged(plugin.device, data)
        config = {"INFERENCE_PRECISION_HINT": "f16", "PERF_COUNT": True}
        self.on_ocl = (
            pagedcl.Core().compile_model(dense.model(1), plugin.device.id, config).create_infer_request()
        )

    def measure(self, rounds: int = 21) -> dict[str, float]:
        """The seconds of a layer, by column."""
        pairs = [runner for each in self.in_plugin.values() for runner in each.runners]
        kernels, *times = runners.time_together([self.kernels, *pairs], rounds)
        seconds = {
            name: (many - one) / (LAYERS - 1)
            for name, one, many in zip(self.in_plugin, times[::2], times[1::2], strict=True)
        }
        outputs = {name: each.output() for name, each in self.in_plugin.items()}
        profiles = []
        for _ in range(1 + rounds // 4):
            outputs["OCL"] = self.dense.by_token(self.on_ocl.infer(self.dense.arrays)[0])
            profiles.append(sum(_profiled(self.on_ocl).values()))
        for name, output in (outputs | {"Kernels": self.kernels.output()}).items():
            if not (error := self.data.error(output)) <= TOLERANCE["i8" if "i8" in name else None]:
                raise SystemExit(f"{self.data.case.name}: the output of {name} is off by {error:.2g}")
        return seconds | {"OCL": statistics.median(profiles), "Kernels": kernels}


def format_row(case: Case, seconds: dict[str, float]) -> str:
    cells = [f"{seconds[name] * 1e6:,.1f}" if name in seconds else "" for name in COLUMNS]
    if case.lengths[0][1] == 1:
        rate = f"{case.kv_bytes / seconds['Paged ops'] / 1e9:,.0f} GB/s"
    else:
        rate = f"{case.flops / seconds['Paged ops'] / 1e12:,.0f} TFLOP/s"
    return f"| {' | '.join([case.name, *cells, rate])} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--shrink", type=int, default=1, help="divide every length by this")
    parser.add_argument("--profile", action="store_true", help="also print each op's time")
    options = parser.parse_args(argv)

    device, core = pagedcl.get_device(options.device), ov.Core()
    cases = [case.shrunk(options.shrink) for case in CASES if options.only in case.name]
    if not cases:
        parser.error(f"no case has {options.only!r} in its name")
    if (name := find_gpu(core, device.caps.name)) is None:
        parser.error(f"OpenVINO's GPU plugin does not offer {device.caps.name}")
    print(f"{device.caps.name}, back end {device.backend.name}; microseconds a layer\n")
    print(f"| Case | {' | '.join(COLUMNS)} | The paged ops' rate |\n|{'---|' * (len(COLUMNS) + 2)}")
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            comparison = Comparison(Plugin(core, name, device, Path(folder)), case)
            print(format_row(case, comparison.measure()), flush=True)
            for column, each in comparison.in_plugin.items() if options.profile else ():
                times = ", ".join(f"{op} {time * 1e6:,.0f}" for op, time in each.profile().items())
                print(f"{case.name}, {column}: {times}", file=sys.stderr)


if __name__ == "__main__":
    main()
