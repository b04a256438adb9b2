"""How scan.cl divides a head's state among work-items, and its tokens into stages."""

from dataclasses import dataclass

from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.device.target import Target
from pagedcl.cl_kernels.pieces import ceil_div, round_up
from pagedcl.errors import CapacityError

_HELD_ROWS = 16  # more rows a lane mean fewer exchanges, but fewer lanes to fill a GPU with one prompt


@dataclass(frozen=True)
class Tiling:
    """teams.cl explains the terms. They decide a slot's layout, so all of a layer's programs share them."""

    lanes: int
    team_lanes: int
    held_quads: int
    columns: int
    work_group: int

    @classmethod
    def choose(cls, target: Target, k_size: int, v_size: int) -> "Tiling":
        lanes = target.backend.lanes
        if lanes == 1 and not target.caps.is_gpu:  # a row of 16 columns is a vector, and the state fits in L1
            return cls(1, 1, ceil_div(k_size, 4), 16, 1)
        team_lanes = min(lanes, _power_of_two(ceil_div(k_size, _HELD_ROWS)))
        columns = 2
        # Four warps are one for each scheduler of an NVIDIA multiprocessor.
        work_group = min(
            128, max(2 * team_lanes, lanes, _power_of_two(ceil_div(v_size, columns)) * team_lanes)
        )
        work_group = min(work_group, _power_of_two(target.caps.max_work_group + 1) // 2)
        return cls(lanes, team_lanes, ceil_div(k_size, 4 * team_lanes), columns, work_group)

    @property
    def rows(self) -> int:
        """K_SIZE with its padding."""
        return 4 * self.held_quads * self.team_lanes

    @property
    def band_columns(self) -> int:
        return self.work_group // self.team_lanes * self.columns

    def defines(self, target: Target, is_decode: bool) -> Defines:
        caps = target.caps
        token_bytes = round_up(4 * (2 * self.rows + self.band_columns + 6), 4 * max(4, self.columns))
        if token_bytes > caps.local_memory:
            raise CapacityError(
                f"a recurrent state of {self.rows:,} rows does not fit {caps.name}'s local memory"
            )
        # Where copies are asynchronous, one work-group must hide its own waits. Elsewhere its neighbours do,
        # so it leaves them most of the local memory.
        copies_ahead = target.backend.for_operand("f32").machine == "machine_nvidia"
        stages, room = (2, 40 << 10) if copies_ahead else (1, min(caps.local_memory, 10 << 10))
        tokens = min(16, _power_of_two(room // (stages * token_bytes) + 1) // 2)
        if not tokens or (is_decode and caps.is_gpu):
            stages, tokens = 1, 1
        return {
            "TEAM_LANES": self.team_lanes,
            "HELD_QUADS": self.held_quads,
            "COLUMNS": self.columns,
            "WORK_GROUP": self.work_group,
            "STAGES": stages,
            "STAGE_TOKENS": tokens,
            "TOKENS_AT_ONCE": min(tokens, self._tokens_at_once()),
            "CHAINS": 2 if self.lanes == 1 else 1,
        }

    def _tokens_at_once(self) -> int:
        """As many as the registers have room for, which grow with the subgroup."""
        if self.lanes == 1 or 4 * self.held_quads > _HELD_ROWS:
            return 1
        return self.lanes // 4


def _power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
