// The accumulator of the subgroup and XMX back ends: a lane holds 16 / LANES neighbouring columns.

#include "tile/tile.cl"

#define HELD_ROWS TILE_ROWS
#define HELD_COLUMNS (16 / LANES)
#define COLUMN_OFFSET(j) (j)

typedef struct {
    float at[HELD_ROWS][HELD_COLUMNS];
} Sums;

INLINE int held_row(int i) { return i; }
INLINE int held_column(int j) { return lane() * HELD_COLUMNS + j; }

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
