"""How large a cache to reserve."""

import re

from pagedcl.cache.groups import most_blocks_held
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.engine.options import checked_number
from pagedcl.errors import CapacityError, InputError
from pagedcl.runtime.decoder import PagedDecoder

_MOST_DEFAULT_TOKENS = 131_072
_FEWEST_DEFAULT_TOKENS = 4096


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


class CacheBudget:
    """To the user, a block is its tokens in every layer. That is one of the pool's for each group."""

    def __init__(self, decoder: PagedDecoder, caps: Capabilities, scratch_bytes: int) -> None:
        self._decoder, self._caps, self._scratch_bytes = decoder, caps, scratch_bytes
        self._groups = len(decoder.windows)
        self._bytes_per_block = self._groups * decoder.bytes_per_block
        self._room = caps.global_memory - decoder.weight_bytes - scratch_bytes

    def blocks_in(self, cache_bytes: int) -> int:
        if cache_bytes < self._bytes_per_block:
            raise CapacityError(
                f"a cache of {cache_bytes:,} bytes cannot hold one block of {self._bytes_per_block:,}"
            )
        return cache_bytes // self._bytes_per_block

    def default_blocks(self, context_limit: int, step_tokens: int) -> int:
        """A device's own memory is there to be filled with batches; the host's has other uses."""
        size = self._decoder.block_size
        wanted, share = _MOST_DEFAULT_TOKENS // size, 0.5
        if self._caps.shares_host_memory:
            length = min(context_limit, _MOST_DEFAULT_TOKENS)
            held = most_blocks_held(self._decoder.windows, size, length, step_tokens)
            wanted, share = max(-(-held // self._groups), _FEWEST_DEFAULT_TOKENS // size), 0.25
        return max(1, min(wanted, int(self._room * share) // self._bytes_per_block))

    def pool_size(self, num_blocks: int) -> int:
        """The pool's blocks for this many of the user's, once it is known that the device can hold them."""
        if (size := num_blocks * self._bytes_per_block) > self._room:
            raise CapacityError(
                f"{self._caps.name} has {describe_size(self._caps.global_memory)}, too little for weights of "
                f"{describe_size(self._decoder.weight_bytes)}, "
                f"activations of {describe_size(self._scratch_bytes)} "
                f"and a cache of {describe_size(size)} ({num_blocks:,} blocks)"
            )
        return num_blocks * self._groups
