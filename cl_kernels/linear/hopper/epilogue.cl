// From the consumers' sums to a block's results.

#include "linear/hopper/workspace.cl"

// A block whose depth is shared by `count` work-groups. Each has a place for its sums.
typedef struct {
    int own, count;
    global float4 *sums;   // [count][ROW_TILES][2][CONSUMER_ITEMS]
    global int *arrivals;  // zero between launches
} Parts;

INLINE global float4 *part_sums(Parts parts, int part, int tile, int i) {
    return parts.sums + ((part * ROW_TILES + tile) * 2 + i) * CONSUMER_ITEMS + consumer_item();
}

// The work-group that finishes last adds up all the parts, in a fixed order, and returns true. Nobody waits.
INLINE bool add_parts(local Workspace *space, Parts parts, Sums sums[ROW_TILES]) {
    EACH(tile, ROW_TILES) EACH(i, 2) {
        const float *held = sums[tile].at[i];
        *part_sums(parts, parts.own, tile, i) = (float4)(held[0], held[1], held[2], held[3]);
    }
    consumers_meet();
    if (consumer_item() == 0) {
        space->is_last = count_arrival(parts.arrivals) == parts.count - 1;
        if (space->is_last) *parts.arrivals = 0;
    }
    consumers_meet();
    if (!space->is_last) return false;
    EACH(tile, ROW_TILES) EACH_HELD(i, j) sums[tile].at[i][j] = 0;
    PRAGMA(unroll CEIL_DIV(4, ROW_TILES)) for (int part = 0; part < parts.count; part++)
        EACH(tile, ROW_TILES) EACH(i, 2) {
            const float4 added = *part_sums(parts, part, tile, i);
            float *held = sums[tile].at[i];
            held[0] += added.x, held[1] += added.y, held[2] += added.z, held[3] += added.w;
        }
    return true;
}

// A cell is a band of outputs in one row. A work-item's cells lie under each other. It finishes them all before it
// stores any, so that their loads go out together.
#define ROW_CELLS (COLUMNS / (8 * BANDS))
#define CELL_STRIDE (CONSUMER_ITEMS / ROW_CELLS)  // in rows
#define OWN_CELLS CEIL_DIV(PASS_ROWS, CELL_STRIDE)

INLINE void write_pass(const Layer *layer, local const Workspace *space, int first_row, int first_column) {
    const int own_row = consumer_item() / ROW_CELLS, column = consumer_item() % ROW_CELLS * 8 * BANDS;
    if (own_row >= PASS_ROWS || !has_band(layer, first_row + own_row, first_column + column)) return;
    float8 results[OWN_CELLS];
    EACH(cell, OWN_CELLS) {
        const int row = own_row + cell * CELL_STRIDE, inside = min(first_row + row, layer->size.rows - 1);
#define QUAD(at) *(local const float4 *)&space->sums[row][SWIZZLED(column) ^ (at)]
        float8 bands[BANDS];
        EACH(band, BANDS) bands[band] = (float8)(QUAD(8 * band), QUAD(8 * band + 4));
        results[cell] = finish_band(layer, inside, first_column + column, bands, prepared_factor(layer, inside));
    }
    EACH(cell, OWN_CELLS) {
        const int row = first_row + own_row + cell * CELL_STRIDE;
        if (row < layer->size.rows) store_band(layer, row, first_column + column, results[cell]);
    }
}

// The sums are transposed on their way through local memory.
INLINE void write_results(const Layer *layer, local Workspace *space, Corner first, const Sums sums[ROW_TILES]) {
    _Pragma("nounroll") for (int row = 0; row < min(ROWS, layer->size.rows - first.row); row += PASS_ROWS) {
        consumers_meet();
        EACH(tile, ROW_TILES) if (16 * tile / PASS_ROWS * PASS_ROWS == row) EACH_HELD(i, j)
            space->sums[16 * tile % PASS_ROWS + held_column(j)][SWIZZLED(own_column() + held_row(i))] =
                pinned(sums[tile].at[i][j]);
        consumers_meet();
        write_pass(layer, space, first.row + row, first.column);
    }
}
