// The back end for Intel's GPUs without matrix units, and for f32 on all of them. Each of 16 lanes holds one
// column of every tile. Reading the left operand from a fixed lane costs no instruction of its own.

#include "tile/intel_operands.cl"

typedef Sums Left;

#define READ_f16 read_shorts
#define READ_bf16 read_shorts
#define READ_f32 read_ints
#define read_rows PASTE(PASTE(READ_, OPERAND), TILE_ROWS)

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    __typeof__(read_rows(pieces)) rows = read_rows(left_tile(pieces, width, row, column));
    Left left;
    EACH(i, TILE_ROWS) left.at[i][0] = WIDEN(OPERAND, ((const OPERAND *)&rows)[i]);
    return left;
}

INLINE Left to_left(Sums sums) { return sums; }

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    EACH(h, 2) {
        float column[8];
        vstore8(WIDEN8(OPERAND, right->halves[0][h]), 0, column);
        EACH(k, 8) EACH(i, TILE_ROWS) sums->at[i][0] = fma(lane_read(left->at[i][0], 8 * h + k), column[k], sums->at[i][0]);
    }
}
