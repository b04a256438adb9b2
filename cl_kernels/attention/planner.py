"""Dividing attention among persistent work-groups ("workers"). Pure numpy, with no loop over sequences.

A job is one tile of query rows in one KV head, with all the keys that those rows can see. Jobs are either
dealt out whole, or laid end to end and cut into equal shares, which splits a few of them. The results are
items, as item.cl reads them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pagedcl.cl_kernels.pieces import ceil_div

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
_ENOUGH_WORKERS = 0.95  # of all, to keep the memory busy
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
        # Whole jobs may take a little longer than equal shares: they need no parts, and share their keys.
        tolerable = 1.04 * int(ends[-1]) / workers + _SPLIT_COST[self.wide]
        longest_job = steps.max()
        if longest_job + _ITEM_COST <= tolerable:
            if len(jobs) <= workers:
                return Schedule(jobs, np.arange(len(jobs) + 1), 0)
            if self.wide:
                dealt, longest = self._deal(jobs, steps + _ITEM_COST)
                if longest <= tolerable:
                    return dealt
        # If a few workers less make the cuts fall alike in jobs of one length, each has fewer items.
        in_step = workers // len(jobs) * len(jobs) or ceil_div(len(jobs), ceil_div(len(jobs), workers))
        if in_step >= _ENOUGH_WORKERS * workers and steps.min() + 1 >= longest_job:
            workers = in_step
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
        """Whole jobs in rounds, the longest to the least loaded. Also gives the heaviest load."""
        order = self._running_order(jobs, costs)
        rounds = ceil_div(len(jobs), self.workers)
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

    def _running_order(self, jobs: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Jobs that share keys run together. Those that do not wait for memory, and are spread among them."""
        alone = (jobs[:, FIRST_ROW] == 0) & (jobs[:, ROWS] < self.rows)
        lone, sharing = np.flatnonzero(alone), np.flatnonzero(~alone)
        lone = lone[np.argsort(-costs[lone], kind="stable")]
        if not len(sharing):
            return lone
        # Heads go in sections whose keys fit the cache, counted from the end.
        portion = len(sharing) / len(jobs)
        sequence, head = jobs[sharing, SEQUENCE], jobs[sharing, KV_HEAD]
        lengths = np.zeros(sequence[-1] + 1, np.int64)
        lengths[sequence] = jobs[sharing, KEY_END]  # a sequence's last tile is its longest
        heads_after = (lengths.sum() - lengths.cumsum())[sequence] * self.kv_heads
        section = (heads_after + (self.kv_heads - 1 - head) * lengths[sequence]) // int(
            1 + portion * _SECTION_KEYS
        )
        enough = min(int(2 * portion * self.workers), len(sharing) - 1)  # for the last one to level the loads
        section[section <= np.partition(section, enough)[enough]] = 0
        sharing = sharing[np.argsort(-(section << 32 | costs[sharing]), kind="stable")]
        return np.insert(sharing, np.arange(len(lone)) * len(sharing) // max(len(lone), 1), lone)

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
