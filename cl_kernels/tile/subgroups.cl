// The back end for subgroups without matrix units. Each of 16 lanes holds one column of every tile, and
// reads the left operand's other columns from its neighbours.

#include "tile/columns.cl"

TAKES(LANES, LANES == 16);

INLINE float row_max(float x) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) x = fmax(x, lane_exchange(x, mask));
    return x;
}

INLINE float row_sum(float x) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) x += lane_exchange(x, mask);
    return x;
}

// One column of a right operand, from top to bottom.
typedef union {
    float at[16];
    float16 all;
} Column;

INLINE Column load_column(Panel panel, int row, int column) {
    Column loaded;
    EACH(k, 16) loaded.at[k] = panel_value(panel, row + k, column);
    return loaded;
}

INLINE Column load_row_as_column(Panel panel, int row, int column) {
    Column loaded;
    loaded.all = (float16)(panel_values(panel, row, column), panel_values(panel, row, column + 8));
    return loaded;
}

typedef Sums Left;
typedef Column Right;

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    Left left;
    EACH(i, TILE_ROWS) left.at[i][0] = WIDEN(OPERAND, operand_at(pieces, width, row + i, column + lane()));
    return left;
}

INLINE Right load_right(Panel panel, int row, int column) { return load_column(panel, row, column + lane()); }

INLINE Right load_right_transposed(Panel panel, int row, int column) {
    return load_row_as_column(panel, row + lane(), column);
}

INLINE Left to_left(Sums sums) { return sums; }

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    EACH(i, TILE_ROWS) UNROLL for (int k = 0; k < 16; k++)
        sums->at[i][0] += lane_read(left->at[i][0], k) * right->at[k];
}
