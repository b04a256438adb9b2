"""Dividing attention among persistent work-groups ("workers"). Pure numpy, with no loop over sequences.

A job is one tile of query rows in one KV head, with all the keys that those rows can see. Jobs are either
dealt out whole, or laid end to end and cut into equal shares, which splits a few of them. The results are
items, as item.cl reads them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ITEM_FIELDS = (
    "origin", "past", "first_block", "first_row", "rows", "kv_head",
    "key_begin", "key_end", "part", "first_part", "parts", "sequence",
)  # fmt: skip
ORIGIN, PAST, FIRST_BLOCK, FIRST_ROW, ROWS, KV_HEAD, KEY_BEGIN, KEY_END, PART, FIRST_PART, PARTS, SEQUENCE = (
    range(12)
)

# Costs count in steps of the kernel's loop over keys.
_ITEM_COST = 1  # staging the queries, and writing the result
_MIN_SHARE = 3  # a smaller share costs more to start and to merge than it saves
_SPLIT_COST = {False: 1, True: 5}  # writing and reducing parts, by whether tiles are wide
_SECTION_KEYS = 1 << 15  # about as many keys and values as stay in a GPU's last cache


class Sequences(NamedTuple):
    """Arrays with one entry for each sequence."""

    index: np.ndarray
    origin: np.ndarray  # see item.cl
    past: np.ndarray
    first_block: np.ndarray
    queries: np.ndarray
    keys: np.ndarray

    def select(self, chosen: np.ndarray) -> "Sequences":
        return Sequences(*(field[chosen] for field in self))


class Schedule(NamedTuple):
    items: np.ndarray  # int32 [count, ITEM_FIELDS]
    begins: np.ndarray  # worker w has items[begins[w]:begins[w + 1]]
    parts: int  # partial results to be reduced


@dataclass(frozen=True)
class Planner:
    group: int
    kv_heads: int
    rows: int  # of a tile
    keys: int  # of a step
    workers: int
    wide: bool
    causal: bool
    window: int

    def schedule(self, sequences: Sequences) -> Schedule:
        tiles = self._tiles(sequences)
        jobs, steps = tiles.repeat(self.kv_heads, axis=0), self.steps(tiles).repeat(self.kv_heads)
        jobs.reshape(-1, self.kv_heads, len(ITEM_FIELDS))[:, :, KV_HEAD] = np.arange(self.kv_heads)

        ends = (steps + _ITEM_COST).cumsum()
        workers = min(self.workers, max(len(jobs), int(ends[-1]) // _MIN_SHARE))
        worth_splitting = int(ends[-1]) / workers + _SPLIT_COST[self.wide]
        if steps.max() + _ITEM_COST <= worth_splitting:
            if len(jobs) <= workers:
                return Schedule(jobs, np.arange(len(jobs) + 1), 0)
            if self.wide:
                dealt, longest = self._deal(jobs, steps + _ITEM_COST)
                if longest <= 1.05 * worth_splitting:  # whole jobs also share their keys better
                    return dealt
        return self._cut(jobs, steps, ends, workers)

    def steps(self, items: np.ndarray) -> np.ndarray:
        return (items[:, KEY_END] - (items[:, KEY_BEGIN] & ~15) + (self.keys - 1)) // self.keys

    def max_items(self, tokens: int, sequences: int) -> int:
        tiles = tokens * self.group // self.rows + sequences
        return tiles * self.kv_heads + self.workers

    @property
    def max_parts(self) -> int:
        return 2 * self.workers

    def _tiles(self, sequences: Sequences) -> np.ndarray:
        """The jobs of KV head 0."""
        rows = sequences.queries * self.group
        first_row: np.ndarray | int = 0
        if rows.max() > self.rows:
            counts = (rows + (self.rows - 1)) // self.rows
            owner = np.arange(len(rows)).repeat(counts)
            first_row = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * self.rows
            sequences, rows = sequences.select(owner), np.minimum(rows[owner] - first_row, self.rows)

        tiles = np.zeros((len(rows), len(ITEM_FIELDS)), np.int32)
        tiles[:, SEQUENCE] = sequences.index
        tiles[:, ORIGIN] = sequences.origin
        tiles[:, PAST] = sequences.past
        tiles[:, FIRST_BLOCK] = sequences.first_block
        tiles[:, FIRST_ROW] = first_row
        tiles[:, ROWS] = rows
        tiles[:, PART] = -1
        end = sequences.keys
        if self.causal:
            end = np.minimum(end, sequences.past + (first_row + rows + (self.group - 1)) // self.group)
        tiles[:, KEY_END] = end
        begin = sequences.past + (first_row // self.group + (1 - self.window))
        tiles[:, KEY_BEGIN] = np.minimum(np.maximum(begin, 0), end)
        return tiles

    def _deal(self, jobs: np.ndarray, costs: np.ndarray) -> tuple[Schedule, int]:
        """Whole jobs in rounds, the longest to the least loaded. Also gives the heaviest load.

        Heads go in sections, so that workers read the same keys at about the same time.
        """
        sequence, head = jobs[:, SEQUENCE], jobs[:, KV_HEAD]
        lengths = np.zeros(sequence[-1] + 1, np.int64)
        lengths[sequence] = jobs[:, KEY_END]  # a sequence's last tile is its longest
        keys_after = (lengths.sum() - lengths.cumsum()) * self.kv_heads
        section = (keys_after[sequence] + (self.kv_heads - 1 - head) * lengths[sequence]) // _SECTION_KEYS
        # The last section needs jobs enough to level the loads.
        enough = min(2 * self.workers, len(jobs) - 1)
        section[section <= np.partition(section, enough)[enough]] = 0
        order = np.argsort(-(section << 32 | costs), kind="stable")

        rounds = -(-len(jobs) // self.workers)
        dealt = np.full((rounds * self.workers), -1)
        dealt[: len(jobs)] = order
        dealt = dealt.reshape(rounds, self.workers)
        round_costs = np.where(dealt < 0, 0, costs[dealt])
        ranking = np.argsort(-round_costs, axis=1, kind="stable")
        dealt, round_costs = (
            np.take_along_axis(dealt, ranking, 1),
            np.take_along_axis(round_costs, ranking, 1),
        )
        hands, loads = np.empty((self.workers, rounds), np.int64), np.zeros(self.workers, np.int64)
        for turn in range(rounds):
            takers = loads.argsort(kind="stable")
            hands[takers, turn] = dealt[turn]
            loads[takers] += round_costs[turn]
        held = hands >= 0
        begins = np.concatenate([[0], held.sum(axis=1).cumsum()])
        return Schedule(jobs.take(hands[held], axis=0), begins, 0), int(loads.max())

    def _cut(self, jobs: np.ndarray, steps: np.ndarray, ends: np.ndarray, workers: int) -> Schedule:
        """Equal shares of the line of all steps. `ends` is where each job ends on it."""
        cuts = np.arange(workers + 1) * int(ends[-1]) // workers
        job = ends[:-1].searchsorted(cuts, "right")
        left = ends[job] - cuts  # steps of that job after the cut
        done = steps[job] - left
        sliver = int(ends[-1]) // (64 * workers)  # not worth a split: the cut moves to the nearer end
        inside = np.minimum(left, done) > sliver
        at_end = ~inside & (done >= left)
        begins = job + at_end + inside.cumsum()

        split, after = job[inside], begins[inside]  # each inner cut's job, and the item that it starts
        pieces = np.bincount(split, minlength=len(jobs)) + 1
        items = jobs.repeat(pieces, axis=0)
        if not len(split):
            return Schedule(items, begins, 0)
        key = (jobs[split, KEY_BEGIN] & ~15) + done[inside] * self.keys
        items[after, KEY_BEGIN] = items[after - 1, KEY_END] = key

        counts = pieces[pieces > 1]
        parts = np.flatnonzero((pieces > 1).repeat(pieces))
        items[parts, PART] = np.arange(len(parts))
        items[parts, FIRST_PART] = (counts.cumsum() - counts).repeat(counts)
        items[parts, PARTS] = counts.repeat(counts)
        return Schedule(items, begins, len(parts))
