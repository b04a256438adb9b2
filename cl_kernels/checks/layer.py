"""One random linear layer, and its exact results."""

from collections.abc import Sequence

import numpy as np

from pagedcl.cl_kernels.checks.reference import ACTIVATIONS, random_matrix, random_tensor
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Rows, replay
from pagedcl.cl_kernels.linear import Linear


class RandomLayer:
    """If `fused`, it has a norm, a bias and a residual, and lies between f32 tensors, as in a model."""

    def __init__(
        self,
        device: Device,
        inputs: int,
        stacked: Sequence[int],
        kind: str = "f16",
        dtype: str = "f16",
        groups: int = 1,
        fused: bool = False,
        gate: str | None = None,
    ) -> None:
        self._device, self._fused, self._gate = device, fused, gate
        self._rng = rng = np.random.default_rng(0)
        matrices, weights = zip(
            *(random_matrix(rng, size, inputs, kind, groups) for size in stacked), strict=True
        )
        self._weights = np.concatenate(weights)
        self._bias = rng.standard_normal(sum(stacked), np.float32) if fused else None
        self._norm = (rng.uniform(0.5, 2, inputs).astype(np.float32), 1e-2) if fused else None
        self._outer_type = "f32" if fused else dtype
        self.linear = Linear(device, matrices, dtype=dtype, bias=self._bias, norm=self._norm, gate=gate)

    def run(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The result on random rows, followed by one row that should still be NaN, and the exact result."""
        device, linear, outer_type = self._device, self.linear, self._outer_type
        x = random_tensor(self._rng, (rows, linear.inputs), outer_type)
        residual = random_tensor(self._rng, (rows, linear.outputs), outer_type)
        poison = np.full((rows + 1, linear.outputs), np.nan, residual.dtype)
        x_rows, out, added = (Rows(device.upload(t), outer_type, t.shape[1]) for t in (x, poison, residual))
        scratch = device.allocate(linear.scratch_bytes(rows))
        replay(device.queue, linear.bind(rows, x_rows, out, scratch, added if self._fused else None))
        result = device.download(out.buffer, poison.shape, poison.dtype).astype(np.float64)
        return result, self._exact(x.astype(np.float64)) + (residual if self._fused else 0)

    def exact_bounds(self) -> np.ndarray:
        """What `output_bounds` should give for a fused layer without a gate."""
        assert self._norm is not None
        assert self._bias is not None
        lengths = np.linalg.norm(self._weights * self._norm[0], axis=1)
        return lengths * self.linear.inputs**0.5 + np.abs(self._bias)

    def _exact(self, x: np.ndarray) -> np.ndarray:
        if self._norm:
            x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + self._norm[1]) * self._norm[0]
        sums = x @ self._weights.T + (0 if self._bias is None else self._bias)
        if not self._gate:
            return sums
        return ACTIVATIONS[self._gate](sums[:, : self.linear.outputs]) * sums[:, self.linear.outputs :]
