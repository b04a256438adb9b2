"""OpenVINO's own GPU plugin on the same model and device, for `pagedcl bench` to compare with."""

import statistics
import time
from collections.abc import Iterator

import numpy as np
import openvino as ov

from pagedcl.cli.terminal import prefill_line
from pagedcl.loading import load_model

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


def compare(
    model: str,
    device_name: str,
    precision: str | None,
    tokens: int,
    new_tokens: int,
    batch: int,
    repeats: int,
) -> Iterator[str]:
    """The lines to print. Where the plugin does not work, they say why."""
    core = ov.Core()
    try:
        device = find_gpu(core, device_name)
        if device is None:
            yield "OpenVINO's GPU plugin does not offer this device, so there is nothing to compare with"
            return
        source = load_model(model)
        config = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
        request = core.compile_model(source.graph, device, config).create_infer_request()
        if not {port.any_name for port in request.model_inputs} <= _INPUTS:
            yield "OpenVINO's GPU plugin is compared on stateful models only"
            return
        yield f"OpenVINO's {device} plugin, by plain infer requests (which give every token's logits):"
        seconds = statistics.median([_run(request, 1, tokens, 0)[0] for _ in range(repeats + 1)][1:])
        yield prefill_line(tokens, seconds)
        seconds = statistics.median(
            [_run(request, batch, tokens, new_tokens)[1] for _ in range(repeats + 1)][1:]
        )
        yield f"decode   {batch * new_tokens / seconds:,.1f} tokens/s"
    except RuntimeError as error:
        yield f"OpenVINO's GPU plugin failed on this model: {' '.join(str(error).split())[-200:]}"


def find_gpu(core: ov.Core, device_name: str) -> str | None:
    gpus = (each for each in core.available_devices if each.startswith("GPU"))
    return next((each for each in gpus if device_name in core.get_property(each, "FULL_DEVICE_NAME")), None)


def _run(request: ov.InferRequest, batch: int, tokens: int, new_tokens: int) -> tuple[float, float]:
    """The seconds for a prompt, and for greedy decoding after it."""
    request.reset_state()
    ids, length, times = np.ones((batch, tokens), np.int64), 0, [time.perf_counter()]
    for _ in range(new_tokens + 1):
        length += ids.shape[1]
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones((batch, length), np.int64),
            "position_ids": np.tile(np.arange(length - ids.shape[1], length), (batch, 1)),
            "beam_idx": np.arange(batch, dtype=np.int32),
        }
        given = {port.any_name: inputs[port.any_name] for port in request.model_inputs}
        ids = request.infer(given, share_outputs=True)[0][:, -1:].argmax(axis=-1)
        times.append(time.perf_counter())
    return times[1] - times[0], times[-1] - times[1]
