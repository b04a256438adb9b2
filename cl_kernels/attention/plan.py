"""The plan of a paged step: its schedules, its masks, and what its layers share besides."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from pagedcl.cl_kernels.attention.block_table import BlockTable
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.kernel import Operand, Operands
from pagedcl.cl_kernels.attention.key_scores import score_table, table_bytes
from pagedcl.cl_kernels.attention.masks import Masks, most_packed_ints
from pagedcl.cl_kernels.attention.planner import Sequences
from pagedcl.cl_kernels.attention.schedules import (
    NOTHING,
    Pass,
    Room,
    Schedules,
    allocate_workspace,
    schedule_passes,
)
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.launch import Launch


class PlanKey(NamedTuple):
    """Layers with equal keys can share a plan."""

    device: Device
    geometry: Geometry
    window: int
    workers: int | None


class Sizes(NamedTuple):
    """Of a step, or the most that a reserved plan takes."""

    tokens: int
    sequences: int
    blocks: int
    tokens_in_a_mask: int


class Step(NamedTuple):
    """What a plan is made from, checked."""

    sequences: Sequences
    slots: np.ndarray  # of the new tokens
    blocks: np.ndarray  # none, if a BlockTable has them
    largest_block: int
    masks: Masks | None
    score_windows: np.ndarray | int

    @property
    def sizes(self) -> Sizes:
        largest_mask = self.masks.largest if self.masks else 0
        return Sizes(len(self.slots), len(self.sequences.past), len(self.blocks), largest_mask)


@dataclass
class _Scratch:
    buffer: cl.Buffer


_scratches: "weakref.WeakValueDictionary[Hashable, _Scratch]" = weakref.WeakValueDictionary()


class Plan:
    """Who computes what in one step. `PagedAttention.plan` and `reserve_plan` make one.

    A cache with longer keys (digits.py) has other kernels. Their schedules are made when a layer first needs
    them, and so is the table for scores. From then on, each `fill` renews them too.
    """

    def __init__(
        self,
        key: PlanKey,
        passes_of: Callable[[Geometry, bool], list[Pass]],  # for stored sizes, without or with masks
        table: BlockTable | None,
        step: Step,
        bounds: Sizes | None = None,
    ) -> None:
        self.key, self.device, self.table, self.bounds = key, key.device, table, bounds
        self.room = bounds or step.sizes
        self._passes_of = passes_of
        self._schedules: dict[Geometry, Schedules] = {}
        self._scratch: dict[Hashable, _Scratch] = {}
        self._score_table: cl.Buffer | None = None
        self._masks: cl.Buffer | None = None
        if self.room.tokens_in_a_mask:
            most = most_packed_ints(self.room.tokens, self.room.tokens_in_a_mask)
            self._masks = allocate_workspace(
                self.device, 4 * (len(step.masks.packed) if step.masks else most)
            )
        self.fill(step)
        own = self._schedules[key.geometry]
        self.buffer = own.buffer
        """Begins with the slots of the new tokens, and -1 for the rest of its room."""
        self.blocks = (table.buffer, 0) if table else own.blocks
        self.nbytes = own.nbytes + (self._masks.size if self._masks else 0)
        """The size of the workspace on the device."""

    @property
    def tokens(self) -> int:
        return len(self.step.slots)

    @property
    def is_for_decode(self) -> bool:
        """Whether it was reserved for the decode kernel alone."""
        return self.bounds is not None and self.bounds.tokens <= self.bounds.sequences

    @property
    def keys(self) -> int:
        """Cached and new, of all sequences: how many scores there are."""
        return int(self.step.sequences.keys.sum())

    def fill(self, step: Step) -> None:
        self.step = step
        self.table_generation = self.table.generation if self.table else 0
        if self._score_table:
            self._send_score_table(self._score_table)
        for geometry in self._schedules or [self.key.geometry]:
            self._schedule(geometry)
        if step.masks:
            self._send(self._masks, step.masks.packed)

    def launches(self, stored: Geometry, scoring: Scoring, operands: Operands) -> list[Launch]:
        if stored not in self._schedules:
            self._schedule(stored)
        return self._schedules[stored].launches(scoring, operands, self.with_masks(operands), self.blocks)

    def with_masks(self, operands: Operands) -> Operands:
        return operands._replace(mask=Operand(self._masks), mask_type="new") if self._masks else operands

    def score_table(self) -> cl.Buffer:
        if not self._score_table:
            buffer = allocate_workspace(self.device, table_bytes(self.room.sequences))
            self._send_score_table(buffer)
            self._score_table = buffer
        return self._score_table

    def scratch(self, purpose: str, size: int) -> cl.Buffer:
        """Memory for one layer's launches at a time. All plans that ask for as many bytes share it."""
        key = self.device, purpose, size
        shared = _scratches.get(key) or _Scratch(allocate_workspace(self.device, size))
        self._scratch[key] = _scratches[key] = shared
        return shared.buffer

    def items(self) -> np.ndarray:
        """Each worker's items in running order: item.cl's fields, and `worker`, `wide` and `steps`."""
        return self._schedules[self.key.geometry].items()

    def _schedule(self, geometry: Geometry) -> None:
        step, known = self.step, self._schedules.get(geometry)
        passes = known.passes if known else self._passes(geometry)
        if self._masks:
            half = len(passes) // 2
            is_masked = step.masks.is_masked if step.masks else np.zeros(len(step.sequences.past), bool)
            reach = step.masks.reach if step.masks else None
            schedules = schedule_passes(passes[:half], step.sequences.select(~is_masked))
            schedules += schedule_passes(passes[half:], step.sequences.select(is_masked), reach)
        else:
            schedules = schedule_passes(passes, step.sequences)
        has_lists = geometry is self.key.geometry  # the others read its slots and blocks
        if not known:
            rooms = (
                [self._room_for(each) for each in passes] if self.bounds else list(map(Room.of, schedules))
            )
            lists = (self.room.tokens, self.room.blocks) if has_lists else (0, 0)
            known = self._schedules[geometry] = Schedules(self.device, passes, rooms, *lists)
        known.fill(schedules, *((step.slots, step.blocks) if has_lists else (NOTHING, NOTHING)))

    def _passes(self, geometry: Geometry) -> list[Pass]:
        count = 1 if self.is_for_decode else 2
        masked = self._passes_of(geometry, True)[:count] if self._masks else []
        return self._passes_of(geometry, False)[:count] + masked

    def _room_for(self, each: Pass) -> Room:
        planner, (tokens, sequences, *_) = each.planner, self.room
        # Beside a wide pass, the narrow one gets a tile's worth of tokens from each sequence at most.
        most = tokens if planner.wide else sequences * max(1, planner.rows // planner.group)
        return Room(
            planner.teams, planner.max_items(min(most, tokens), min(sequences, tokens)), planner.max_parts
        )

    def _send_score_table(self, buffer: cl.Buffer) -> None:
        step, key = self.step, self.key
        self._send(
            buffer,
            score_table(step.sequences, step.masks, step.score_windows, key.geometry.group, key.window),
        )

    def _send(self, buffer: cl.Buffer, ints: np.ndarray) -> None:
        self.device.uploader.send(buffer, len(ints), lambda memory: np.copyto(memory, ints))
