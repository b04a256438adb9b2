"""The names by which the prefix cache knows a sequence's blocks."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import sha256


@dataclass
class PrefixHashes:
    """For each full block, a SHA-256 of the salt and of all the tokens up to the block's end."""

    block_size: int
    salt: str | None = None
    digests: list[bytes] = field(default_factory=list)
    _unhashed: array = field(default_factory=lambda: array("i"))

    def extend(self, tokens: Iterable[int]) -> None:
        unhashed, size = self._unhashed, self.block_size
        unhashed.extend(tokens)
        if len(unhashed) < size:
            return
        digest = self.digests[-1] if self.digests else sha256(ascii(self.salt).encode()).digest()
        for end in range(size, len(unhashed) + 1, size):
            digest = sha256(digest + unhashed[end - size : end].tobytes()).digest()
            self.digests.append(digest)
        del unhashed[:end]

    def copy(self) -> "PrefixHashes":
        return replace(self, digests=self.digests[:], _unhashed=self._unhashed[:])
