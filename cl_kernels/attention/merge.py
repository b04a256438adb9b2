"""Combining two attention results over disjoint sets of keys."""

import math
from typing import Any

import numpy as np

from pagedcl.cl_kernels.arrays import (
    Array,
    as_array,
    checked_array,
    is_on_device,
    prepare_result,
    to_device,
)
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import float_type_name
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.errors import InputError


def merge_states(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, device: Device) -> tuple[Any, Any]:
    """The result and log-sum-exp over the keys of both, from what `return_lse=True` gave for each."""
    like, out_a, lse_a = out_a, as_array(out_a, "out_a"), as_array(lse_a, "lse_a")
    dtype, shape, lse_shape = float_type_name(out_a.dtype, "the type of out_a"), out_a.shape, lse_a.shape
    inputs: dict[str, Any] = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    for name, given in inputs.items():
        expected = (dtype, shape) if name.startswith("out") else ("f32", lse_shape)
        array = inputs[name] = checked_array(device, given, name, *expected)
        if is_on_device(array) and (array.offset or not array.flags.c_contiguous):
            raise InputError(f"{name} must be a whole, contiguous array on the device")
    # Either [..., size] beside [...], or [tokens, heads * size] beside [tokens, heads].
    heads_are_flat = bool(shape) and shape[:-1] == lse_shape[:-1] and len(shape) == len(lse_shape)
    if shape[:-1] != lse_shape and not (heads_are_flat and lse_shape[-1] and shape[-1] % lse_shape[-1] == 0):
        raise InputError(f"results of shape {shape} do not go with log-sum-exps of shape {lse_shape}")

    out, collect = prepare_result(device, None, dtype, shape, like)
    lse, collect_lse = prepare_result(device, None, "f32", lse_shape, like)
    if out_a.size:
        rows = math.prod(lse_shape)
        program = device.build(
            "attention/merge_states.cl", defines={"ELEMENT": dtype, **PieceFormat(dtype, dtype).defines()}
        )
        arguments = [*(to_device(device, array).buffer for array in inputs.values()), out.buffer, lse.buffer]
        launch = Launch(program, "merge_states", [*arguments, np.int32(out_a.size // rows)], (out_a.size,))
        replay(device.queue, [launch])
    return collect(), collect_lse()
