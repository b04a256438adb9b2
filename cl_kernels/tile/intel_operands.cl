// Operands as Intel's back ends load them from local memory. They stay in the type OPERAND.
//
// A left tile lies in one piece of memory (see BLOCK_READS in pieces.cl), so it is one block read. Of a
// right tile a lane holds whole columns: two vector loads each from keys or weights, but sixteen gathers
// from values. So where several subgroups use the same values, they first turn them, a tile each.

#if defined(V_IN_K) && !V_IN_K && PACK == 1 && ROW_GROUPS > 1
#define VALUES_ARE_TURNED (sizeof(OPERAND) == 2)
#define ARRANGE_VALUES(panel, rows, tiles) if (VALUES_ARE_TURNED) turn_values(panel, rows, tiles)
#else
#define VALUES_ARE_TURNED false
#endif

#include "tile/columns.cl"

#define STORED_AS_OPERAND (!QUANTISED && sizeof(WORD) == sizeof(OPERAND))

typedef struct {
    OperandPiece halves[HELD_COLUMNS][2];  // of each column, the top and the bottom
} Right;

INLINE local const void *left_tile(local const OperandPiece *pieces, int width, int row, int column) {
    return pieces + swizzled_index(width, row, column >> 3);
}

// Codes become f16 without a detour through f32.
#define DECODE_PIECE_f16(piece, part, scale) \
    as_uint4((as_half8(UNPACK(piece, part)) - as_half((scale).zero)) * as_half((scale).step))
#define DECODE_PIECE_bf16(piece, part, scale) (piece)
#define DECODE_PIECE_f32(piece, part, scale) decode8(piece, part, scale)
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
            right.halves[j][h] = DECODE_PIECE(*piece, column / 8 % PACK + h, scale_of(panel, row + held_column(j)));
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
    return NARROW(OPERAND, QUANTISED ? (value - WIDEN(OPERAND, scale.zero)) * WIDEN(OPERAND, scale.step) : value);
}

INLINE Right gather_right(Panel panel, int row, int column) {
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

// A turned tile keeps its place, which is 256 bytes for each eight rows in either kind of panel.
INLINE local Piece *turned_half(Panel panel, int row, int column, int j, int h) {
    return (local Piece *)panel.pieces + piece_index(panel.width, row + 8 * h, column / 8 + j);
}

INLINE void turn_values(Panel panel, int rows, int tiles) {
    for (int tile = subgroup(); tile < rows / 16 * tiles; tile += WORK_GROUP / LANES) {
        const int row = tile / tiles * 16, column = tile % tiles * 16;
        Right right = gather_right(panel, row, column);
        sub_group_barrier(CLK_LOCAL_MEM_FENCE);
        EACH(j, HELD_COLUMNS) EACH(h, 2)
            write_ints4(turned_half(panel, row, column, j, h), *(uint4 *)&right.halves[j][h]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE Right load_right(Panel panel, int row, int column) {
    if (!VALUES_ARE_TURNED) return gather_right(panel, row, column);
    Right right;
    EACH(j, HELD_COLUMNS) EACH(h, 2) *(uint4 *)&right.halves[j][h] = read_ints4(turned_half(panel, row, column, j, h));
    return right;
}
