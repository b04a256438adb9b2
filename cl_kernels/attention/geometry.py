"""The sizes and types that an attention kernel is compiled for."""

from dataclasses import dataclass

from pagedcl.cl_kernels.arrays import whole_number
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.errors import InputError

MAX_HEAD_SIZE = 576
MAX_BLOCK_SIZE = 256
MAX_POSITION = 2**30  # the kernels subtract positions and windows in 32 bits


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    k_size: int
    v_size: int
    dtype: str  # of queries and results
    format: PieceFormat  # of keys and values
    block_size: int | None = None  # None for dense tensors
    v_in_k: bool = False  # a value is the start of its key (latent attention)

    def __post_init__(self) -> None:
        whole_number(self.heads, "num_heads", 1, 2**16)
        whole_number(self.kv_heads, "num_kv_heads", 1, 2**16)
        whole_number(self.k_size, "k_head_size", 1, MAX_HEAD_SIZE)
        whole_number(self.v_size, "v_head_size", 1, MAX_HEAD_SIZE)
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} query heads do not divide among {self.kv_heads} KV heads")
        if self.block_size is not None:
            size = whole_number(self.block_size, "block_size", 1, MAX_BLOCK_SIZE)
            if size & (size - 1):
                raise InputError(f"block_size must be a power of two, not {size}")
        if self.v_in_k and self.v_size > self.k_size:
            raise InputError(f"a latent value of {self.v_size} does not fit in its key of {self.k_size}")

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def stored_sizes(self) -> tuple[int, ...]:
        return (self.k_size,) if self.v_in_k else (self.k_size, self.v_size)

    @property
    def bytes_per_key(self) -> int:
        """Of one token's key and value in one head."""
        return sum(self.format.row_bytes(size) for size in self.stored_sizes)

    def defines(self) -> Defines:
        sizes = {"K_HEAD_SIZE": self.k_size, "V_HEAD_SIZE": self.v_size, "V_IN_K": self.v_in_k}
        paging = {
            "BLOCK_SIZE": self.block_size or 0,
            "KV_HEADS": self.kv_heads,
            "INTEGER_CODES": self.format.name in ("u8", "u4"),
            "MANTISSA_BITS": 3 if self.format.name == "e4m3" else 2,
        }
        return {
            **self.format.defines(),
            **sizes,
            **(paging if self.block_size else {}),  # dense kernels serve any number of heads
            "DENSE": not self.block_size,
            "ELEMENT": self.dtype,
        }
