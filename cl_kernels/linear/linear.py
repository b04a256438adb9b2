"""A linear layer on the device, with what is fused around it: a norm before, a gate or residual after."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.linear.tiling import MAX_GEMV_ROWS, choose_gemm, choose_gemv
from pagedcl.cl_kernels.linear.weights import Matrix, PackedWeights
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.cl_kernels.source import Defines
from pagedcl.errors import InputError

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
        matrices: Sequence[Matrix],
        dtype: str,
        bias: np.ndarray | None = None,
        norm: tuple[np.ndarray, float] | None = None,
        gate: str | None = None,
    ) -> None:
        if gate is not None and gate not in GATES:
            raise InputError(f"gate must be one of {', '.join(GATES)}, not {gate!r}")
        self._device = device
        self._gate = gate
        self._weights = weights = PackedWeights(device, matrices, dtype, gate is not None)
        self.inputs = weights.inputs
        self.outputs = weights.stacked // 2 if gate else weights.stacked
        self.nbytes = weights.nbytes
        self._bias = (
            None if bias is None else device.upload(weights.arrange(_vector(bias, weights.stacked, "bias")))
        )
        self._norm, self._epsilon = None, 0.0
        if norm is not None:
            self._norm = device.upload(
                np.pad(_vector(norm[0], self.inputs, "the norm"), (0, -self.inputs % 8))
            )
            self._epsilon = norm[1]

    def scratch_bytes(self, rows: int) -> int:
        if rows <= MAX_GEMV_ROWS:
            return 0
        return rows * round_up(self.inputs, 8) * self._weights.format.operand_bytes

    def bind(
        self, rows: int, x: Rows, out: Rows, scratch: cl.Buffer | None, residual: Rows | None = None
    ) -> list[Launch]:
        """Each tensor may be of any float type. `out` must not overlap `x`."""
        caps, weights = self._device.caps, self._weights
        if not rows:
            return []
        if rows <= MAX_GEMV_ROWS:
            bands = 2 if self._gate else 1
            gemv = choose_gemv(caps, weights.format, rows, bands)
            return [
                self._launch(
                    "gemv", "gemv", ceil_div(self.outputs, 8), gemv.defines(), rows, x, out, residual
                )
            ]

        launches = []
        operand = weights.format.operand
        if self._norm or x.dtype != operand or (self.inputs | x.offset | x.stride) % 8:
            prepared = Rows(scratch, operand, round_up(self.inputs, 8))
            defines = {"WORK_GROUP": 1 if caps.is_cpu else min(128, caps.max_work_group)}
            launches.append(self._launch("prepare", "prepare_rows", rows, defines, rows, x, prepared, None))
            x = prepared
        backend = self._device.backend.for_operand(operand)
        gemm = choose_gemm(caps, backend, weights.format, rows, weights.columns)
        work_groups = ceil_div(rows, gemm.rows) * ceil_div(weights.columns, gemm.columns)
        if gemm.asynchronous:
            work_groups = min(work_groups, caps.cores)
        file = "gemm_hopper" if gemm.asynchronous else "gemm"
        tiling = {
            **gemm.defines(),
            "WORK_GROUP": gemm.subgroups * backend.lanes,
            "SCALE_DEPTH": math.gcd(weights.group_size, gemm.depth),
            "NORM": False,
        }
        return [*launches, self._launch(file, "gemm", work_groups, tiling, rows, x, out, residual)]

    def _launch(
        self,
        file: str,
        name: str,
        work_groups: int,
        tiling: Defines,
        rows: int,
        x: Rows,
        out: Rows,
        residual: Rows | None,
    ) -> Launch:
        weights = self._weights
        added = residual or out
        places = (x.offset, x.stride, out.offset, out.stride, added.offset, added.stride)
        sizes = _SIZES.pack(
            *places, rows, self.inputs, self.outputs, weights.columns, weights.width, self._epsilon
        )
        defines = {
            **weights.format.defines(),
            "X": x.dtype,
            "OUT": out.dtype,
            "RESIDUAL": added.dtype,
            "ALIGNED": not any(extent % 8 for extent in (*places, self.inputs, self.outputs)),
            "GROUP_SIZE": weights.group_size,
            "NORM": self._norm is not None,
            "GATED": self._gate is not None,
            "GATE": self._gate or "none",
            "TILE_ROWS": 8,
            **tiling,
        }
        program = _program(self._device, file, tuple(defines.items()))
        added_buffer = residual.buffer if residual else None
        arguments = [
            x.buffer,
            weights.pieces,
            weights.scales,
            self._bias,
            self._norm,
            added_buffer,
            out.buffer,
            sizes,
        ]
        work_group = int(tiling["WORK_GROUP"])
        return Launch(program, name, arguments, (work_groups * work_group,), (work_group,))


@lru_cache(maxsize=1024)  # spares each layer of a model the assembling of the same text
def _program(device: Device, file: str, defines: tuple[tuple[str, int | float | str], ...]) -> cl.Program:
    return device.build_tiled(
        f"linear/{file}.cl", operand=str(dict(defines)["OPERAND"]), defines=dict(defines)
    )


def _vector(values: np.ndarray, size: int, name: str) -> np.ndarray:
    if np.size(values) not in (1, size):
        raise InputError(f"{name} must have {size} values, not {np.size(values)}")
    return np.broadcast_to(np.asarray(values, np.float32).reshape(-1), (size,))
