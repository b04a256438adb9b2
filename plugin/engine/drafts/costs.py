"""What a step of a few tokens costs, counted in steps of one token.

These are fixed for each kind of device. Timing the steps would make drafts differ from run to run, and
with them the rounding of an f16 model. `python -m benchmarks.speculation` shows the true costs.
"""

from typing import NamedTuple

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.linear.tiling import MAX_GEMV_ROWS
from pagedcl.runtime.buckets import rounded


class StepCosts(NamedTuple):
    """Two straight lines over the tokens that a step is padded to: one for GEMV, and one for GEMM."""

    gemv_token: float  # each after the first
    gemm_step: float
    gemm_token: float
    gemv_rows: int = MAX_GEMV_ROWS

    @classmethod
    def of(cls, device: Device, precision: str) -> "StepCosts":
        if not device.caps.is_gpu:
            return cls(0.55, 1.6, 0.24)
        backend = device.backend.for_operand(precision)
        if backend.family == "mma":  # a second row costs NVIDIA's GEMV as much as GEMM
            return cls(0, 1.4, 0.015, gemv_rows=1)
        has_matrix_units = backend.for_f32 is not None
        return cls(0.15, 1.4, 0.015) if has_matrix_units else cls(0.15, 1.5, 0.12)

    def step(self, tokens: int) -> float:
        rows = rounded(tokens)
        if rows <= self.gemv_rows:
            return 1 + self.gemv_token * (rows - 1)
        return self.gemm_step + self.gemm_token * rows
