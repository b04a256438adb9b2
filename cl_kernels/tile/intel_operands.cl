// Operands as Intel's back ends load them from local memory. They stay in the type OPERAND.
//
// A left tile lies in one piece of memory (see BLOCK_READS in pieces.cl), so it is one block read. Of a
// right tile a lane holds whole columns: two vector loads each from keys or weights, but sixteen gathers
// from values.

#include "tile/columns.cl"

TAKES(LANES, LANES == 8 || LANES == 16);

#define STORED_AS_OPERAND (!QUANTISED && sizeof(WORD) == sizeof(OPERAND))

typedef struct {
    OperandPiece halves[HELD_COLUMNS][2];  // of each column, the top and the bottom
} Right;

INLINE local const void *left_tile(local const OperandPiece *pieces, int width, int row, int column) {
    return pieces + swizzled_index(width, row, column >> 3);
}

// Codes become f16 without a detour through f32.
INLINE uint4 rescale_halves(uint4 unpacked, ushort zero, ushort step) {
    const half8 values = as_half8(unpacked);
    return as_uint4((HAS_ZERO ? values - as_half(zero) : values * (half)GAIN) * as_half(step));
}
#define DECODE_PIECE_f16(table, piece, part, scale) \
    rescale_halves(HAS_TABLE ? look_up_piece(table, piece, part) : UNPACK(piece, part), (scale).zero, (scale).step)
#define DECODE_PIECE_bf16(table, piece, part, scale) (piece)
#define DECODE_PIECE_f32(table, piece, part, scale) RESCALE(unpack8(table, piece, part), scale)
#define DECODE_PIECE PASTE(DECODE_PIECE_, OPERAND)

// A piece's place is a sum of what its tile adds and what it adds within the tile.
INLINE local const Piece *tile_start(Panel panel, int row, int column) {
    return panel.pieces + (panel_index(panel, row, column / PIECE_COLUMNS) + hidden_zero());
}

INLINE Right load_right_transposed(Panel panel, int row, int column) {
    local const Piece *first = tile_start(panel, row, column) + panel_index(panel, held_column(0), 0);
    Right right;
    EACH(j, HELD_COLUMNS) EACH(h, 2) {
        local const Piece *piece = first + panel_index(panel, j, QUANTISED ? 0 : h);
        if (STORED_AS_OPERAND)
            right.halves[j][h] = *(local const OperandPiece *)piece;
        else
            right.halves[j][h] =
                DECODE_PIECE(panel.table, *piece, column / 8 % PACK + h, scale_of(panel, row + held_column(j)));
    }
    return right;
}

#define JOIN_f16(...) as_uint4((ushort8)(__VA_ARGS__))
#define JOIN_bf16 JOIN_f16
#define JOIN_f32(...) (float8)(__VA_ARGS__)

// Row k of the lane's column j. `words` is at its first column in row 0, and `part` counts as in pieces.cl.
INLINE OPERAND column_value(Panel panel, local const WORD *words, int row, int k, int j, int part) {
    words += 8 * panel_index(panel, k, 0);
    const WORD word = HELD_COLUMNS == 2 ? *(local const uint *)words >> 16 * j : *words;  // one gather for both
    if (STORED_AS_OPERAND) return word;
    const Scale scale = scale_of(panel, row + k);
    const float value = WIDEN(WORD, (WORD)UNPACK(word, part));
    return NARROW(OPERAND, RESCALE(value, scale));
}

INLINE Right load_right(Panel panel, int row, int column) {
    const int own = held_column(0), part = (column + own) / 8 % PACK;
    local const Piece *piece = tile_start(panel, row, column) + panel_index(panel, 0, own / PIECE_COLUMNS);
    local const WORD *words = (local const WORD *)piece + own % 8;
    Right right;
#define AT(k) column_value(panel, words, row, 8 * h + k, j, part)
    EACH(j, HELD_COLUMNS) EACH(h, 2)
        right.halves[j][h] = PASTE(JOIN_, OPERAND)(AT(0), AT(1), AT(2), AT(3), AT(4), AT(5), AT(6), AT(7));
#undef AT
    return right;
}
