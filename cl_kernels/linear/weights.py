"""Weights on their way to the device. They travel a few rows at a time, and are packed there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import FLOAT_TYPES, float_type_name
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.cl_kernels.pieces import INTEGER_BIAS, PieceFormat, ceil_div, round_up
from pagedcl.errors import InputError

_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Matrix:
    """A weight [outputs, inputs] in host memory.

    With `bits` of 8 or 4, `values` holds codes as bytes (two a byte, low nibble first), and a weight is
    (code - zero_points) * scales. Those two broadcast to [outputs, groups].
    """

    values: np.ndarray
    bits: int = 0
    signed: bool = False
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * (2 if self.bits == 4 else 1)

    @property
    def groups(self) -> int:
        shapes = [np.shape(each) for each in (self.scales, self.zero_points) if each is not None]
        return max((shape[-1] for shape in shapes if shape), default=1)

    @property
    def sign_bit(self) -> int:
        """Flipping it makes signed codes unsigned, and adds it to their value."""
        return 1 << (self.bits - 1) if self.bits and self.signed else 0

    def steps_and_zeros(self, rows: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """f32 [outputs, groups], for the codes as unsigned numbers."""
        shape = (self.outputs, self.groups)
        steps = np.broadcast_to(1 if self.scales is None else self.scales, shape)
        zeros = np.broadcast_to(0 if self.zero_points is None else self.zero_points, shape)
        return steps[rows].astype(np.float32), zeros[rows].astype(np.float32) + self.sign_bit

    def select(self, rows: slice | np.ndarray) -> "Matrix":
        """Some of the outputs. A slice makes no copy."""
        shape = (self.outputs, self.groups)
        scales, zero_points = (
            None if each is None else np.broadcast_to(each, shape)[rows]
            for each in (self.scales, self.zero_points)
        )
        return replace(self, values=self.values[rows], scales=scales, zero_points=zero_points)

    def floats(self, rows: slice) -> np.ndarray:
        values = self.values[rows]
        if self.bits:
            values = values.view(np.uint8)
            if self.bits == 4:
                values = np.stack([values & 15, values >> 4], axis=-1)
            values = values ^ np.uint8(self.sign_bit)
        elif self.scales is None and self.zero_points is None:
            return values
        steps, zeros = self.steps_and_zeros(rows)
        grouped = values.reshape(len(steps), self.groups, -1).astype(np.float32)
        return ((grouped - zeros[:, :, None]) * steps[:, :, None]).reshape(len(steps), -1)


def pack_slabs(device: Device, matrices: Sequence[Matrix], dtype: str, gated: bool) -> list["PackedWeights"]:
    """Matrices stacked along their outputs, and cut along them where the device's largest buffer is full."""
    if not matrices or any(each.values.ndim != 2 or not each.values.size for each in matrices):
        raise InputError("a linear layer needs matrices with two axes, neither of them empty")
    inputs, stacked, halves = matrices[0].inputs, sum(each.outputs for each in matrices), 1 + gated
    if any(each.inputs != inputs for each in matrices) or stacked % halves:
        shapes = ", ".join(f"{each.outputs} x {each.inputs}" for each in matrices)
        raise InputError(f"matrices of {shapes} cannot be stacked into one layer")
    format, outputs = _choose_format(matrices, dtype), stacked // halves
    tile_bytes = 16 * halves * format.width(inputs) * format.piece_bytes
    slab_count = ceil_div(ceil_div(outputs, 16), max(1, device.caps.max_buffer // tile_bytes))
    step = round_up(ceil_div(outputs, slab_count), 16)
    slabs = []
    for first in range(0, outputs, step):
        count = min(step, outputs - first)
        rows = tuple(slice(half * outputs + first, half * outputs + first + count) for half in range(halves))
        slabs.append(PackedWeights(device, matrices, format, rows))
    return slabs


def _select(matrices: Sequence[Matrix], rows: slice) -> Iterator[Matrix]:
    """These rows of the stack."""
    first = 0
    for matrix in matrices:
        if rows.start < first + matrix.outputs and first < rows.stop:
            yield matrix.select(slice(max(rows.start - first, 0), rows.stop - first))
        first += matrix.outputs


class PackedWeights:
    """One slab in the layout of layer.cl: a range of the stack's rows, or of each half if gated."""

    def __init__(
        self, device: Device, stack: Sequence[Matrix], format: PieceFormat, rows: tuple[slice, ...]
    ) -> None:
        matrices, gated = [matrix for each in rows for matrix in _select(stack, each)], len(rows) == 2
        self.format, self.rows = format, rows
        self.inputs = matrices[0].inputs
        self.first_output, self.outputs = rows[0].start, rows[0].stop - rows[0].start
        self.stacked = self.outputs * len(rows)
        self._half = self.stacked // 2 if gated else 0
        self.columns = 2 * round_up(self._half, 8) if gated else round_up(self.stacked, 16)
        self.width = self.format.width(self.inputs)
        size = self.columns * self.width * self.format.piece_bytes
        self.pieces = device.zeros(size, f"a weight of {self.stacked:,} x {self.inputs:,}")
        self._pack(device, matrices)

        self.scales: cl.Buffer | None = None
        self.group_size = 0  # of inputs that share a scale; 0 for all of them
        if self.format.quantised:
            self.group_size = self.inputs // matrices[0].groups % self.inputs
            scales = np.concatenate([np.stack(each.steps_and_zeros(), axis=-1) for each in matrices])
            scales[:, :, 1] += INTEGER_BIAS
            self.scales = device.upload(
                self.arrange(scales.astype(FLOAT_TYPES[self.format.operand])).swapaxes(0, 1)
            )
        self.nbytes = size + (self.scales.size if self.scales else 0)

    def arrange(self, per_output: np.ndarray) -> np.ndarray:
        """Put values that go with the stacked outputs in the order of the packed columns."""
        column = np.arange(self.stacked)
        if self._half:
            half, within = np.divmod(column, self._half)
            column = within // 8 * 16 + half * 8 + within % 8
        arranged = np.zeros((self.columns, *per_output.shape[1:]), per_output.dtype)
        arranged[column] = per_output
        return arranged

    def _pack(self, device: Device, matrices: Sequence[Matrix]) -> None:
        chunk_rows = max(1, min(_CHUNK_ELEMENTS, device.caps.max_buffer // 8) // self.inputs)
        staging = device.uploader.pool.allocate(4 * self.inputs * min(chunk_rows, self.stacked))
        first = 0
        for matrix in matrices:
            for start in range(0, matrix.outputs, chunk_rows):
                rows = slice(start, start + chunk_rows)
                chunk = matrix.values[rows] if self.format.quantised else matrix.floats(rows)
                source = "f16" if self.format.quantised else float_type_name(chunk.dtype, "a weight's type")
                program = device.build("linear/pack.cl", defines={**self.format.defines(), "SOURCE": source})
                device.write(staging, chunk)
                numbers = (len(chunk), self.inputs, self.width, first + start, self._half, matrix.sign_bit)
                arguments = [staging, self.pieces, *map(np.int32, numbers)]
                size = round_up(len(chunk) * self.width, 64)
                replay(device.queue, [Launch(program, "pack_weights", arguments, (size,), (64,))])
            first += matrix.outputs


def _choose_format(matrices: Sequence[Matrix], dtype: str) -> PieceFormat:
    """Codes stay codes where the kernels can scale them exactly; 16-bit floats stay 16 bits."""
    first = matrices[0]
    if first.bits and all((each.bits, each.groups) == (first.bits, first.groups) for each in matrices):
        format = PieceFormat.choose(f"u{first.bits}", dtype)
        whole_tiles = first.groups == 1 or first.inputs % (16 * first.groups) == 0
        if whole_tiles and (format.operand == "f32" or all(_scales_fit_f16(each) for each in matrices)):
            return format
    types = {each.floats(slice(1)).dtype for each in matrices}
    if dtype == "f32" and len(types) == 1:
        return PieceFormat(float_type_name(types.pop(), "a weight's type"), dtype)
    return PieceFormat(dtype, dtype)


def _scales_fit_f16(matrix: Matrix) -> bool:
    steps, zeros = matrix.steps_and_zeros()
    return bool(np.abs(steps).max() < 250 and np.abs(zeros).max() < 1000 and (zeros == np.rint(zeros)).all())
