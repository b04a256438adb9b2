// Products by squares on Intel's matrix units, transposed: sums' += right' x left'.
//
// A lane holds one whole row of Left and of Sums. So a softmax needs no other lane, and its weights are the next
// product's operand as they are. A square's rows are the product's columns, and each half is one dpas.

#include "tile/squares.cl"

TAKES(TILE_ROWS, TILE_ROWS == LANES);

#define HELD_ROWS 1
#define HELD_COLUMNS 16
#define COLUMN_OFFSET(j) (j)
#define row_max(x) (x)
#define row_sum(x) (x)

INLINE int held_row(int i) { return get_sub_group_local_id(); }
INLINE int held_column(int j) { return j; }

typedef union {
    float8 halves[2];
    float at[HELD_ROWS][HELD_COLUMNS];
} Sums;

typedef uint8 Left;

#define TO_LEFT_f16(low, high) as_uint8(convert_half16((float16)(low, high)))
#define TO_LEFT_bf16(low, high) (uint8)(narrow8_bf16(low), narrow8_bf16(high))
INLINE Left to_left(Sums sums) { return PASTE(TO_LEFT_, OPERAND)(sums.halves[0], sums.halves[1]); }

typedef EightRows Right;

INLINE Right to_right(EightRows rows) { return rows; }
INLINE Right floats_to_right(EightRowsOfFloats floats) { return ROWS_IN_F16(floats); }

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right, int h) {
    sums->halves[h] = xmx_multiply_add(__builtin_astype(*right, XmxLeft), as_int8(*left), sums->halves[h]);
}

INLINE void scale_rows(Sums *sums, const float *factors) { EACH(h, 2) sums->halves[h] *= factors[0]; }
