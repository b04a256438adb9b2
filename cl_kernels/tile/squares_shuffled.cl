// Products by squares on Intel's GPUs without matrix units.
//
// A square's rows are the product's depth, so a lane holds LANE_WORDS columns of Right, Left and Sums alike. It
// reads the rest of Left from its neighbours, which costs no instruction.

#include "tile/squares.cl"

TAKES(TILE_ROWS, TILE_ROWS * LANE_WORDS == 8);

#define HELD_ROWS TILE_ROWS
#define HELD_COLUMNS LANE_WORDS
#define COLUMN_OFFSET(j) (j)

INLINE int held_row(int i) { return i; }
INLINE int held_column(int j) { return held_place(get_sub_group_local_id(), j); }

typedef struct {
    float at[HELD_ROWS][HELD_COLUMNS];
} Sums;

typedef uint8 Left;  // the bits of Sums

INLINE Left to_left(Sums sums) { return as_uint8(vload8(0, sums.at[0])); }

typedef EightRowsOfFloats Right;

INLINE Right floats_to_right(EightRowsOfFloats floats) { return floats; }

INLINE Right to_right(EightRows rows) {
    Right right;
    EACH(row, 8) EACH_WORD(j) right[row * LANE_WORDS + j] = VALUE_OF(rows[row], j);
    return right;
}

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right, int h) {
    EACH(row, 8) EACH(i, TILE_ROWS) {
        const int k = 8 * h + row;
        const float factor = lane_read(as_float((*left)[i * LANE_WORDS + k % LANE_WORDS]), k / LANE_WORDS);
        EACH_WORD(j) sums->at[i][j] = fma(factor, (*right)[row * LANE_WORDS + j], sums->at[i][j]);
    }
}

INLINE void scale_rows(Sums *sums, const float *factors) { EACH_HELD(i, j) sums->at[i][j] *= factors[i]; }
