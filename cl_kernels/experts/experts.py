"""A layer of gated experts, of which each token passes through a few."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.watchdog import rows_per_launch
from pagedcl.cl_kernels.experts.choices import Choices, rows_from
from pagedcl.cl_kernels.experts.product import Matrices, Product
from pagedcl.cl_kernels.experts.tiling import takes_gemv
from pagedcl.cl_kernels.launch import Argument, Launch, Rows
from pagedcl.cl_kernels.linear.programs import ClampedGate
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.errors import InputError
from pagedcl.weight import Weight

_SUM = struct.Struct("6qi4x")  # weighted_sum.cl's
_ROW_MULTIPLE = 8  # groups.cl's. No GEMM has fewer rows in a block.
_BLOCK_WORDS = 4
_LINE_WORDS = 32
_MOST_PAIRS = 1 << 16  # of one pass. This bounds its scratch memory, and NVIDIA's grid has few more blocks.
_MOST_TOKENS_COMBINED_IN_GEMV = 8
_WORK_GROUP = 256


class _Scratch(NamedTuple):
    """Where things start in the scratch buffer, in words of 4 bytes. The rows' factors come first."""

    pair_rows: int
    up_blocks: int
    down_blocks: int
    operands: int  # of the product at hand: prepared rows, or for GEMV the first product's results
    results: int
    end: int


