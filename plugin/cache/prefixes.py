"""The names by which the prefix cache knows a sequence's blocks."""

from array import array
from dataclasses import dataclass, field, replace
from hashlib import sha256


@dataclass
class PrefixHashes:
    """For each full block, a SHA-256 of the salt and of all the tokens up to the block's end."""

    block_size: int
    salt: object = None  # told apart by its repr
    digests: list[bytes] = field(default_factory=list)
    _unhashed: array = field(default_factory=lambda: array("i"))

    def extend(self, tokens: list[int]) -> None:
        self._unhashed.fromlist(tokens)
        if len(self._unhashed) < self.block_size:
            return
        content, size = self._unhashed.tobytes(), self.block_size * self._unhashed.itemsize
        digest = self.digests[-1] if self.digests else sha256(ascii(self.salt).encode()).digest()
        for end in range(size, len(content) + 1, size):
            digest = sha256(digest + content[end - size : end]).digest()
            self.digests.append(digest)
        self._unhashed = array("i", content[end:])

    def copy(self) -> "PrefixHashes":
        return replace(self, digests=self.digests[:], _unhashed=self._unhashed[:])
