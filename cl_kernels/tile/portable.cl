// The back end for any OpenCL C 1.2 device: one work-item holds whole tiles, a float16 a row.
// A processor's vector units run this as it is written.

// Intel's CPU compiler would take up to six seconds to vectorise across a work-group of one work-item.
#if defined(cl_intel_vec_len_hint) && WORK_GROUP == 1
#define SUBGROUP_ATTRIBUTE __attribute__((intel_vec_len_hint(1)))
#else
#define SUBGROUP_ATTRIBUTE
#endif
#define GEMV_ATTRIBUTE SUBGROUP_ATTRIBUTE

#include "tile/machine_standard.cl"
#include "tile/tile.cl"

TAKES(LANES, LANES == 1);
TAKES(TILE_ROWS, TILE_ROWS >= 1);

#define HELD_ROWS TILE_ROWS
#define HELD_COLUMNS 16
#define COLUMN_OFFSET(j) (j)

typedef union {
    float at[TILE_ROWS][16];
    float16 rows[TILE_ROWS];
} Sums;
typedef Sums Left;
typedef struct {
    float16 rows[16];
} Right;

INLINE int held_row(int i) { return i; }
INLINE int held_column(int j) { return j; }

INLINE float row_max(float x) { return x; }
INLINE float row_sum(float x) { return x; }

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    Left left;
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        int first = swizzled_index(width, row + i, column / 8);
        left.rows[i] = (float16)(WIDEN8(OPERAND, pieces[first]), WIDEN8(OPERAND, pieces[first ^ 1]));
    }
    return left;
}

INLINE Right load_right(Panel panel, int row, int column) {
    Right right;
    EACH(k, 16)
        right.rows[k] = (float16)(panel_values(panel, row + k, column), panel_values(panel, row + k, column + 8));
    return right;
}

// Dealing the elements out into even and odd ones, four times over, transposes 16 x 16.
INLINE Right deal(Right from) {
    Right to;
    UNROLL for (int k = 0; k < 8; k++) {
        to.rows[k] = (float16)(from.rows[2 * k].even, from.rows[2 * k + 1].even);
        to.rows[k + 8] = (float16)(from.rows[2 * k].odd, from.rows[2 * k + 1].odd);
    }
    return to;
}

INLINE Right transposed(Right tile) { return deal(deal(deal(deal(tile)))); }

INLINE Right load_right_transposed(Panel panel, int row, int column) {
    return transposed(load_right(panel, row, column));
}

INLINE Left to_left(Sums sums) { return sums; }

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    Sums total = *sums;
    EACH(k, 16) UNROLL for (int i = 0; i < TILE_ROWS; i++) total.rows[i] += left->at[i][k] * right->rows[k];
    *sums = total;
}
