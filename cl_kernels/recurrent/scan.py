"""The gated delta rule and Mamba-2's scan, which are both scan.cl."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import whole_number
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.source import assemble
from pagedcl.cl_kernels.device.target import Source
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.pieces import PieceFormat, ceil_div
from pagedcl.cl_kernels.recurrent.layer import Recurrence, places_of
from pagedcl.cl_kernels.recurrent.plan import StatePlan
from pagedcl.cl_kernels.recurrent.tiling import Tiling
from pagedcl.errors import InputError


class DeltaRule(Recurrence):
    """`bind` takes query, key, value, log_decay, beta and out. The state is [heads, k_size, v_size].

    Several heads may share a query and a key. With an `epsilon`, those are first divided by
    sqrt(their sum of squares + epsilon). The query is multiplied by `scale`.
    """

    _corrects = True

    def __init__(
        self,
        device: Device,
        heads: int,
        key_heads: int,
        k_size: int,
        v_size: int,
        scale: float = 1.0,
        epsilon: float | None = None,
    ) -> None:
        sizes = {"heads": heads, "key_heads": key_heads, "k_size": k_size, "v_size": v_size}
        heads, key_heads, k_size, v_size = (whole_number(size, name, 1) for name, size in sizes.items())
        if heads % key_heads:
            raise InputError(f"{heads} heads cannot share {key_heads} keys evenly")
        self.device = device
        self.state_shape = (heads, k_size, v_size)
        self.widths = (key_heads * k_size, key_heads * k_size, heads * v_size, heads, heads, heads * v_size)
        self._heads, self._key_heads, self._k_size, self._v_size = heads, key_heads, k_size, v_size
        self._scale, self._epsilon = scale, epsilon
        self._tiling = tiling = Tiling.choose(device, k_size, v_size)
        self._bands = ceil_div(v_size, tiling.band_columns)
        self.bytes_per_slot = 4 * heads * tiling.rows * self._bands * tiling.band_columns

    def to_slots(self, states: np.ndarray) -> np.ndarray:
        rows, columns = self._tiling.rows, self._bands * self._tiling.band_columns
        padded = np.pad(states, [(0, 0), (0, 0), (0, rows - self._k_size), (0, columns - self._v_size)])
        return padded.reshape(len(states), *self._axes()).transpose(_SLOT_ORDER)

    def from_slots(self, slots: np.ndarray) -> np.ndarray:
        shape = np.take([len(slots), *self._axes()], _SLOT_ORDER)
        split = slots.reshape(shape).transpose(np.argsort(_SLOT_ORDER))
        rows, columns = self._tiling.rows, self._bands * self._tiling.band_columns
        return split.reshape(len(slots), self._heads, rows, columns)[:, :, : self._k_size, : self._v_size]

    def _axes(self) -> tuple[int, ...]:
        """A padded state, with its rows and its columns split up by who holds them."""
        tiling = self._tiling
        rows = tiling.held_quads, tiling.team_lanes, 4
        subgroups, subgroup_teams = tiling.work_group // tiling.lanes, tiling.lanes // tiling.team_lanes
        return self._heads, *rows, self._bands, subgroups, subgroup_teams, tiling.columns

    def _launch(self, plan: StatePlan, states: cl.Buffer, matrices: Sequence[Rows]) -> Launch:
        aligned = not any(size % 4 for size in (self._k_size, self._v_size, *places_of(matrices[:3])))
        defines = {
            **self._tiling.defines(self.device, plan.is_decode),
            "K_SIZE": self._k_size,
            "V_SIZE": self._v_size,
            "CORRECTS": self._corrects,
            "NORMALIZE": self._epsilon is not None,
            "ALIGNED": aligned,
        }
        counts = self._heads, self._heads // self._key_heads, plan.entries
        sizes = struct.pack("12q3i2f4x", *places_of(matrices), *counts, self._scale, self._epsilon or 0)
        arguments = [*(each.buffer for each in matrices), states, plan.buffer, sizes]
        program, group = self.device.compile(_source(self.device, *defines.items())), self._tiling.work_group
        across, chunks = self._heads * self._bands, plan.chunks_at_once
        if not plan.is_decode:  # among idle work-groups, two of a long prompt's would land on one core
            chunks = min(chunks, max(1, self.device.caps.cores // across))
        return Launch(program, "scan", arguments, (across * group, chunks), (group, 1))


# From [slot, head, held quad, team lane, row of the quad, band, subgroup, team of the subgroup, column].
_SLOT_ORDER = (0, 1, 5, 2, 4, 6, 3, 7, 8)


class SelectiveScan(DeltaRule):
    """`bind` takes x, b, c, log_decay, dt and out. The state is [heads, head_size, state_size].

    It is the delta rule without its correction, with c for the query, b for the key and x for the value.
    """

    _corrects = False

    def __init__(self, device: Device, heads: int, groups: int, head_size: int, state_size: int) -> None:
        super().__init__(device, heads, groups, state_size, head_size)
        self.state_shape = (heads, head_size, state_size)
        self.widths = (*self.widths[2::-1], *self.widths[3:])

    def to_slots(self, states: np.ndarray) -> np.ndarray:
        return super().to_slots(states.swapaxes(2, 3))

    def from_slots(self, slots: np.ndarray) -> np.ndarray:
        return super().from_slots(slots).swapaxes(2, 3)

    def _launch(self, plan: StatePlan, states: cl.Buffer, matrices: Sequence[Rows]) -> Launch:
        x, b, c, *others = matrices
        return super()._launch(plan, states, [c, b, x, *others])


@lru_cache(maxsize=256)
def _source(device: Device, *defines: tuple[str, bool | int | float | str]) -> Source:
    """The kernel multiplies no tiles: of the back end it takes only lanes, exchanges and copies."""
    backend = device.backend
    for_f32 = backend.for_operand("f32")
    machine = for_f32.headers[0] if backend.lanes > 1 else "recurrent/one_lane.cl"
    shared = {**for_f32.defines(device.caps), "LANES": backend.lanes, **PieceFormat("f16", "f16").defines()}
    text = assemble(machine, "recurrent/scan.cl", defines={**shared, **dict(defines)})
    return Source(text, for_f32.options(device.caps))
