// A consumer's products for one block. A stage has two batches: one is decoded while the other is multiplied.

#include "linear/hopper/workspace.cl"

#define BATCH_TILES (DEPTH / 32)

INLINE Left decode_weights(local const Workspace *space, CodeTable table, int slot, int first_depth, int depth) {
    local const Scale *scales = space->scales[slot] + depth / SCALE_DEPTH * COLUMNS;
    const Panel weights = {space->weights[slot], scales, WEIGHT_WIDTH, false, is_second_step(first_depth + depth), table};
    return pinned_left(load_right_transposed(weights, own_column(), depth).xzyw);
}

// sums[tile].at[i][j] belongs to column own_column() + held_row(i), and to row 16 * tile + held_column(j).
INLINE void consume(local Workspace *space, CodeTable table, Depths depths, uint *use, Sums sums[ROW_TILES]) {
    EACH(tile, ROW_TILES) EACH_HELD(i, j) sums[tile].at[i][j] = 0;
    pin_sums(sums, ROW_TILES);
    for (int depth = depths.begin; depth < depths.end; depth += DEPTH, ++*use) {
        const int slot = *use % RING;
        const Operand x = rows_along_depth(space->x[slot], X_WIDTH, true);
        await_full(space->ring, RING, *use);
        EACH(batch, 2) {
            Left weights[BATCH_TILES];
            EACH(tile, BATCH_TILES)
                weights[tile] = decode_weights(space, table, slot, depth & -DEPTH, 16 * (batch * BATCH_TILES + tile));
            begin_products();
            EACH(tile, BATCH_TILES) multiply_by_rows(sums, ROW_TILES, weights[tile], x, 16 * (batch * BATCH_TILES + tile));
            commit_products();
            await_products(1);
            if (batch == 0 && depth > depths.begin) release(space->ring, RING, *use - 1);
        }
    }
    await_products(0);
    pin_sums(sums, ROW_TILES);
    release(space->ring, RING, *use - 1);
}
