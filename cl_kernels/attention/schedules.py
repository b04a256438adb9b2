"""The schedules of one step on the device, in one buffer that one copy fills.

The buffer holds int32 sections, each aligned to 128 bytes:

    slots of the new tokens | for each kernel: teams' first items, counters, items | block list
"""

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.arrays import highest, lowest
from pagedcl.cl_kernels.attention.kernel import AttentionKernel, Operands, Sections
from pagedcl.cl_kernels.attention.planner import ITEM_FIELDS, Planner, Schedule, Sequences
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Gate, Launch
from pagedcl.cl_kernels.pieces import round_up
from pagedcl.errors import CapacityError

NOTHING = np.zeros(0, np.int32)
_IDLE = Schedule(np.zeros((0, len(ITEM_FIELDS)), np.int32), np.zeros(1, np.int32), 0)
_ALIGNMENT = 32  # ints


class Pass(NamedTuple):
    """One kernel's share of a plan."""

    kernel: AttentionKernel
    planner: Planner
    masked: bool = False  # whether it takes the sequences that have a mask among their new tokens


class Room(NamedTuple):
    """What a plan keeps free for one pass."""

    teams: int
    items: int
    parts: int  # for each member of a team

    @classmethod
    def of(cls, schedule: Schedule) -> "Room":
        """Just what this schedule takes."""
        return cls(len(schedule.begins) - 1, len(schedule.items), schedule.parts)


def schedule_passes(
    passes: list[Pass], sequences: Sequences, reach: np.ndarray | None = None
) -> list[Schedule]:
    """Sequences whose rows fit a narrow tile go to the first pass, and the others to the last."""
    narrow = passes[0].planner
    limit = max(1, narrow.rows // narrow.group) if len(passes) > 1 else 2**31
    if len(sequences.queries) and 0 < lowest(sequences.queries) <= highest(sequences.queries) <= limit:
        return [narrow.schedule(sequences, reach), *[_IDLE] * (len(passes) - 1)]  # nothing to sort out
    is_wide = sequences.queries > limit
    if passes[-1].kernel.tiling.asynchronous and is_wide.any():
        # That kernel also decodes as fast as memory allows, and prefill then uses the idle matrix units.
        is_wide = sequences.queries > 0
    shares = (~is_wide & (sequences.queries > 0), is_wide)
    return [
        each.planner.schedule(sequences.select(share), reach) if share.any() else _IDLE
        for each, share in zip(passes, shares, strict=False)
    ]


class Schedules:
    def __init__(
        self, device: Device, passes: list[Pass], rooms: list[Room], slots: int = 0, blocks: int = 0
    ) -> None:
        self.device = device
        self.passes = passes
        self._slot_room = slots
        self._rooms = rooms
        self._schedules = [_IDLE] * len(passes)
        self._gates = [(Gate(), Gate()) for _ in passes]  # of each kernel, and of its reduction

        self._sections: list[tuple[int, int, int]] = []
        end, part_bytes = round_up(slots, _ALIGNMENT), 0
        for (kernel, planner, _), room in zip(passes, rooms, strict=True):
            parts = room.parts * planner.team_size
            counters = end + round_up(room.teams + 1, _ALIGNMENT)
            items = counters + round_up(parts, _ALIGNMENT)
            self._sections.append((end, items, counters))
            # workers.cl reads the item with its team's number before it knows if there is one.
            end = items + round_up(max(room.items, room.teams) * len(ITEM_FIELDS), _ALIGNMENT)
            part_bytes = max(part_bytes, 4 * parts * kernel.part_floats)
        self._blocks_at = end
        self._lines = min(end + blocks + _ALIGNMENT - 1, 1 << 15) // _ALIGNMENT  # that kernels prefetch
        self.nbytes = 4 * (end + blocks) + part_bytes
        self.buffer = allocate_workspace(device, 4 * (end + blocks))
        self.blocks = self.buffer, end  # and where the block list starts in it
        self._parts = allocate_workspace(device, part_bytes) if part_bytes else None  # the passes run in turn

    def fill(
        self, schedules: list[Schedule], slots: np.ndarray = NOTHING, blocks: np.ndarray = NOTHING
    ) -> None:
        def write(memory: np.ndarray) -> None:
            memory[: len(slots)] = slots
            memory[len(slots) : self._slot_room] = -1
            for schedule, room, sections in zip(schedules, self._rooms, self._sections, strict=True):
                begins, items, counters = sections
                if room.teams:
                    memory[begins : begins + len(schedule.begins)] = schedule.begins
                    memory[begins + len(schedule.begins) : counters] = len(schedule.items)  # idle teams
                    memory[counters:items] = 0
                    memory[items : items + schedule.items.size] = schedule.items.ravel()
            memory[self._blocks_at :] = blocks

        self.device.uploader.send(self.buffer, self._blocks_at + len(blocks), write)
        self._schedules = schedules
        for schedule, (attending, reducing) in zip(schedules, self._gates, strict=True):
            attending.is_open, reducing.is_open = len(schedule.items) > 0, schedule.parts > 0

    def launches(
        self,
        scoring: Scoring,
        plain: Operands,
        masked: Operands | None = None,
        block_list: tuple[cl.Buffer, int] | None = None,
    ) -> list[Launch]:
        blocks, blocks_at = block_list or self.blocks
        launches = []
        for (kernel, planner, is_masked), room, starts, gates in zip(
            self.passes, self._rooms, self._sections, self._gates, strict=True
        ):
            if room.teams:
                operands = masked if masked and is_masked else plain
                sections = Sections(*starts, blocks_at, planner.team_size, room.parts, self._lines)
                workers, parts = room.teams * planner.team_size, self._parts if room.parts else None
                bound = kernel.launches(scoring, operands, self.buffer, blocks, sections, workers, parts)
                for launch, gate in zip(bound, gates, strict=False):
                    launch.gate = gate
                launches += bound
        return launches

    def items(self) -> np.ndarray:
        tables = []
        for (_, planner, _), schedule in zip(self.passes, self._schedules, strict=True):
            items, workers = planner.expand(schedule)
            tables.append(
                np.column_stack([items, workers, np.full(len(items), planner.wide), planner.steps(items)])
            )
        columns = [(name, np.int32) for name in (*ITEM_FIELDS, "worker", "wide", "steps")]
        return np.concatenate(tables).astype(np.int32).view(columns).reshape(-1)


def allocate_workspace(device: Device, size: int) -> cl.Buffer:
    caps = device.caps
    if size > caps.max_buffer:
        raise CapacityError(
            f"a plan's workspace needs {size:,} bytes; {caps.name} allows {caps.max_buffer:,} at once"
        )
    try:
        return device.uploader.pool.allocate(size)
    except cl.Error as error:
        raise CapacityError(f"{caps.name} has no room for the plan's workspace ({size:,} bytes)") from error
