// The back end for Intel's GPUs without matrix units, and for f32 on all of them (with 16 lanes only).
// A lane holds 16 / LANES columns of every tile, and reads the rest of the left one from its neighbours.

#include "tile/intel_operands.cl"

typedef Sums Left;

// Two neighbours of 16 bits are read as one int.
#define READ_16_f16 read_shorts
#define READ_16_bf16 read_shorts
#define READ_16_f32 read_ints
#define READ_8_f16 read_ints
#define READ_8_bf16 read_ints
#define read_rows PASTE(PASTE(PASTE(PASTE(READ_, LANES), _), OPERAND), TILE_ROWS)

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    union {
        __typeof__(read_rows(pieces)) block;
        OPERAND at[TILE_ROWS][HELD_COLUMNS];
    } rows = {read_rows(left_tile(pieces, width, row, column))};
    Left left;
    EACH_HELD(i, j) left.at[i][j] = WIDEN(OPERAND, rows.at[i][j]);
    return left;
}

INLINE Left to_left(Sums sums) { return sums; }

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    EACH(j, HELD_COLUMNS) EACH(h, 2) {
        const float8 column = WIDEN8(OPERAND, right->halves[j][h]);
        EACH(k, 8) EACH(i, TILE_ROWS) {
            float factor = lane_read(left->at[i][k % HELD_COLUMNS], (8 * h + k) / HELD_COLUMNS);
            sums->at[i][j] = fma(factor, column[k], sums->at[i][j]);
        }
    }
}
