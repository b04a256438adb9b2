"""Weights on their way to the device. They travel a few rows at a time, and are packed there."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.dtypes import float_type_name
from pagedcl.cl_kernels.launch import Launch, replay
from pagedcl.cl_kernels.linear.codes import format_for_codes, stored_scales, stored_table
from pagedcl.cl_kernels.linear.intel.tiling import DEPTH_MULTIPLE, STRIP, strip_lanes
from pagedcl.cl_kernels.linear.scaling import weight_factors
from pagedcl.cl_kernels.pieces import PieceFormat, ceil_div, round_up
from pagedcl.errors import InputError
from pagedcl.weight import Weight

_CHUNK_ELEMENTS = 1 << 24


def pack_slabs(device: Device, matrices: Sequence[Weight], dtype: str, gated: bool) -> list["PackedWeights"]:
    """Matrices stacked along their outputs, and cut along them where the device's largest buffer is full."""
    if not matrices or any(each.values.ndim != 2 or not each.values.size for each in matrices):
        raise InputError("a linear layer needs matrices with two axes, neither of them empty")
    inputs, stacked, halves = matrices[0].inputs, sum(each.outputs for each in matrices), 1 + gated
    if any(each.inputs != inputs for each in matrices) or stacked % halves:
        shapes = ", ".join(f"{each.outputs} x {each.inputs}" for each in matrices)
        raise InputError(f"matrices of {shapes} cannot be stacked into one layer")
    format, outputs = _choose_format(matrices, dtype), stacked // halves
    # Either layout pads to no more than whole strips.
    strip_bytes = STRIP * halves * format.width(round_up(inputs, DEPTH_MULTIPLE)) * format.piece_bytes
    slab_count = ceil_div(ceil_div(outputs, STRIP), max(1, device.caps.max_buffer // strip_bytes))
    step = round_up(ceil_div(outputs, slab_count), STRIP)
    slabs = []
    for first in range(0, outputs, step):
        count = min(step, outputs - first)
        rows = tuple(slice(half * outputs + first, half * outputs + first + count) for half in range(halves))
        slabs.append(PackedWeights(device, matrices, format, rows))
    return slabs


def _select(matrices: Sequence[Weight], rows: slice) -> Iterator[Weight]:
    """These rows of the stack."""
    first = 0
    for matrix in matrices:
        if rows.start < first + matrix.outputs and first < rows.stop:
            yield matrix.select(slice(max(rows.start - first, 0), rows.stop - first))
        first += matrix.outputs


class PackedWeights:
    """One slab: a range of the stack's rows, or of each half if gated.

    It lies in a panel (layer.cl), or for Intel's subgroups in strips (intel/layout.cl).
    """

    def __init__(
        self, device: Device, stack: Sequence[Weight], format: PieceFormat, rows: tuple[slice, ...]
    ) -> None:
        matrices, gated = [matrix for each in rows for matrix in _select(stack, each)], len(rows) == 2
        self.format, self.rows = format, rows
        self.inputs = matrices[0].inputs
        self.first_output, self.outputs = rows[0].start, rows[0].stop - rows[0].start
        self.stacked = self.outputs * len(rows)
        self._half = self.stacked // 2 if gated else 0
        self.columns = 2 * round_up(self._half, 8) if gated else round_up(self.stacked, 16)
        self.width = self.format.width(self.inputs)
        self.strip_lanes = strip_lanes(device, format)
        if self.strip_lanes:
            self.columns = round_up(self.columns, STRIP)
            self.width = format.width(round_up(self.inputs, DEPTH_MULTIPLE))
        size = self.columns * self.width * self.format.piece_bytes
        self.pieces = device.zeros(size, f"a weight of {self.stacked:,} x {self.inputs:,}")
        self.packed_columns = np.arange(self.stacked)  # where each stacked output lies
        if gated:
            half, within = np.divmod(self.packed_columns, self._half)
            self.packed_columns = within // 8 * 16 + half * 8 + within % 8

        # The weights are stored divided by these.
        self.factors = np.ones(self.stacked, np.float32)
        if format.operand == "f16":
            self.factors = weight_factors(matrices)
        shared = (self.factors == self.factors[0]).all()
        self.shared_factor = self.factors[0] if shared else np.float32(1)
        self.column_factors = None if shared else device.upload(self.arrange(self.factors))
        self._pack(device, matrices)

        self.scales: cl.Buffer | None = None
        self.group_size = 0  # of inputs that share a scale; 0 for all of them
        if self.format.quantised:
            self.group_size = self.inputs // matrices[0].groups % self.inputs
            factors = np.split(self.factors, np.cumsum([each.outputs for each in matrices[:-1]], dtype=int))
            parts = [stored_scales(each, format, own) for each, own in zip(matrices, factors, strict=True)]
            scales = self._arrange_scales(np.concatenate(parts)).reshape(-1, 2)
            self.scales = device.upload(np.concatenate([stored_table(matrices[0], format), scales]))
        self.nbytes = size + (self.scales.size if self.scales else 0)

    def arrange(self, per_output: np.ndarray) -> np.ndarray:
        """Put values that go with the stacked outputs in the order of the packed columns."""
        arranged = np.zeros((self.columns, *per_output.shape[1:]), per_output.dtype)
        arranged[self.packed_columns] = per_output
        return arranged

    def _arrange_scales(self, scales: np.ndarray) -> np.ndarray:
        by_column = self.arrange(scales)
        if not self.strip_lanes:
            return by_column.swapaxes(0, 1)
        span = self.format.scale_span(self.group_size)
        spans = ceil_div(round_up(self.inputs, DEPTH_MULTIPLE), span) if span else 1
        padded = np.pad(by_column, [(0, 0), (0, spans - scales.shape[1]), (0, 0)])
        return padded.reshape(-1, STRIP, spans, 2).swapaxes(1, 2)

    def _pack(self, device: Device, matrices: Sequence[Weight]) -> None:
        chunk_rows = max(1, min(_CHUNK_ELEMENTS, device.caps.max_buffer // 8) // self.inputs)
        staging = device.uploader.pool.allocate(4 * self.inputs * min(chunk_rows, self.stacked))
        multipliers, first = device.upload(1 / self.factors), 0
        file, defines, row_items = "linear/pack.cl", self.format.defines(), self.width
        if self.strip_lanes:
            file, defines = "linear/intel/pack.cl", {**defines, "LANES": self.strip_lanes}
            row_items = round_up(self.inputs, DEPTH_MULTIPLE) // 16
        for matrix in matrices:
            sign_bit = 0 if self.format.has_table else matrix.sign_bit
            for start in range(0, matrix.outputs, chunk_rows):
                rows = slice(start, start + chunk_rows)
                chunk = matrix.values[rows] if self.format.quantised else matrix.select(rows).floats()
                source = "f16" if self.format.quantised else float_type_name(chunk.dtype, "a weight's type")
                program = device.build(file, defines={**defines, "SOURCE": source})
                device.write(staging, chunk)
                numbers = (len(chunk), self.inputs, self.width, first + start, self._half, sign_bit)
                arguments = [staging, multipliers, self.pieces, *map(np.int32, numbers)]
                size = round_up(len(chunk) * row_items, 64)
                replay(device.queue, [Launch(program, "pack_weights", arguments, (size,), (64,))])
            first += matrix.outputs


def _choose_format(matrices: Sequence[Weight], dtype: str) -> PieceFormat:
    """Codes stay codes where the kernels can scale them exactly; 16-bit floats stay 16 bits."""
    if format := format_for_codes(matrices, dtype):
        return format
    types = {each.select(slice(1)).floats().dtype for each in matrices}
    if dtype == "f32" and len(types) == 1:
        return PieceFormat(float_type_name(types.pop(), "a weight's type"), dtype)
    return PieceFormat(dtype, dtype)
