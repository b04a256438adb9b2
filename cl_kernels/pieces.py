"""The formats that matrices are stored in. tile/pieces.cl has their layout."""

from dataclasses import dataclass

from pagedcl.cl_kernels.device.source import Defines

CODE_BITS = {"u8": 8, "table8": 8, "e4m3": 8, "e5m2": 8, "u4": 4, "table4": 4, "e2m1": 4}
TABLE_PAIRS = 256  # tile/code_table.cl
INTEGER_BIAS = 1024  # an integer code c unpacks to the f16 value 1024 + c


@dataclass(frozen=True)
class PieceFormat:
    name: str  # a float type, or a key of CODE_BITS
    operand: str  # the float type that products are made in

    @classmethod
    def choose(cls, name: str, dtype: str) -> "PieceFormat":
        """Codes unpack to f16, so their products are f16 even among bf16 tensors."""
        return cls(name, "f16" if name in CODE_BITS and dtype == "bf16" else dtype)

    @property
    def quantised(self) -> bool:
        return self.name in CODE_BITS

    @property
    def has_table(self) -> bool:
        return self.name in ("table8", "table4")

    @property
    def has_zero(self) -> bool:
        """Whether a scale comes with a zero point."""
        return self.has_table or self.name in ("u8", "u4")

    @property
    def table_bytes(self) -> int:
        return self.has_table * TABLE_PAIRS * 2 * self.operand_bytes

    def scale_span(self, group_size: int) -> int:
        """The inputs that one Scale of a weight covers. Without a zero point it has room for two groups."""
        return group_size if self.has_zero else 2 * group_size

    @property
    def pack(self) -> int:
        """Values in a word."""
        return 16 // CODE_BITS.get(self.name, 16)

    @property
    def piece_bytes(self) -> int:
        return 32 if self.name == "f32" else 16

    @property
    def operand_bytes(self) -> int:
        return 4 if self.operand == "f32" else 2

    def width(self, columns: int) -> int:
        """Pieces in a row, which is padded to whole tiles."""
        return ceil_div(round_up(columns, 16), 8 * self.pack)

    def row_bytes(self, columns: int) -> int:
        """Of a row and its scale."""
        return self.width(columns) * self.piece_bytes + 2 * self.operand_bytes * self.quantised

    def defines(self) -> Defines:
        return {
            "FORMAT": self.name,
            "WORD": "f16" if self.quantised else self.name,
            "PACK": self.pack,
            "OPERAND": self.operand,
            "HAS_TABLE": self.has_table,
            "HAS_ZERO": self.has_zero,
        }


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
