"""The description of a weight that the graph passes and the kernels share."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
_BYTES = np.arange(256, dtype=np.uint8)
# What each code stands for, by OpenVINO's name of its type.
CODE_TYPES: dict[str, np.ndarray] = {
    name: np.asarray(values).astype(np.float32)
    for name, values in {
        "u8": _BYTES,
        "i8": _BYTES.view(np.int8),
        "f8e4m3": _BYTES.view(ml_dtypes.float8_e4m3fn),
        "f8e5m2": _BYTES.view(ml_dtypes.float8_e5m2),
        "u4": _BYTES[:16],
        "i4": (np.arange(16) ^ 8) - 8,
        "f4e2m1": _BYTES[:16].view(ml_dtypes.float4_e2m1fn),
        "nf4": _NF4,
    }.items()
}


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs] in host memory, as it is stored, or a stack [experts, outputs, inputs].

    Without a `code_type`, `values` holds floats. With one it holds bytes, each a code or two (the low
    nibble first), and an element is (table[code] - zero point) * scale. A row is divided into equal groups,
    and `scales` and `zero_points` broadcast to [..., outputs, groups]. Any array may have any strides.
    """

    values: np.ndarray
    code_type: str | None = None
    scales: np.ndarray | float = 1
    zero_points: np.ndarray | float = 0
    codebook: np.ndarray | None = None  # f32 [2 ** bits], in place of the code type's own values

    @property
    def bits(self) -> int:
        """Of one element."""
        return len(self.table).bit_length() - 1 if self.code_type else 8 * self.values.itemsize

    @property
    def table(self) -> np.ndarray:
        """What each code stands for."""
        return CODE_TYPES[str(self.code_type)] if self.codebook is None else self.codebook

    @property
    def largest_entry(self) -> float:
        """The table's largest finite magnitude."""
        return float(np.abs(self.table[np.isfinite(self.table)]).max())

    @property
    def has_integers(self) -> bool:
        return self.code_type in ("u8", "i8", "u4", "i4") and self.codebook is None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.inputs)

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1] * 8 * self.values.itemsize // self.bits

    @property
    def groups(self) -> int:
        return np.broadcast_shapes(np.shape(self.scales), np.shape(self.zero_points), (1,))[-1]

    @property
    def format(self) -> tuple[object, int, bytes | None]:
        """Weights of one format can be stacked."""
        codebook = None if self.codebook is None else self.codebook.tobytes()
        return self.code_type or self.values.dtype, self.groups, codebook

    @property
    def sign_bit(self) -> int:
        """Flipping it makes a signed code unsigned, and adds it to the code's value."""
        return 1 << (self.bits - 1) if self.code_type in ("i8", "i4") else 0

    def select(self, outputs: slice | np.ndarray) -> "Weight":
        """Some of the rows. A slice makes no copy."""
        return self._take((..., outputs, slice(None)))

    def expert(self, index: int) -> "Weight":
        """One matrix of a stack, without a copy."""
        return self._take(index)

    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the scales and zero points, as f32 [..., outputs, groups]."""
        scales, zero_points = (self._by_group(a).astype(np.float32) for a in (self.scales, self.zero_points))
        return scales, zero_points

    def unsigned_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The same, for integers whose `sign_bit` is flipped."""
        scales, zero_points = self.scaling()
        return scales, zero_points + self.sign_bit

    def floats(self) -> np.ndarray:
        """The elements: floats as they are, and codes decompressed to f32."""
        if not self.code_type:
            return self.values
        codes = np.stack([self.values & 15, self.values >> 4], axis=-1) if self.bits == 4 else self.values
        scales, zero_points = self.scaling()
        grouped = self.table[codes].reshape(*scales.shape, -1)
        return ((grouped - zero_points[..., None]) * scales[..., None]).reshape(self.shape)

    def _take(self, index: int | tuple) -> "Weight":
        values, scales, zero_points = (array[index] for array in self._arrays())
        return replace(self, values=values, scales=scales, zero_points=zero_points)

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.values, self._by_group(self.scales), self._by_group(self.zero_points)

    def _by_group(self, factors: np.ndarray | float) -> np.ndarray:
        return np.broadcast_to(factors, (*self.values.shape[:-1], self.groups))
