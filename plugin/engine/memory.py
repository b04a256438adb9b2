"""How large a cache to reserve."""

import re
from typing import NamedTuple

from pagedcl.cache.groups import most_blocks_held
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.engine.options import checked_number
from pagedcl.errors import CapacityError, InputError
from pagedcl.runtime.decoder import PagedDecoder

_MOST_DEFAULT_TOKENS = 131_072
_FEWEST_DEFAULT_TOKENS = 4096
SLOTS_WITH_SNAPSHOTS = 4  # for each sequence: its state, and one snapshot of each kind
_FEWEST_DEFAULT_SLOTS = 16


def parse_size(name: str, size: int | str) -> int:
    """Bytes, given their number or a size such as "512MiB" or "1.5 GB"."""
    if not isinstance(size, str):
        return checked_number(name, size, int, 1)
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", size.strip().upper())
    if not match:
        raise InputError(f"{name} must be a size such as 512MiB or 2GB, not {size!r}")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def describe_size(size: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size:.0f} bytes"


class CacheSize(NamedTuple):
    blocks: int  # of the pool
    slots: int  # 0 for a model without recurrent layers


class CacheBudget:
    """To the user, a block is its tokens in every layer. That is one of the pool's for each group.

    A `draft` model gets as many blocks.
    Blocks and state slots come out of the same bytes. Unless the user counts them, slots take at most half.
    """

    def __init__(
        self,
        decoder: PagedDecoder,
        caps: Capabilities,
        scratch_bytes: int,
        num_slots: int | None,
        useful_slots: int,
        draft: PagedDecoder | None = None,
    ) -> None:
        self._decoder, self._caps, self._scratch_bytes = decoder, caps, scratch_bytes
        self._num_slots, self._useful_slots = num_slots, useful_slots
        self._groups = len(decoder.windows)
        models = [decoder, draft] if draft else [decoder]
        self.bytes_per_block = sum(len(model.windows) * model.bytes_per_block for model in models)
        self.weight_bytes = sum(model.weight_bytes for model in models)
        self._room = caps.global_memory - self.weight_bytes - scratch_bytes
        # A device's own memory is there to be filled with batches; the host's has other uses.
        self._share = 0.25 if caps.shares_host_memory else 0.5

    def of_bytes(self, cache_bytes: int) -> CacheSize:
        slots = self._slots_in(cache_bytes)
        state_bytes = slots * self._decoder.bytes_per_slot
        if cache_bytes < self.bytes_per_block + state_bytes:
            raise CapacityError(
                f"a cache of {cache_bytes:,} bytes cannot hold one block of {self.bytes_per_block:,}"
                + (f" and recurrent state of {state_bytes:,}" if slots else "")
            )
        return self._checked((cache_bytes - state_bytes) // self.bytes_per_block, slots)

    def of_blocks(self, num_blocks: int) -> CacheSize:
        return self._checked(num_blocks, self._slots_beside(num_blocks))

    def default(self, context_limit: int, step_tokens: int) -> CacheSize:
        size = self._decoder.block_size
        wanted = _MOST_DEFAULT_TOKENS // size
        if self._caps.shares_host_memory:
            length = min(context_limit, _MOST_DEFAULT_TOKENS)
            held = most_blocks_held(self._decoder.windows, size, length, step_tokens)
            wanted = max(-(-held // self._groups), _FEWEST_DEFAULT_TOKENS // size)
        slots = self._slots_beside(wanted)
        left = int(self._room * self._share) - slots * self._decoder.bytes_per_slot
        return self._checked(max(1, min(wanted, left // self.bytes_per_block)), slots)

    def _slots_beside(self, num_blocks: int) -> int:
        block_bytes, budget = num_blocks * self.bytes_per_block, int(self._room * self._share)
        if self._caps.shares_host_memory:
            budget = min(budget, 2 * max(block_bytes, _FEWEST_DEFAULT_SLOTS * self._decoder.bytes_per_slot))
        if block_bytes < self._room:  # otherwise there will be fewer blocks, or none
            budget = min(budget, self._room - block_bytes)
        return self._slots_in(budget)

    def _slots_in(self, budget: int) -> int:
        if not self._decoder.bytes_per_slot:
            return 0
        fitting = min(budget // 2 // self._decoder.bytes_per_slot, self._decoder.most_slots)
        return self._num_slots or max(1, min(self._useful_slots, fitting))

    def _checked(self, num_blocks: int, slots: int) -> CacheSize:
        size = num_blocks * self.bytes_per_block + slots * self._decoder.bytes_per_slot
        if size > self._room:
            parts = f"{num_blocks:,} blocks" + (f" and {slots:,} state slots" if slots else "")
            raise CapacityError(
                f"{self._caps.name} has {describe_size(self._caps.global_memory)}, too little for weights of "
                f"{describe_size(self.weight_bytes)}, "
                f"activations of {describe_size(self._scratch_bytes)} "
                f"and a cache of {describe_size(size)} ({parts})"
            )
        return CacheSize(num_blocks * self._groups, slots)