class Experts:
    """out[t] = residual[t] + the sum over choices c of weights[t, c] * expert[ids[t, c]](norm(x[t])), where

        expert(x) = (gate(x . gates^T + gate_bias) * (x . ups^T + up_bias)) . downs^T + down_bias

    `gates` and `ups` are [experts, width, inputs] and `downs` [experts, outputs, width]: each a stack, or a
    sequence of matrices. A bias is [experts, its outputs]. `dtype`, `gate` and `norm` are as in Linear.

    A few tokens take a GEMV for each choice. More are grouped by expert for a GEMM, whose grid has room for
    any routing. Either way the launches do not depend on the ids, which stay on the device.
    """

    def __init__(
        self,
        device: Device,
        gates: Weight | Sequence[Weight],
        ups: Weight | Sequence[Weight],
        downs: Weight | Sequence[Weight],
        top_k: int,
        dtype: str,
        gate: str | ClampedGate = "silu",
        gate_bias: np.ndarray | None = None,
        up_bias: np.ndarray | None = None,
        down_bias: np.ndarray | None = None,
        norm: tuple[np.ndarray, float] | None = None,
    ) -> None:
        gates, ups, downs = map(_by_expert, (gates, ups, downs))
        _check_shapes(gates, ups, downs)
        if top_k < 1:
            raise InputError(f"a token must choose at least one expert, not {top_k}")
        if not gate:
            raise InputError("experts need a gate")
        self._device = device
        self._up = Product(device, [Matrices(gates, gate_bias), Matrices(ups, up_bias)], dtype, norm, gate)
        self._down = Product(device, [Matrices(downs, down_bias)], dtype)
        self.experts, self.top_k = len(gates), top_k
        self.inputs, self.outputs = self._up.inputs, self._down.outputs
        self.nbytes = self._up.nbytes + self._down.nbytes
        self.decompressed = self._up.decompressed or self._down.decompressed
        self._arrivals = None  # gemv_combine.cl's, for work-groups of eight columns or more
        backend = device.backend.for_operand(self._down.format.operand)
        if backend.sees_other_groups and len(self._down.slabs) == 1:
            self._arrivals = device.zeros(4 * _MOST_TOKENS_COMBINED_IN_GEMV * self._down.stride // 8)

    def scratch_bytes(self, tokens: int) -> int:
        return 4 * self._lay_out(min(tokens, self._most_tokens())).end

    def bind(
        self,
        tokens: int,
        x: Rows,
        ids: Rows,
        weights: Rows,
        out: Rows,
        scratch: cl.Buffer,
        residual: Rows | None = None,
    ) -> list[Launch]:
        """`ids` are i32 and `weights` f32, both [tokens, top_k]. An id that names no expert adds nothing.

        The other tensors may be of any float type.
        """
        choices = Choices(tokens, self.top_k, self.experts, ids, weights)
        most, launches = self._most_tokens(), []
        at = self._lay_out(min(tokens, most))
        for first in range(0, tokens, most):
            part = choices.part(first, most)
            by_gemv = takes_gemv(self._device, self._up.format.operand, part.tokens, self.top_k, self.experts)
            bind = self._bind_gemvs if by_gemv else self._bind_gemms
            added = residual and rows_from(residual, first)
            launches += bind(part, rows_from(x, first), rows_from(out, first), added, scratch, at)
        return launches

    def _bind_gemvs(
        self, choices: Choices, x: Rows, out: Rows, residual: Rows | None, scratch: cl.Buffer, at: _Scratch
    ) -> list[Launch]:
        gated = Rows(scratch, "f32", self._up.stride, at.operands)
        results = Rows(scratch, "f32", self._down.stride, at.results)
        launches = self._up.bind_gemv(choices, x, False, gated)
        all_f32 = out.dtype == (residual or out).dtype == "f32"
        if self._arrivals and all_f32 and choices.tokens <= _MOST_TOKENS_COMBINED_IN_GEMV:
            combine = [self._arrivals, *self._sum_arguments(results, out, residual)]
            return launches + self._down.bind_gemv(choices, gated, True, results, combine)
        launches += self._down.bind_gemv(choices, gated, True, results)
        return [*launches, self._bind_combine(choices, results, out, residual, pair_rows_at=-1)]

    def _bind_gemms(
        self, choices: Choices, x: Rows, out: Rows, residual: Rows | None, scratch: cl.Buffer, at: _Scratch
    ) -> list[Launch]:
        """The first product's results stay f32 until the second has scaled each row of them into range."""
        up_gemm, down_gemm = self._up.choose_gemm(choices), self._down.choose_gemm(choices)
        tables = (at.pair_rows, at.up_blocks, up_gemm.block_rows, at.down_blocks, down_gemm.block_rows)
        launches = [self._bind_group(choices, scratch, tables)]
        for product, gemm, blocks_at in [
            (self._up, up_gemm, at.up_blocks),
            (self._down, down_gemm, at.down_blocks),
        ]:
            operands_at = 4 * at.operands // product.format.operand_bytes
            prepared = Rows(scratch, product.format.operand, product.prepared_stride, operands_at)
            results = Rows(scratch, "f32", product.stride, at.results)
            launches.append(product.bind_gather(choices, x, product is self._down, prepared, at.pair_rows))
            launches += product.bind_gemm(choices, gemm, x, prepared, results, blocks_at)
            x = results
        return [*launches, self._bind_combine(choices, results, out, residual, at.pair_rows)]

    def _bind_group(self, choices: Choices, scratch: cl.Buffer, tables: Sequence[int]) -> Launch:
        caps = self._device.caps
        work_group = 1 if caps.is_cpu else min(_WORK_GROUP, caps.max_work_group)
        program = self._device.build("experts/group.cl", defines={"WORK_GROUP": work_group})
        arguments = [*choices.arguments(), scratch, *map(np.int32, tables)]
        return Launch(program, "group_pairs", arguments, (self.experts * work_group,), (work_group,))

    def _bind_combine(
        self, choices: Choices, results: Rows, out: Rows, residual: Rows | None, pair_rows_at: int
    ) -> Launch:
        types = {"TOTAL": out.dtype, "RESIDUAL": (residual or out).dtype}
        program = self._device.build("experts/combine.cl", defines=types)
        arguments = [results.buffer, np.int32(pair_rows_at), *choices.arguments()]
        arguments += self._sum_arguments(results, out, residual)
        work_group = min(_WORK_GROUP, self._down.stride, self._device.caps.max_work_group)
        grid = (round_up(self.outputs, work_group), choices.tokens)
        return Launch(program, "combine_experts", arguments, grid, (work_group, 1))

    def _sum_arguments(self, results: Rows, out: Rows, residual: Rows | None) -> list[Argument]:
        """weighted_sum.cl's SUM_PARAMETERS."""
        spacings = (each for rows in (results, residual or out, out) for each in (rows.offset, rows.stride))
        return [residual and residual.buffer, out.buffer, _SUM.pack(*spacings, self.outputs)]

    def _most_tokens(self) -> int:
        """Of one pass. The first product is the larger, unless the outputs far outnumber the inputs."""
        device, operations = self._device, self.top_k * max(self._up.operations, self._down.operations)
        most = min(rows_per_launch(device, self._up.format.operand, operations), _MOST_PAIRS // self.top_k)
        while most > 1 and 4 * self._lay_out(most).end > device.caps.max_buffer:
            most //= 2
        return max(most, 1)

    def _lay_out(self, tokens: int) -> _Scratch:
        """There is room for fewer tokens too."""
        pairs, products = tokens * self.top_k, (self._up, self._down)
        rows, blocks, operand_words = pairs, 0, self._up.stride
        if not takes_gemv(self._device, self._up.format.operand, tokens, self.top_k, self.experts):
            blocks = self.experts + pairs // _ROW_MULTIPLE
            rows = blocks * _ROW_MULTIPLE
            prepared_words = (each.prepared_stride * each.format.operand_bytes // 4 for each in products)
            operand_words = max(operand_words, *prepared_words)
        result_words = max(each.stride for each in products)
        sizes = (rows, pairs, *[blocks * _BLOCK_WORDS] * 2, rows * operand_words, rows * result_words)
        return _Scratch(*np.cumsum([round_up(size, _LINE_WORDS) for size in sizes]).tolist())


def _by_expert(weights: Weight | Sequence[Weight]) -> Sequence[Weight]:
    if not isinstance(weights, Weight):
        return weights
    if len(weights.shape) != 3:
        raise InputError(f"a stack of experts must have three axes, not the shape {weights.shape}")
    return [weights.expert(index) for index in range(weights.shape[0])]


def _check_shapes(*lists: Sequence[Weight]) -> None:
    match [sorted({(len(weights), *each.shape) for each in weights}) for weights in lists]:
        case [[(experts, width, _) as gates], [ups], [(down_experts, _, down_width)]] if gates == ups and (
            down_experts,
            down_width,
        ) == (experts, width):
            return
        case shapes:
            raise InputError(
                "gates and ups must be [experts, width, inputs] and downs [experts, outputs, width], "
                f"not {', '.join(' or '.join(map(str, each)) or 'nothing' for each in shapes)}"
            )
