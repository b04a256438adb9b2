// A consumer's products for one block.

#include "linear/hopper/workspace.cl"

#define BATCH_TILES (DEPTH / 32)  // a stage has two batches: one is decoded while the other is multiplied

// 16-bit weights need no decoding, so wgmma can read them itself, for the sizes that multiply_panels has.
#define WEIGHTS_AS_PANEL (!QUANTISED && ROWS >= 64 && IS_POWER_OF_2(ROWS))

INLINE Left decode_weights(local const Workspace *space, CodeTable table, int slot, int stage_depth, int depth) {
    local const Scale *scales = space->scales[slot] + depth / SCALE_DEPTH * COLUMNS;
    const bool second_step = is_second_step(stage_depth + depth);
    const Panel weights = {space->weights[slot], scales, WEIGHT_WIDTH, false, second_step, table};
    return pinned_left(load_right_transposed(weights, own_column(), depth).xzyw);
}

// Starts the products from `first` on, in a stage that itself begins at `stage_depth`.
INLINE void start_batch(local const Workspace *space, CodeTable table, int slot, int stage_depth, int first,
                        Sums *sums) {
    const Operand x = rows_along_depth(space->x[slot], X_WIDTH, true);
    if (WEIGHTS_AS_PANEL) {
        const Operand weights =
            rows_along_depth(space->weights[slot] + (warpgroup() - 1) * 64 * WEIGHT_WIDTH, WEIGHT_WIDTH, false);
        begin_products();
        UNROLL for (int depth = first; depth < first + DEPTH / 2; depth += 16)
            multiply_panels(sums, ROW_TILES, describe(weights, 0, depth), describe(x, 0, depth), true);
    } else {
        Left weights[BATCH_TILES];
        EACH(tile, BATCH_TILES) weights[tile] = decode_weights(space, table, slot, stage_depth, first + 16 * tile);
        begin_products();
        EACH(tile, BATCH_TILES) multiply_by_rows(sums, ROW_TILES, weights[tile], x, first + 16 * tile);
    }
    commit_products();
}

// sums[tile].at[i][j] belongs to column own_column() + held_row(i), and to row 16 * tile + held_column(j).
INLINE void consume(local Workspace *space, CodeTable table, Depths depths, uint *use, Sums sums[ROW_TILES]) {
    EACH(tile, ROW_TILES) EACH_HELD(i, j) sums[tile].at[i][j] = 0;
    pin_sums(sums, ROW_TILES);
    for (int depth = depths.begin; depth < depths.end; depth += DEPTH, ++*use) {
        await_full(space->ring, RING, *use);
        EACH(batch, 2) {
            start_batch(space, table, *use % RING, depth & -DEPTH, batch * DEPTH / 2, sums);
            await_products(1);
            if (batch == 0 && depth > depths.begin) release(space->ring, RING, *use - 1);
        }
    }
    await_products(0);
    pin_sums(sums, ROW_TILES);
    release(space->ring, RING, *use - 1);
}
