"""Proves that a state is the recent past of a short causal convolution."""

from typing import Any

import numpy as np

from pagedcl.transformations.ops import CausalConv
from pagedcl.transformations.recurrent.recurrence import Experiment, Form

_IMPULSE = 2.0**80  # so large that the bias rounds away, and the weights come out exactly


def convolution_form(linear: Experiment, whole: Experiment, most_sequences: int) -> Form | None:
    """`whole` is `linear`, or goes on through the SiLU that follows it."""
    state, channels = linear.state, linear.leaves[0].width
    if len(state.shape) != 3 or linear.output.width != channels:
        return None
    first, second = (axis for axis in range(3) if axis != state.batch_axis)
    for time, channel in ((second, first), (first, second)):
        if state.shape[channel] != channels:
            continue
        history = state.shape[time]
        weight, bias = _response(linear, history)
        attributes = {"channels": channels, "taps": weight.shape[1], "history": history}
        activation = "" if whole is linear else "silu"
        form = Form(
            CausalConv,
            attributes | {"activation": activation},
            (0,),
            (state.batch_axis, time, channel),
            (weight, bias),
        )
        if all(seen.agrees_with(*seen.predicted(form, causal_conv)) for seen in whole.probes(most_sequences)):
            return form
    return None


def _response(linear: Experiment, history: int) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the bias, read from what one token does to those before and after it."""
    x = np.zeros((1, history + 2, linear.output.width))
    x[0, 1] = _IMPULSE
    output = linear.observe([x], np.zeros(linear.state.shape_for(1)), past=0).output[0].astype(np.float32)
    bias, by_distance = output[0], np.where(output[1:] == output[0], 0, output[1:] / np.float32(_IMPULSE))
    taps = 1 + max(np.flatnonzero(by_distance.any(axis=1)), default=0)
    return np.ascontiguousarray(by_distance[:taps][::-1].T), bias if bias.any() else bias[:0]


def causal_conv(
    attributes: dict[str, Any], state: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """CausalConv on [batch, new, channels]. Returns the output and the updated state."""
    joined, new = np.concatenate([state, x], axis=1), x.shape[1]
    output = np.zeros_like(x) + (bias if bias.size else 0)
    for start, tap in enumerate(weight.T, attributes["history"] - attributes["taps"] + 1):
        output += tap * joined[:, start : start + new]
    if attributes["activation"]:
        output *= (1 + np.tanh(output / 2)) / 2
    return output, joined[:, new:]
