"""How large a cache to reserve."""

import re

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


def cache_blocks(
    decoder: PagedDecoder,
    caps: Capabilities,
    scratch_bytes: int,
    context_limit: int,
    num_blocks: int | None,
    cache_bytes: int | None,
) -> int:
    """The number of blocks asked for, or a default, once it is known that the device can hold them."""
    room = caps.global_memory - decoder.weight_bytes - scratch_bytes
    if cache_bytes is not None:
        num_blocks = cache_bytes // decoder.bytes_per_block
        if num_blocks == 0:
            raise CapacityError(
                f"a cache of {cache_bytes:,} bytes cannot hold one block of {decoder.bytes_per_block:,}"
            )
    elif num_blocks is None:
        # A device's own memory is there to be filled with batches; the host's has other uses.
        tokens, share = _MOST_DEFAULT_TOKENS, 0.5
        if caps.shares_host_memory:
            tokens, share = min(max(context_limit, _FEWEST_DEFAULT_TOKENS), tokens), 0.25
        num_blocks = max(
            1, min(-(-tokens // decoder.block_size), int(room * share) // decoder.bytes_per_block)
        )
    if num_blocks * decoder.bytes_per_block > room:
        raise CapacityError(
            f"{caps.name} has {describe_size(caps.global_memory)}, too little for weights of "
            f"{describe_size(decoder.weight_bytes)}, activations of {describe_size(scratch_bytes)} "
            f"and a cache of {describe_size(num_blocks * decoder.bytes_per_block)} ({num_blocks:,} blocks)"
        )
    return num_blocks
