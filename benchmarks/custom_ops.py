"""Attention as custom ops in OpenVINO's GPU plugin, beside the plugin's own attention and the OCL device.

    python -m benchmarks.custom_ops

Each is a model of one layer, timed by its profile: the device's time in all nodes, without the host's. The
block table's check is left out, since a step has one for all layers. "Kernels" is `pagedcl.PagedAttention`
on f16 tensors, without writing its cache, as in benchmarks.attention. Outputs are checked against float64.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import pagedcl
from benchmarks import attention_runners as runners
from benchmarks.attention import TOLERANCE
from benchmarks.attention_cases import Case, Data, decode, prefill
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
NOT_THE_LAYERS = ("Parameter", "Result", "PagedclCheckTable")


@dataclass
class Profiled:
    """An infer request that counts its nodes' times."""

    request: Any
    run: Callable[[], None]
    output: Callable[[], np.ndarray]  # [tokens, heads, size]

    def seconds(self) -> Counter:
        """Of each type of node, in a run."""
        self.run()
        seconds: Counter = Counter()
        for entry in self.request.profiling_info:
            seconds[entry.node_type] += entry.real_time.total_seconds()
        return +seconds


@dataclass
class Plugin:
    """OpenVINO's GPU plugin, on the device that OCL uses."""

    core: ov.Core
    name: str
    device: Device
    folder: Path

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float16 if plugin_reads_f16(self.device.caps) else np.float32)

    def convert(self, model: ov.Model, **options: Any) -> tuple[ov.Model, dict]:
        folder = tempfile.mkdtemp(dir=self.folder)
        return pagedcl.to_custom_gpu_ops(model, folder, precision="f16", device=self.device, **options)

    def upload(self, array: np.ndarray) -> ov.RemoteTensor:
        context = self.core.get_default_context(self.name)
        tensor = context.create_tensor(ov.Type(array.dtype), ov.Shape(array.shape), {})
        tensor.copy_from(ov.Tensor(np.ascontiguousarray(array)))
        return tensor

    def profile(
        self, model: ov.Model, config: dict, tensors: dict, by_token: Callable = np.asarray
    ) -> Profiled:
        """All tensors are on the device."""
        model.output().set_names({"out"})  # a remote tensor can be set only by name
        request = self.core.compile_model(
            model, self.name, config | {"PERF_COUNT": True}
        ).create_infer_request()
        on_host = ov.Tensor(np.full(tuple(model.output().shape), np.nan, self.dtype))
        out = self.upload(on_host.data)
        for name, tensor in (tensors | {"out": out}).items():
            request.set_tensor(name, tensor)

        def run() -> None:
            for _ in range(5):
                request.start_async()
                request.wait()

        def output() -> np.ndarray:
            out.copy_to(on_host)
            return by_token(on_host.data)

        return Profiled(request, run, output)


def paged_model(case: Case, dtype: np.dtype, tokens: int) -> ov.Model:
    widths = case.heads * case.k_size, case.kv_heads * case.k_size, case.kv_heads * case.v_size
    inputs = [
        new_input(name, ov.Type(dtype), [tokens, width]) for name, width in zip(TENSORS, widths, strict=True)
    ]
    inputs += [*cache_inputs(0), *(new_input(name, ov.Type.i32, [-1]) for name in BLOCK_TABLE_INPUTS)]
    node = paged_attention(
        "layer", [each.output(0) for each in inputs], None, None, scale=case.k_size**-0.5,
        num_heads=case.heads, num_kv_heads=case.kv_heads, k_head_size=case.k_size, v_head_size=case.v_size,
    )  # fmt: skip
    return ov.Model([node], inputs)


def paged_ops(plugin: Plugin, data: Data, kv_precision: str | None = None) -> Profiled:
    case, names = data.case, (*TENSORS, *BLOCK_TABLE_INPUTS)
    room = {"num_blocks": len(data.pages), "max_sequences": len(data.past), "kv_precision": kv_precision}

    def keys_and_values(slots: np.ndarray) -> list[np.ndarray]:
        return [each[slots].reshape(len(slots), -1).astype(plugin.dtype) for each in (data.keys, data.values)]

    length = sum(case.lengths[0])
    filler = PagedRequest(
        *plugin.convert(paged_model(case, plugin.dtype, length), **room), plugin.name, plugin.core
    )
    query = np.zeros((length, case.heads * case.k_size), plugin.dtype)
    for sequence in np.flatnonzero(data.past):
        table = [0], [0, length], data.pages, data.page_begins[sequence : sequence + 2]
        filler.infer(dict(zip(names, [query, *keys_and_values(data.slots(sequence)), *table], strict=True)))

    slots = np.concatenate([data.slots(sequence)[past:] for sequence, past in enumerate(data.past)])
    arrays = [data.query.reshape(len(slots), -1).astype(plugin.dtype), *keys_and_values(slots)]
    arrays += [data.past, data.token_begins, data.pages, data.page_begins]
    tensors = dict(zip(names, map(plugin.upload, arrays), strict=True)) | filler.caches
    return plugin.profile(*plugin.convert(paged_model(case, plugin.dtype, len(slots)), **room), tensors)


