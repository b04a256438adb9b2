"""A linear layer on the device, with what is fused around it: a norm before, a gate or residual after."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.watchdog import rows_per_launch
from pagedcl.cl_kernels.launch import Argument, Launch, Rows, replay
from pagedcl.cl_kernels.linear.hopper import launches as hopper_launches
from pagedcl.cl_kernels.linear.intel import launches as strip_launches
from pagedcl.cl_kernels.linear.intel import programs as strip_programs
from pagedcl.cl_kernels.linear.intel.tiling import DEPTH_MULTIPLE
from pagedcl.cl_kernels.linear.programs import (
    ClampedGate,
    Variant,
    codes_gemv_source,
    column_norms_source,
    gemm_source,
    gemv_source,
    prepare_source,
)
from pagedcl.cl_kernels.linear.scaling import factor_for
from pagedcl.cl_kernels.linear.tiling import (
    LinearProblem,
    choose_codes_gemv,
    choose_gemm,
    choose_gemv,
    most_gemv_rows,
)
from pagedcl.cl_kernels.linear.weights import PackedWeights, pack_slabs
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.errors import InputError
from pagedcl.weight import Weight

GATES = ("silu", "gelu", "gelu_tanh", "relu")
_PREPARE_WORK_GROUP = 256
_SIZES = struct.Struct("6q6i3f4x")  # layer.cl's Sizes


class Tensors(NamedTuple):
    """What one launch reads and writes, beside the weights."""

    rows: int
    x: Rows
    out: Rows
    residual: Rows | None = None
    x_factor: float = 1
    out_factor: float = 1
    scaled_rows: bool = False
    row_factors: cl.Buffer | None = None
    first_row: int = 0
    x_is_prepared: bool = False

    def part(self, row: int, rows: int, column: int) -> "Tensors":
        """Up to `rows` rows from `row` on, with the outputs from `column` on."""
        return self._replace(
            rows=min(rows, self.rows - row),
            x=_from(self.x, row, 0),
            out=_from(self.out, row, column),
            residual=self.residual and _from(self.residual, row, column),
            first_row=row,
        )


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
        gate: str | ClampedGate | None = None,
    ) -> None:
        if not isinstance(gate, ClampedGate | None) and gate not in GATES:
            raise InputError(f"gate must be one of {', '.join(GATES)}, not {gate!r}")
        self._device = device
        self._gate = gate
        slabs = pack_slabs(device, matrices, dtype, gate is not None)
        self._format = slabs[0].format
        self.decompressed = not self._format.quantised and any(each.code_type for each in matrices)
        self.inputs = slabs[0].inputs
        self.outputs = sum(slab.outputs for slab in slabs)
        self.nbytes = sum(slab.nbytes for slab in slabs)
        self.slabs = slabs
        self._most_gemv_rows = most_gemv_rows(device.backend.for_operand(self._format.operand), self._format)
        self._in_strips = bool(slabs[0].strip_lanes)
        self.prepared_stride = round_up(self.inputs, DEPTH_MULTIPLE if self._in_strips else 8)
        self._bias = (
            None if bias is None else _vector(bias, sum(slab.stacked for slab in slabs), "bias").copy()
        )
        self._biases = {
            slab: None if self._bias is None else device.upload(slab.arrange(self._bias[np.r_[slab.rows]]))
            for slab in slabs
        }
        self._norm, self._norm_factor, self._epsilon = None, 1.0, 0.0
        if norm is not None:
            weight, self._epsilon = _vector(norm[0], self.inputs, "the norm"), norm[1]
            self._norm_factor = factor_for(float(np.abs(weight).max()) * math.sqrt(self.inputs))
            self._norm = device.upload(np.pad(weight / self._norm_factor, (0, -self.inputs % 8)))

    def output_bounds(self) -> np.ndarray | None:
        """For each output, a magnitude that no x makes it exceed, apart from a residual. It takes a norm.

        A normalised row is at most sqrt(inputs) long, and no activation is larger than its argument.
        """
        if self._norm is None or self._format.operand != "f16" or isinstance(self._gate, ClampedGate):
            return None
        bounds = np.empty(sum(slab.stacked for slab in self.slabs))
        for slab in self.slabs:
            bounds[np.r_[slab.rows]] = self._column_norms(slab) * math.sqrt(self.inputs)
        if self._bias is not None:
            bounds += np.abs(self._bias)
        return bounds.reshape(-1, self.outputs).prod(axis=0)

    def scratch_bytes(self, rows: int) -> int:
        if rows <= self._most_gemv_rows:
            return 0
        prepared_rows = round_up(rows, 8) if self._in_strips else rows
        return _row_factor_bytes(rows) + prepared_rows * self.prepared_stride * self._format.operand_bytes

    def bind(
        self,
        rows: int,
        x: Rows,
        out: Rows,
        scratch: cl.Buffer | None,
        residual: Rows | None = None,
        x_factor: float = 1,
        out_factor: float = 1,
    ) -> list[Launch]:
        """Each tensor may be of any float type. `out` must not overlap `x`.

        `out` gets the results divided by `out_factor`. Without a norm, `x` may be stored likewise.
        """
        if not rows:
            return []
        launches, operand = [], self._format.operand
        scaled_rows = operand == "f16" and x.dtype != "f16" and self._norm is None
        tensors = Tensors(
            rows, x, out, residual, x_factor, out_factor, scaled_rows, scratch if scaled_rows else None
        )
        if rows > self._most_gemv_rows and (self._norm or x.dtype != operand or not self._gemm_can_read(x)):
            offset = _row_factor_bytes(rows) // self._format.operand_bytes
            prepared = Rows(scratch, operand, self.prepared_stride, offset)
            launches.append(self._bind_prepare(tensors._replace(out=prepared, residual=None)))
            tensors = tensors._replace(x=prepared, x_is_prepared=True)
        bind = self._bind_gemv if rows <= self._most_gemv_rows else self._bind_gemm
        for slab in self.slabs:
            most = rows_per_launch(self._device, operand, 2 * slab.inputs * slab.stacked)
            launches += [
                bind(slab, tensors.part(row, most, slab.first_output)) for row in range(0, rows, most)
            ]
        return launches

    def _gemm_can_read(self, x: Rows) -> bool:
        if self._in_strips:
            return strip_launches.allows_2d_reads(self._device, x, self.inputs)
        return x.stride > 0 and not (self.inputs | x.offset | x.stride) % 8

    def _bind_prepare(self, tensors: Tensors) -> Launch:
        variant, arguments = self.describe(self.slabs[0], tensors)
        if self._in_strips:
            return strip_launches.prepare(self._device, variant, arguments, tensors.rows)
        caps = self._device.caps
        work_group = 1 if caps.is_cpu else min(_PREPARE_WORK_GROUP, caps.max_work_group)
        program = self._device.compile(prepare_source(self._device, variant, work_group))
        return Launch(program, "prepare_rows", arguments, (tensors.rows * work_group,), (work_group,))

    def _bind_gemv(self, slab: PackedWeights, tensors: Tensors) -> Launch:
        device, problem = self._device, self.problem(slab, tensors.rows)
        variant, arguments = self.describe(slab, tensors)
        if self._in_strips:
            return strip_launches.gemv(device, problem, variant, arguments, slab.columns)
        for_codes = choose_codes_gemv(device.backend.for_operand(slab.format.operand), problem)
        built_in = for_codes or choose_gemv(device.caps, slab.format, tensors.rows, 2 if self._gate else 1)
        tiling = device.tuning.choose(problem, built_in)
        if for_codes:
            source, work_groups = codes_gemv_source(device, variant, tiling, slab.width), slab.columns // 16
        else:
            source, work_groups = gemv_source(device, variant, tiling), ceil_div(slab.outputs, 8)
        program, work_group = device.compile(source), tiling.work_group
        return Launch(program, "gemv", arguments, (work_groups * work_group,), (work_group,))

    def _bind_gemm(self, slab: PackedWeights, tensors: Tensors) -> Launch:
        device, rows, problem = self._device, tensors.rows, self.problem(slab, tensors.rows)
        variant, arguments = self.describe(slab, tensors)
        if self._in_strips:
            x_by_2d = not tensors.x_is_prepared
            return strip_launches.gemm(device, problem, variant, arguments, slab.columns, x_by_2d)
        backend = device.backend.for_operand(slab.format.operand)
        if backend.warpgroups:
            return hopper_launches.gemm(device, problem, variant, arguments)
        built_in = choose_gemm(device.caps, backend, slab.format, rows, slab.columns)
        tiling = device.tuning.choose(problem, built_in)
        work_groups = ceil_div(rows, tiling.rows) * ceil_div(slab.columns, tiling.columns)
        program = device.compile(gemm_source(device, variant, tiling))
        work_group = tiling.subgroups * backend.lanes
        return Launch(program, "gemm", arguments, (work_groups * work_group,), (work_group,))

    def _column_norms(self, slab: PackedWeights) -> np.ndarray:
        """The length of each stacked output's weights times the norm's."""
        device = self._device
        norms = Rows(device.allocate(4 * slab.columns), "f32", slab.columns)
        source = strip_programs.column_norms_source if self._in_strips else column_norms_source
        program = device.compile(source(device, slab.format, slab.group_size))
        _, arguments = self.describe(slab, Tensors(1, norms, norms))
        replay(device.queue, [Launch(program, "column_norms", arguments, (slab.columns,), (16,))])
        stored = device.download(norms.buffer, (slab.columns,), np.float32)[slab.packed_columns]
        return stored.astype(np.float64) * slab.factors * self._norm_factor

    def problem(self, slab: PackedWeights, rows: int) -> LinearProblem:
        return LinearProblem(slab.format, slab.group_size, slab.inputs, slab.stacked, bool(self._gate), rows)

    def describe(self, slab: PackedWeights, tensors: Tensors) -> tuple[Variant, list[Argument]]:
        """What a kernel is compiled for, and layer.cl's LAYER_PARAMETERS."""
        rows, x, out, residual, x_factor, out_factor, scaled_rows, row_factors, first_row, _ = tensors
        added = residual or out
        places = (x.offset, x.stride, out.offset, out.stride, added.offset, added.stride)
        aligned = not any(extent % 8 for extent in (*places, slab.inputs, slab.outputs))
        variant = Variant(
            slab.format,
            slab.group_size,
            x=x.dtype,
            out=out.dtype,
            residual=added.dtype,
            aligned=aligned,
            norm=self._norm is not None,
            gate=self._gate,
            scaled_rows=scaled_rows,
            scaled_columns=slab.column_factors is not None,
        )
        counts = (rows, slab.inputs, slab.outputs, slab.columns, slab.width, first_row)
        factor = slab.shared_factor * self._norm_factor * x_factor
        sizes = _SIZES.pack(*places, *counts, self._epsilon, factor, 1 / out_factor)
        weights = (slab.pieces, slab.scales, self._biases[slab], self._norm, slab.column_factors)
        return variant, [x.buffer, *weights, row_factors, residual and residual.buffer, out.buffer, sizes]


def _row_factor_bytes(rows: int) -> int:
    """They come first in the scratch buffer. The prepared rows follow, at the start of a cache line."""
    return round_up(4 * rows, 128)


def _from(rows: Rows, row: int, column: int) -> Rows:
    return replace(rows, offset=rows.offset + row * rows.stride + column) if row or column else rows


def _vector(values: np.ndarray, size: int, name: str) -> np.ndarray:
    if np.size(values) not in (1, size):
        raise InputError(f"{name} must have {size} values, not {np.size(values)}")
    return np.broadcast_to(np.asarray(values, np.float32).reshape(-1), (size,))
