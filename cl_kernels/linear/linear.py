"""A linear layer on the device, with what is fused around it: a norm before, a gate or residual after."""

import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.watchdog import rows_per_launch
from pagedcl.cl_kernels.launch import Argument, Launch, Rows
from pagedcl.cl_kernels.linear.programs import (
    Variant,
    codes_gemv_source,
    gemm_source,
    gemv_source,
    prepare_source,
)
from pagedcl.cl_kernels.linear.tiling import (
    MAX_GEMV_ROWS,
    LinearProblem,
    choose_codes_gemv,
    choose_gemm,
    choose_gemv,
)
from pagedcl.cl_kernels.linear.weights import PackedWeights, pack_slabs
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.errors import InputError
from pagedcl.weight import Weight

GATES = ("silu", "gelu", "gelu_tanh", "relu")
_SIZES = struct.Struct("6q5if")  # layer.cl's Sizes


class Linear:
    """out = gate(norm(x) . matrices^T + bias) + residual. The weights are packed and uploaded once.

    `norm` is RMSNorm's weight and epsilon. With a `gate`, the stacked outputs are two halves, and the
    result is gate(first half) * second half. `dtype` is the type that GEMM multiplies in.
    """

    def __init__(
        self,
        device: Device,
        matrices: Sequence[Weight],
        dtype: str,
        bias: np.ndarray | None = None,
        norm: tuple[np.ndarray, float] | None = None,
        gate: str | None = None,
    ) -> None:
        if gate is not None and gate not in GATES:
            raise InputError(f"gate must be one of {', '.join(GATES)}, not {gate!r}")
        self._device = device
        self._gate = gate
        slabs = pack_slabs(device, matrices, dtype, gate is not None)
        self._format = slabs[0].format
        self.inputs = slabs[0].inputs
        self.outputs = sum(slab.outputs for slab in slabs)
        self.nbytes = sum(slab.nbytes for slab in slabs)
        self._biases: dict[PackedWeights, cl.Buffer | None] = dict.fromkeys(slabs)
        if bias is not None:
            bias = _vector(bias, sum(slab.stacked for slab in slabs), "bias")
            for slab in slabs:
                self._biases[slab] = device.upload(slab.arrange(np.concatenate([bias[r] for r in slab.rows])))
        self._slabs = slabs
        self._norm, self._epsilon = None, 0.0
        if norm is not None:
            self._norm = device.upload(
                np.pad(_vector(norm[0], self.inputs, "the norm"), (0, -self.inputs % 8))
            )
            self._epsilon = norm[1]

    def scratch_bytes(self, rows: int) -> int:
        if rows <= MAX_GEMV_ROWS:
            return 0
        return rows * round_up(self.inputs, 8) * self._format.operand_bytes

    def bind(
        self, rows: int, x: Rows, out: Rows, scratch: cl.Buffer | None, residual: Rows | None = None
    ) -> list[Launch]:
        """Each tensor may be of any float type. `out` must not overlap `x`."""
        if not rows:
            return []
        launches, operand = [], self._format.operand
        if rows > MAX_GEMV_ROWS and (
            self._norm or x.dtype != operand or (self.inputs | x.offset | x.stride) % 8
        ):
            prepared = Rows(scratch, operand, round_up(self.inputs, 8))
            launches.append(self._bind_prepare(rows, x, prepared))
            x = prepared
        for slab in self._slabs:
            step = rows_per_launch(self._device, operand, 2 * slab.inputs * slab.stacked)
            for row in range(0, rows, step):
                added = residual and _from(residual, row, slab.first_output)
                places = (_from(x, row, 0), _from(out, row, slab.first_output), added)
                bind = self._bind_gemv if rows <= MAX_GEMV_ROWS else self._bind_gemm
                launches.append(bind(slab, min(step, rows - row), *places))
        return launches

    def _bind_prepare(self, rows: int, x: Rows, prepared: Rows) -> Launch:
        caps = self._device.caps
        work_group = 1 if caps.is_cpu else min(128, caps.max_work_group)
        variant, arguments = self._describe(self._slabs[0], rows, x, prepared, None)
        program = self._device.compile(prepare_source(self._device, variant, work_group))
        return Launch(program, "prepare_rows", arguments, (rows * work_group,), (work_group,))

    def _bind_gemv(self, slab: PackedWeights, rows: int, x: Rows, out: Rows, residual: Rows | None) -> Launch:
        device, problem = self._device, self._problem(slab, rows)
        for_codes = choose_codes_gemv(device.backend.for_operand(slab.format.operand), problem)
        built_in = for_codes or choose_gemv(device.caps, slab.format, rows, 2 if self._gate else 1)
        tiling = device.tuning.choose(problem, built_in)
        variant, arguments = self._describe(slab, rows, x, out, residual)
        if for_codes:
            source, work_groups = codes_gemv_source(device, variant, tiling, slab.width), slab.columns // 16
        else:
            source, work_groups = gemv_source(device, variant, tiling), ceil_div(slab.outputs, 8)
        program, work_group = device.compile(source), tiling.work_group
        return Launch(program, "gemv", arguments, (work_groups * work_group,), (work_group,))

    def _bind_gemm(self, slab: PackedWeights, rows: int, x: Rows, out: Rows, residual: Rows | None) -> Launch:
        device = self._device
        backend = device.backend.for_operand(slab.format.operand)
        built_in = choose_gemm(device.caps, backend, slab.format, rows, slab.columns)
        tiling = device.tuning.choose(self._problem(slab, rows), built_in)
        work_groups = ceil_div(rows, tiling.rows) * ceil_div(slab.columns, tiling.columns)
        if tiling.asynchronous:
            work_groups = min(work_groups, device.caps.cores)
        variant, arguments = self._describe(slab, rows, x, out, residual)
        program = device.compile(gemm_source(device, variant, tiling))
        work_group = tiling.subgroups * backend.lanes
        return Launch(program, "gemm", arguments, (work_groups * work_group,), (work_group,))

    def _problem(self, slab: PackedWeights, rows: int) -> LinearProblem:
        return LinearProblem(slab.format, slab.group_size, slab.inputs, slab.stacked, bool(self._gate), rows)

    def _describe(
        self, slab: PackedWeights, rows: int, x: Rows, out: Rows, residual: Rows | None
    ) -> tuple[Variant, list[Argument]]:
        """What a kernel is compiled for, and layer.cl's LAYER_PARAMETERS."""
        added = residual or out
        places = (x.offset, x.stride, out.offset, out.stride, added.offset, added.stride)
        aligned = not any(extent % 8 for extent in (*places, slab.inputs, slab.outputs))
        types = (x.dtype, out.dtype, added.dtype)
        variant = Variant(slab.format, slab.group_size, *types, aligned, self._norm is not None, self._gate)
        sizes = _SIZES.pack(*places, rows, slab.inputs, slab.outputs, slab.columns, slab.width, self._epsilon)
        weights = (slab.pieces, slab.scales, self._biases[slab], self._norm)
        return variant, [x.buffer, *weights, residual.buffer if residual else None, out.buffer, sizes]


def _from(rows: Rows, row: int, column: int) -> Rows:
    return replace(rows, offset=rows.offset + row * rows.stride + column) if row or column else rows


def _vector(values: np.ndarray, size: int, name: str) -> np.ndarray:
    if np.size(values) not in (1, size):
        raise InputError(f"{name} must have {size} values, not {np.size(values)}")
    return np.broadcast_to(np.asarray(values, np.float32).reshape(-1), (size,))
