"""One product of all the experts: a tall linear layer (stack.cl), of which each launch picks its columns."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.experts import tiling as tilings
from pagedcl.cl_kernels.experts.choices import Choices
from pagedcl.cl_kernels.experts.mixed import in_one_format
from pagedcl.cl_kernels.experts.tiling import ExpertsProblem
from pagedcl.cl_kernels.launch import Argument, Launch, Rows
from pagedcl.cl_kernels.linear import Linear, programs
from pagedcl.cl_kernels.linear.hopper import launches as hopper_launches
from pagedcl.cl_kernels.linear.hopper import tiling as hopper
from pagedcl.cl_kernels.linear.hopper.tiling import HopperTiling
from pagedcl.cl_kernels.linear.intel import programs as strip_programs
from pagedcl.cl_kernels.linear.intel.tiling import DEPTH_MULTIPLE, STRIP, StripTiling, choose_strips
from pagedcl.cl_kernels.linear.linear import Tensors
from pagedcl.cl_kernels.linear.programs import ClampedGate, Variant
from pagedcl.cl_kernels.linear.tiling import GemmTiling, choose_codes_gemv, choose_gemv
from pagedcl.cl_kernels.linear.weights import PackedWeights
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.errors import InputError
from pagedcl.weight import Weight

_STACK = struct.Struct("2i")  # stack.cl's
_GEMM_FILES = {GemmTiling: "gemm", HopperTiling: "hopper_gemm", StripTiling: "strip_gemm"}


class Matrices(NamedTuple):
    """One matrix of each expert."""

    weights: Sequence[Weight]
    bias: np.ndarray | None  # [experts, outputs]


class GroupedGemm(NamedTuple):
    tiling: GemmTiling | HopperTiling | StripTiling
    block_rows: int
    block_columns: int


class Product:
    """With a gate, `halves` are its argument and what it multiplies. Results are f32, in rows of `stride`."""

    def __init__(
        self,
        device: Device,
        halves: Sequence[Matrices],
        dtype: str,
        norm: tuple[np.ndarray, float] | None = None,
        gate: str | ClampedGate | None = None,
    ) -> None:
        self._device, self._bands, self._has_norm = device, len(halves), norm is not None
        self.experts = len(halves[0].weights)
        self.outputs, self.inputs = halves[0].weights[0].shape
        self.stride = round_up(self.outputs, STRIP)  # so that each expert starts a strip, and a band
        padding = np.zeros(self.stride - self.outputs, int)
        stack = []
        for weight in in_one_format([each for half in halves for each in half.weights]):
            stack += [weight, weight.select(padding)] if padding.size else [weight]
        biased = any(half.bias is not None for half in halves)
        bias = np.stack([self._padded(half.bias) for half in halves]) if biased else None
        self._layer = Linear(device, stack, dtype, bias, norm, gate)
        self.slabs, self.nbytes = self._layer.slabs, self._layer.nbytes
        self.format, self.decompressed = self.slabs[0].format, self._layer.decompressed
        self.prepared_stride = self._layer.prepared_stride
        self.operations = 2 * self.inputs * self.stride * self._bands  # for one pair

    def bind_gemv(
        self, choices: Choices, x: Rows, x_by_pair: bool, out: Rows, combine: Sequence[Argument] = ()
    ) -> list[Launch]:
        """`combine` has the further arguments of gemv_combine.cl, to run that."""
        name, launches = "gemv_combine" if combine else "gemv", []
        for slab in self.slabs:
            variant, arguments = self._describe(slab, self._tensors(x, out), name)
            program, work_group, columns = self._gemv_program(slab, variant, choices.top_k)
            arguments += [self._stack(slab), np.int32(x_by_pair), *choices.arguments(), *combine]
            grid = (self.stride * self._bands // columns * work_group, choices.top_k, choices.tokens)
            launches.append(Launch(program, f"experts_{name}", arguments, grid, (work_group, 1, 1)))
        return launches

    def choose_gemm(self, choices: Choices) -> GroupedGemm:
        device, rows = self._device, tilings.likely_rows(choices.pairs, self.experts)
        problem = self._problem(rows, choices.top_k, choices.tokens)
        if self.slabs[0].strip_lanes:
            strips = device.tuning.choose(problem, tilings.choose_grouped_strips(device, problem))
            block_rows = strips.row_subgroups * strips.subgroup_rows
            return GroupedGemm(strips, block_rows, strips.column_subgroups * STRIP)
        if for_hopper := tilings.choose_grouped_hopper(device, problem):
            for_hopper = device.tuning.choose(problem, for_hopper)
            return GroupedGemm(for_hopper, for_hopper.block_rows, hopper.COLUMNS)
        tiling = device.tuning.choose(problem, tilings.choose_grouped_gemm(device, problem))
        return GroupedGemm(tiling, tiling.rows, tiling.columns)

    def bind_gather(
        self, choices: Choices, x: Rows, x_by_pair: bool, prepared: Rows, pair_rows_at: int
    ) -> Launch:
        """The pairs' rows are a table in the buffer of `prepared`, whose start gets the rows' factors."""
        device, scratch = self._device, prepared.buffer
        variant, arguments = self._describe(self.slabs[0], self._tensors(x, prepared), "gather")
        if self.slabs[0].strip_lanes:
            work_group = strip_programs.PREPARE_WORK_GROUP
            source = strip_programs.prepare_source(device, variant)
        else:
            work_group = 1 if device.caps.is_cpu else min(128, device.caps.max_work_group)
            source = programs.prepare_source(device, variant, work_group)
        arguments += [np.int32(x_by_pair), *choices.arguments(), scratch, np.int32(pair_rows_at)]
        program = device.compile(source)
        return Launch(program, "gather_pairs", arguments, (choices.pairs * work_group,), (work_group,))

    def bind_gemm(
        self, choices: Choices, gemm: GroupedGemm, x: Rows, prepared: Rows, out: Rows, blocks_at: int
    ) -> list[Launch]:
        """After `bind_gather` has made `prepared` of `x`. The table of blocks is in its buffer too."""
        device, tiling, launches = self._device, gemm.tiling, []
        tensors = self._tensors(x, out)._replace(x=prepared)
        across = ceil_div(self.stride * self._bands, gemm.block_columns)
        blocks = self.experts + choices.pairs // gemm.block_rows
        lanes, work_groups = device.backend.for_operand(self.format.operand).lanes, (across, blocks)
        for slab in self.slabs:
            variant, arguments = self._describe(slab, tensors, _GEMM_FILES[type(tiling)])
            arguments += [self._stack(slab), prepared.buffer, np.int32(blocks_at)]
            if isinstance(tiling, StripTiling):
                source = strip_programs.gemm_source(device, variant, tiling, False)
                arguments += [np.int32(tiling.column_subgroups), np.int32(tiling.depth_subgroups)]
            elif isinstance(tiling, HopperTiling):
                source = hopper_launches.source(device, self._layer.problem(slab, 1), variant, tiling)
                arguments += [np.int32(across), np.int32(blocks)]
                work_groups = (min(across * blocks, device.caps.cores), 1)
            else:
                source = programs.gemm_source(device, variant, tiling)
            work_group = tiling.subgroups * lanes
            grid = (work_groups[0] * work_group, work_groups[1])
            launches.append(Launch(device.compile(source), "experts_gemm", arguments, grid, (work_group, 1)))
        return launches

    def _gemv_program(self, slab: PackedWeights, variant: Variant, top_k: int) -> tuple[cl.Program, int, int]:
        """And the work-items and columns of its work-groups. It serves any number of tokens."""
        device, problem = self._device, self._problem(1, top_k, 1)
        if slab.strip_lanes:
            strips = device.tuning.choose(problem, choose_strips(device, problem.launched))
            x_by_blocks = variant.aligned and self.inputs % DEPTH_MULTIPLE == 0
            source = strip_programs.gemv_source(device, variant, strips, x_by_blocks)
            return device.compile(source), strips.subgroups * device.backend.lanes, STRIP
        for_codes = choose_codes_gemv(device.backend.for_operand(self.format.operand), problem.expert)
        dense = for_codes or choose_gemv(device.caps, self.format, 1, self._bands)
        columns = 16 if for_codes else 8 * self._bands
        tiling = device.tuning.choose(problem, tilings.fit_gemv(dense, columns // dense.held, slab.width))
        if for_codes:
            source = programs.codes_gemv_source(device, variant, tiling, slab.width)
        else:
            source = programs.gemv_source(device, variant, tiling)
        return device.compile(source), tiling.work_group, columns

    def _problem(self, rows: int, top_k: int, tokens: int) -> ExpertsProblem:
        expert = self._layer.problem(self.slabs[0], rows)._replace(stacked=self.stride * self._bands)
        return ExpertsProblem(expert, self.experts, top_k, tokens)

    def _tensors(self, x: Rows, out: Rows) -> Tensors:
        """The kernels set the number of rows. `out` is always in the scratch buffer."""
        scaled_rows = self.format.operand == "f16" and x.dtype != "f16" and not self._has_norm
        return Tensors(1, x, out, scaled_rows=scaled_rows, row_factors=out.buffer)

    def _describe(self, slab: PackedWeights, tensors: Tensors, file: str) -> tuple[Variant, list[Argument]]:
        variant, arguments = self._layer.describe(slab, tensors)
        return variant._replace(kernel_file=f"experts/{file}.cl"), arguments

    def _stack(self, slab: PackedWeights) -> bytes:
        return _STACK.pack(self.stride, slab.first_output)

    def _padded(self, bias: np.ndarray | None) -> np.ndarray:
        padded = np.zeros((self.experts, self.stride), np.float32)
        if bias is not None:
            if np.shape(bias) != (self.experts, self.outputs):
                raise InputError(f"a bias must be {self.experts} x {self.outputs}, not {np.shape(bias)}")
            padded[:, : self.outputs] = bias
        return padded
