"""Dividing attention among persistent work-groups ("workers"). Pure numpy, with no loop over sequences.

A job is one tile of query rows in one KV head, with all the keys that those rows can see. Jobs are either
dealt out whole, or laid end to end and cut into equal shares, which splits a few of them. The results are
items, as item.cl reads them.

All KV heads cost the same. So in decode, a team of workers takes one list of items for several heads side
by side, which makes the plan that many times smaller and quicker.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pagedcl.cl_kernels.arrays import highest, lowest
from pagedcl.cl_kernels.attention.geometry import MAX_POSITION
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
MIN_SHARE = 3  # a smaller share costs more to start and to merge than it saves
_SPLIT_COST = {False: 1, True: 5}  # writing and reducing parts, by whether tiles are wide
_NEARLY_ALL = 0.95  # of the workers: memory is as busy without the rest
_MIN_DEALT_WORKERS = 16  # fewer have little to gain from sharing keys
_MIN_ROUND = 16  # jobs dealt at once, which bounds the time that dealing takes
_SECTION_KEYS = 1 << 14  # few enough to stay in a GPU's last cache while their queries and results pass


class Sequences(NamedTuple):
    """Arrays with one entry for each sequence."""

    number: np.ndarray
    origin: np.ndarray  # see item.cl
    past: np.ndarray
    first_block: np.ndarray
    queries: np.ndarray
    keys: np.ndarray  # that the last query sees

    def select(self, chosen: np.ndarray) -> "Sequences":
        return Sequences(*(field[chosen] for field in self))


class Schedule(NamedTuple):
    items: np.ndarray  # int32 [count, ITEM_FIELDS]
    begins: np.ndarray  # team t has items[begins[t]:begins[t + 1]]
    parts: int  # partial results to be reduced, for each member of a team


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
    enough_workers: int = 0  # to keep the memory busy, if that takes fewer than there are
    min_share: int = MIN_SHARE

    @cached_property
    def team_size(self) -> int:
        """The most KV heads that can go side by side with few workers left over."""
        sizes = range(1, 2 if self.wide else self.kv_heads + 1)
        spare = (1 - _NEARLY_ALL) * self.workers
        return max(size for size in sizes if self.kv_heads % size == 0 and self.workers % size <= spare)

    @cached_property
    def teams(self) -> int:
        return self.workers // self.team_size

    @property
    def max_parts(self) -> int:
        return 2 * self.teams

    def max_items(self, tokens: int, sequences: int) -> int:
        tiles = tokens * self.group // self.rows + sequences
        return tiles * (self.kv_heads // self.team_size) + self.teams

    def steps(self, items: np.ndarray) -> np.ndarray:
        return (items[:, KEY_END] - (items[:, KEY_BEGIN] & ~15) + (self.keys - 1)) // self.keys

    def schedule(self, sequences: Sequences, reach: np.ndarray | None = None) -> Schedule:
        """With masks, `reach` is how many new keys the tokens up to each one of the step see."""
        jobs = self._jobs(sequences, reach)
        steps = self.steps(jobs)
        total, longest_job = int(steps.sum(dtype=np.int64)) + _ITEM_COST * len(jobs), highest(steps)
        teams = min(self.teams, max(len(jobs), total // self.min_share))
        # Whole jobs may take a little longer than equal shares: they need no parts, and share their keys.
        tolerable = 1.04 * total / teams + _SPLIT_COST[self.wide]
        if longest_job + _ITEM_COST <= tolerable:
            if len(jobs) <= teams:
                return Schedule(jobs, np.arange(len(jobs) + 1), 0)
            if self.wide and teams >= _MIN_DEALT_WORKERS:
                dealt, heaviest = self._deal(jobs, steps + _ITEM_COST)
                if heaviest <= tolerable:
                    return dealt
        alike = lowest(steps) + 1 >= longest_job
        if alike and _NEARLY_ALL * self.enough_workers <= len(jobs) * self.team_size <= self.enough_workers:
            return Schedule(jobs, np.arange(len(jobs) + 1), 0)
        # If a few teams less make the cuts fall alike in jobs of one length, each has fewer items.
        if parts_each := teams // len(jobs):
            in_step = len(jobs) * _fewest_shares(max(longest_job, 1), parts_each)
        else:
            in_step = _fewest_shares(len(jobs), teams)
        if alike and in_step >= _NEARLY_ALL * teams:
            teams = in_step
        return self._cut(jobs, steps, teams)

    def expand(self, schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
        """The items as each member of a team sees them (item.cl's item_at), and whose they are."""
        team = np.arange(len(schedule.begins) - 1).repeat(np.diff(schedule.begins))
        member = np.arange(self.team_size).repeat(len(team))
        items, workers = (
            np.tile(schedule.items, (self.team_size, 1)),
            np.tile(team, self.team_size) * self.team_size + member,
        )
        items[:, KV_HEAD] += member
        items[:, [PART, FIRST_PART]] += (member * schedule.parts * (items[:, PART] >= 0))[:, None]
        order = workers.argsort(kind="stable")
        return items[order], workers[order]

    def _jobs(self, sequences: Sequences, reach: np.ndarray | None) -> np.ndarray:
        rows, end = sequences.queries * self.group, sequences.keys
        first_row: np.ndarray | int = 0
        if highest(rows) > self.rows:
            counts = (rows + (self.rows - 1)) // self.rows
            owner = np.arange(len(rows)).repeat(counts)
            first_row = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * self.rows
            sequences, rows = sequences.select(owner), np.minimum(rows[owner] - first_row, self.rows)
            end = sequences.keys
            if self.causal:
                end = np.minimum(end, sequences.past + (first_row + rows + (self.group - 1)) // self.group)
            elif reach is not None:
                end = sequences.past + reach[sequences.origin + (first_row + rows - 1) // self.group]

        tiles = np.zeros((len(rows), len(ITEM_FIELDS)), np.int32)
        fields = tiles.T
        fields[SEQUENCE], fields[ORIGIN], fields[PAST], fields[FIRST_BLOCK] = sequences[:4]
        fields[FIRST_ROW], fields[ROWS], fields[KEY_END], fields[PART] = first_row, rows, end, -1
        if self.window < MAX_POSITION:
            begin = sequences.past + (first_row // self.group + (1 - self.window))
            fields[KEY_BEGIN] = np.minimum(np.maximum(begin, 0), end)
        if self.team_size == self.kv_heads:
            return tiles
        heads = np.arange(0, self.kv_heads, self.team_size)
        jobs = tiles.repeat(len(heads), axis=0)
        jobs.reshape(len(tiles), len(heads), -1)[:, :, KV_HEAD] = heads
        return jobs

    def _deal(self, jobs: np.ndarray, costs: np.ndarray) -> tuple[Schedule, int]:
        """Whole jobs in their running order, each to the least loaded. Also gives the heaviest load."""
        order = self._running_order(jobs, costs)
        costs = costs[order]
        takers, loads = np.empty(len(order), np.int64), np.zeros(self.workers, np.int64)
        dealt = 0
        while dealt < len(order):
            # Workers take one job each, up to the first who would still be busy when one of them is done.
            line = loads.argsort(kind="stable")[: len(order) - dealt]
            free = loads[line]
            done = free + costs[dealt : dealt + len(line)]
            ready = int(np.count_nonzero(free <= np.minimum.accumulate(done)))
            count = max(ready, min(_MIN_ROUND, len(line)))
            takers[dealt : dealt + count], loads[line[:count]] = line[:count], done[:count]
            dealt += count
        begins = np.concatenate([[0], np.bincount(takers, minlength=self.workers).cumsum()])
        return Schedule(jobs.take(order[takers.argsort(kind="stable")], axis=0), begins, 0), int(loads.max())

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

    def _cut(self, jobs: np.ndarray, steps: np.ndarray, teams: int) -> Schedule:
        cuts = _equal_shares(steps.astype(np.int32, copy=False).tobytes(), teams)
        if not cuts.part_count:
            return Schedule(jobs, cuts.begins, 0)
        items = jobs.repeat(cuts.items_each, axis=0)
        fields = items.T
        key = (fields[KEY_BEGIN][cuts.after] & ~15) + cuts.steps_before * self.keys
        fields[KEY_BEGIN][cuts.after] = fields[KEY_END][cuts.after - 1] = key
        fields[PART : PARTS + 1] = cuts.parts
        return Schedule(items, cuts.begins, cuts.part_count)


class _Cuts(NamedTuple):
    begins: np.ndarray  # of each team's items
    items_each: np.ndarray  # of each job
    after: np.ndarray  # the items that start at a cut inside a job
    steps_before: np.ndarray  # of that job
    parts: np.ndarray  # PART, FIRST_PART and PARTS of each item
    part_count: int


@lru_cache(maxsize=16)  # a decoding sequence gains a step only every few dozen tokens
def _equal_shares(steps_of_jobs: bytes, teams: int) -> _Cuts:
    """Where to cut the line of all jobs' steps."""
    steps = np.frombuffer(steps_of_jobs, np.int32)
    ends = np.add.accumulate(steps + _ITEM_COST, dtype=np.int64)
    total = int(ends[-1])
    cuts = -(np.arange(0, -total * teams - 1, -total) // teams)  # rounded up, past an item's own cost
    job = ends[:-1].searchsorted(cuts, "right")
    left = ends[job] - cuts  # steps of that job after the cut
    done = steps[job] - left
    inside = np.minimum(left, done) > total // (64 * teams)  # else the cut moves to the job's nearer end
    begins = np.add.accumulate(inside, dtype=np.int64) + job + ((done >= left) > inside)

    items_each = np.bincount(job[inside], minlength=len(steps)) + 1
    is_split = items_each > 1
    counts, (split_items,) = items_each[is_split], is_split.repeat(items_each).nonzero()
    parts = np.zeros((3, begins[-1]), np.int32)
    parts[0] = -1
    parts[0][split_items] = np.arange(len(split_items))
    parts[1][split_items] = (np.add.accumulate(counts) - counts).repeat(counts)
    parts[2][split_items] = counts.repeat(counts)
    return _Cuts(begins, items_each, begins[inside], done[inside], parts, len(split_items))


def _fewest_shares(count: int, shares: int) -> int:
    """Into how few shares `count` things divide with none larger than among `shares`."""
    return ceil_div(count, ceil_div(count, shares))
