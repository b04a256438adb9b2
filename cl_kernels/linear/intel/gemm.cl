// A linear layer for many rows. A subgroup makes ROWS rows of one strip (strip.cl), from operands that it loads
// by itself. The subgroups of a work-group have rows or strips in common, and so find them in the first cache:
//
//   subgroup = (its rows * column_subgroups + its strip) * depth_subgroups + its turn at the steps
//
// x comes from x_tiles.cl or x_2d.cl, which define
//
//   read_left(layer, row, step, left)   ROWS rows from `row` on; past the last row, anything
//   x_line(layer, row, step)            a cache line of that step, and another for each row

#include "linear/intel/strip.cl"

TAKES(TILE_ROWS, TILE_ROWS == 8 && STEP * sizeof(X) == CACHE_LINE);

#define ROWS (ROW_TILES * TILE_ROWS)

// WORK_GROUP is the most that a launch may ask for.
typedef union {
    TableSpace table;
    Partial partials[WORK_GROUP / LANES];
} Workspace;

INLINE void multiply_block(const Layer *layer, local Workspace *space, Corner first, int column_subgroups,
                           int depth_subgroups) {
    const Sizes size = layer->size;
    local Partial *partials = space->partials;
    const uint turn = subgroup() % depth_subgroups, place = subgroup() / depth_subgroups;
    const int row = first.row + place / column_subgroups * ROWS;
    const int column = first.column + place % column_subgroups * STRIP;
    const Strip strip = strip_at(layer, column);
    const int steps = row < size.rows && column < size.columns ? strip.steps : 0;
    if (steps) start_prefetching(strip, turn, depth_subgroups);
    // The subgroups that have the same rows share the prefetching of them.
    const int prefetched_row = min(row + (int)(place * LANES + get_sub_group_local_id()) % ROWS, size.rows - 1);
    const CodeTable table = layer_table(layer, &space->table, get_local_size(0));
    if (HAS_TABLE) barrier(CLK_LOCAL_MEM_FENCE);

    Sums sums[COLUMN_TILES][ROW_TILES];
    EACH(c, COLUMN_TILES) EACH(r, ROW_TILES) EACH(i, TILE_ROWS) ROW_OF(sums[c][r], i) = 0;
    _Pragma("nounroll") for (int step = turn; step < steps; step += depth_subgroups) {
        const int ahead = step + PREFETCH_STEPS * depth_subgroups;
        if (PREFETCH_STEPS && ahead < steps) {
            prefetch_weights(strip, ahead);
            prefetch((global const uint *)x_line(layer, prefetched_row, ahead), 1);
        }
        Left left[STEP_TILES][ROW_TILES];
        read_left(layer, row, step, left);
        multiply_step(sums, left, strip, table, step);
    }

    _Pragma("nounroll") for (int tile = 0; tile < ROW_TILES; tile++) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(r, ROW_TILES) if (r == tile) EACH(c, COLUMN_TILES) share_sums(&partials[subgroup()], c, sums[c][r]);
        barrier(CLK_LOCAL_MEM_FENCE);
        const int first_row = row + tile * TILE_ROWS;
        EACH_CELL(cell, depth_subgroups)
            write_cell(layer, partials + subgroup() - turn, depth_subgroups, cell, first_row, column,
                       prepared_factor(layer, first_row + cell / ROW_CELLS));
    }
}
