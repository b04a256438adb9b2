// The back end for Intel's matrix units (cl_intel_subgroup_matrix_multiply_accumulate), 8 or 16 lanes.
// It serves the attention that squares_xmx.cl cannot take.
//
// The instruction multiplies 8 x 16 by 16 x LANES. With 8 lanes it runs twice, for the even and the odd
// columns: a lane then holds the same two neighbours in Sums as it must in Left, and to_left moves nothing.

#include "tile/intel_operands.cl"

typedef XmxLeft Left;

// The instruction takes a column of sums as one vector.
#define COLUMN(s, j) \
    (float8)((s).at[0][j], (s).at[1][j], (s).at[2][j], (s).at[3][j], \
             (s).at[4][j], (s).at[5][j], (s).at[6][j], (s).at[7][j])

#define NARROW_COLUMN_f16(column) as_uint4(convert_half8(column))
#define NARROW_COLUMN_bf16 narrow8_bf16
#define narrow_column(sums, j) PASTE(NARROW_COLUMN_, OPERAND)(COLUMN(sums, j))

#if LANES == 8
#define READ_LEFT(tile) as_int8(read_ints8(tile))
INLINE Left to_left(Sums sums) {
    uint8 even = convert_uint8(as_ushort8(narrow_column(sums, 0)));
    uint8 odd = convert_uint8(as_ushort8(narrow_column(sums, 1)));
    return as_int8(even | odd << 16);
}
#else
#define READ_LEFT(tile) as_short8(read_shorts8(tile))
INLINE Left to_left(Sums sums) { return as_short8(narrow_column(sums, 0)); }
#endif

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    return READ_LEFT(left_tile(pieces, width, row, column));
}

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    EACH(j, HELD_COLUMNS) {
        int8 packed = as_int8((uint8)(right->halves[j][0], right->halves[j][1]));
        float8 column = xmx_multiply_add(*left, packed, COLUMN(*sums, j));
        EACH(i, 8) sums->at[i][j] = column[i];
    }
}