def sdpa_three_ways(plugin: Plugin, data: Data) -> dict[str, Profiled]:
    """In decode, the query heads that share a KV head are that head's queries."""
    query, key, value = data.dense()
    causal = query.shape[2] > 1
    query = query if causal else query.reshape(*key.shape[:2], -1, key.shape[3])
    arrays = {
        name: np.ascontiguousarray(each, plugin.dtype)
        for name, each in zip(TENSORS, (query, key, value), strict=True)
    }
    inputs = [new_input(name, ov.Type(plugin.dtype), array.shape) for name, array in arrays.items()]
    model = ov.Model([ops.scaled_dot_product_attention(*inputs, causal=causal)], inputs)

    def by_token(out: np.ndarray) -> np.ndarray:
        return out.swapaxes(1, 2) if causal else out

    config = {"INFERENCE_PRECISION_HINT": "f16", "PERF_COUNT": True}
    on_ocl = pagedcl.Core().compile_model(model, plugin.device.id, config).create_infer_request()
    tensors = {name: plugin.upload(array) for name, array in arrays.items()}
    own = {"INFERENCE_PRECISION_HINT": ov.Type(plugin.dtype).get_type_name()}
    return {
        "SDPA ops": plugin.profile(*plugin.convert(model), tensors, by_token),
        "The plugin's SDPA": plugin.profile(model.clone(), own, tensors, by_token),
        "OCL": Profiled(on_ocl, lambda: on_ocl.infer(arrays), lambda: by_token(on_ocl.infer(arrays)[0])),
    }


class Comparison:
    def __init__(self, plugin: Plugin, case: Case) -> None:
        self.data = data = Data(case)
        self.profiled = {"Paged ops": paged_ops(plugin, data), **sdpa_three_ways(plugin, data)}
        if case.lengths[0][1] == 1:
            self.profiled["With an i8 cache"] = paged_ops(plugin, data, "i8")
        self.kernels = runners.paged(plugin.device, data)

    def measure(self, rounds: int = 7) -> dict[str, dict[str, float]]:
        """By column, the median seconds of each type of node. The columns take turns."""
        runs = [{name: each.seconds() for name, each in self.profiled.items()} for _ in range(rounds)]
        seconds = {
            name: {node: statistics.median(run[name][node] for run in runs) for node in nodes}
            for name, nodes in runs[-1].items()
        }
        seconds["Kernels"] = {"paged_attention": runners.time_together([self.kernels])[0]}
        for name, each in {**self.profiled, "Kernels": self.kernels}.items():
            if not (error := self.data.error(each.output())) <= TOLERANCE["i8" if "i8" in name else None]:
                raise SystemExit(f"{self.data.case.name}: the output of {name} is off by {error:.2g}")
        return seconds


def format_row(case: Case, seconds: dict[str, dict[str, float]]) -> str:
    totals = {
        name: sum(time for node, time in nodes.items() if node not in NOT_THE_LAYERS)
        for name, nodes in seconds.items()
    }
    cells = [f"{totals[name] * 1e6:,.0f}" if name in totals else "" for name in COLUMNS]
    if case.lengths[0][1] == 1:
        rate = f"{case.kv_bytes / totals['Paged ops'] / 1e9:,.0f} GB/s"
    else:
        rate = f"{case.flops / totals['Paged ops'] / 1e12:,.0f} TFLOP/s"
    return f"| {' | '.join([case.name, *cells, rate])} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--shrink", type=int, default=1, help="divide every length by this")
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
            seconds = Comparison(Plugin(core, name, device, Path(folder)), case).measure()
            print(format_row(case, seconds), flush=True)
            each_op = ", ".join(f"{node} {time * 1e6:,.0f}" for node, time in seconds["Paged ops"].items())
            print(f"{case.name}: {each_op}", file=sys.stderr)


if __name__ == "__main__":
    main()
