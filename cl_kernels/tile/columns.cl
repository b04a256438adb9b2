// The accumulator of the subgroup and XMX back ends: a lane holds 16 / LANES neighbouring columns.

#include "tile/tile.cl"

TAKES(TILE_ROWS, TILE_ROWS >= 1);

#define HELD_ROWS TILE_ROWS
#define HELD_COLUMNS (16 / LANES)
#define COLUMN_OFFSET(j) (j)

typedef struct {
    float at[HELD_ROWS][HELD_COLUMNS];
} Sums;

#ifndef FIRST_HELD_ROW
#define FIRST_HELD_ROW 0
#endif
INLINE int held_row(int i) { return FIRST_HELD_ROW + i; }
INLINE int held_column(int j) { return lane() * HELD_COLUMNS + j; }
