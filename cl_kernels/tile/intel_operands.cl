// Operands as both Intel back ends load them from local memory. They stay in the type OPERAND.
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

INLINE OperandPiece operand_piece(Panel panel, int row, int column) {
    const int index = panel_index(panel, row, column / PIECE_COLUMNS);
    if (STORED_AS_OPERAND) return ((local const OperandPiece *)panel.pieces)[index];
    return PASTE(DECODE_PIECE_, OPERAND)(panel.pieces[index], column / 8 % PACK, scale_of(panel, row));
}

INLINE Right load_right_transposed(Panel panel, int row, int column) {
    Right right;
    EACH(j, HELD_COLUMNS) EACH(h, 2) right.halves[j][h] = operand_piece(panel, row + held_column(j), column + 8 * h);
    return right;
}

#define JOIN_f16(values) as_uint4(values)
#define JOIN_bf16(values) as_uint4(values)
#define JOIN_f32(values) (values)

INLINE OPERAND operand_value(Panel panel, int row, int column) {
    if (!STORED_AS_OPERAND) return NARROW(OPERAND, panel_value(panel, row, column));
    return ((local const OPERAND *)(panel.pieces + panel_index(panel, row, column >> 3)))[column & 7];
}

INLINE Right gather_right(Panel panel, int row, int column) {
    Right right;
    EACH(h, 2) {
        OPERAND values[HELD_COLUMNS][8];
        EACH(k, 8) EACH(j, HELD_COLUMNS) values[j][k] = operand_value(panel, row + 8 * h + k, column + held_column(j));
        EACH(j, HELD_COLUMNS) right.halves[j][h] = PASTE(JOIN_, OPERAND)(vload8(0, values[j]));
    }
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
        EACH(j, HELD_COLUMNS) EACH(h, 2) write_ints4(turned_half(panel, row, column, j, h), *(uint4 *)&right.halves[j][h]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE Right load_right(Panel panel, int row, int column) {
    if (!VALUES_ARE_TURNED) return gather_right(panel, row, column);
    Right right;
    EACH(j, HELD_COLUMNS) EACH(h, 2) *(uint4 *)&right.halves[j][h] = read_ints4(turned_half(panel, row, column, j, h));
    return right;
}
