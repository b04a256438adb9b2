// The back end for Intel's matrix units (cl_intel_subgroup_matrix_multiply_accumulate), 8 or 16 lanes.
//
// The instruction multiplies 8 x 16 by 16 x LANES. With 8 lanes it runs twice, for the even and the odd
// columns: a lane then holds the same two neighbours in Sums as it must in Left, and to_left moves nothing.

#include "tile/columns.cl"

typedef union {
    OPERAND at[8][HELD_COLUMNS];
    XmxLeft packed;
} Left;
typedef struct {
    int8 columns[HELD_COLUMNS];
} Right;

INLINE int8 pack_column(Column column) {
    return as_int8((uint8)(NARROW8(OPERAND, column.all.lo), NARROW8(OPERAND, column.all.hi)));
}

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    Left left;
    EACH_HELD(i, j) left.at[i][j] = operand_at(pieces, width, row + i, column + held_column(j));
    return left;
}

INLINE Right load_right(Panel panel, int row, int column) {
    Right right;
    EACH(j, HELD_COLUMNS) right.columns[j] = pack_column(load_column(panel, row, column + held_column(j)));
    return right;
}

INLINE Right load_right_transposed(Panel panel, int row, int column) {
    Right right;
    EACH(j, HELD_COLUMNS) right.columns[j] = pack_column(load_row_as_column(panel, row + held_column(j), column));
    return right;
}

INLINE Left to_left(Sums sums) {
    Left left;
    EACH_HELD(i, j) left.at[i][j] = NARROW(OPERAND, sums.at[i][j]);
    return left;
}

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    EACH(j, HELD_COLUMNS) {
        float column[8];
        EACH(i, 8) column[i] = sums->at[i][j];
        vstore8(xmx_multiply_add(left->packed, right->columns[j], vload8(0, column)), 0, column);
        EACH(i, 8) sums->at[i][j] = column[i];
    }
}
