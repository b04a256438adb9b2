// The copies of one block by the copy engine, for layers that consist of whole stages. At its power limit, the GPU
// multiplies faster with what these save over producer.cl's.
//
// One subgroup fetches the weights and scales, and one fetches x. Rows past the end of x come as zeros.

#include "linear/hopper/workspace.cl"

#define BULK_PRODUCERS 2

INLINE bool fetches_x(void) { return uniform(subgroup()) == 1; }

// The weights are on their way meanwhile.
INLINE void map_x(const Layer *layer, local Workspace *space, global RowMap *map) {
    if (!fetches_x()) return;
    const Sizes size = layer->size;
    const Extent whole = {size.rows, size.inputs / 8}, stage = {ROWS, X_WIDTH};
    make_map(map, &space->draft, layer->x + size.x.offset, size.x.stride * sizeof(X), whole, stage);
    acquire_map(map);
}

INLINE void fetch_weights(const Layer *layer, local Workspace *space, int slot, int column, int depth) {
    local Signal *full = &space->ring[slot].full;
    expect_bytes(full, sizeof(space->weights[0]) + STAGE_SCALES * sizeof(Scale));
    global const Piece *from = weight_piece(layer, column, depth / PIECE_COLUMNS);
    UNROLL for (int band = 0; band < COLUMNS / 8; band++)
        copy_bytes(space->weights[slot] + band * BAND_PIECES, from + band * 8 * layer->size.width,
                   BAND_PIECES * sizeof(Piece), full);
    UNROLL for (int span = 0; span < STAGE_SCALES / COLUMNS; span++)
        copy_bytes(space->scales[slot] + span * COLUMNS, weight_scale(layer, column, depth + span * SCALE_DEPTH),
                   COLUMNS * sizeof(Scale), full);
}

INLINE void produce_in_bulk(const Layer *layer, local Workspace *space, global const RowMap *map, Corner first,
                            Depths depths, uint *use) {
    if (uniform(subgroup()) >= BULK_PRODUCERS) return;
    const bool is_for_x = fetches_x();
    for (int depth = depths.begin; depth < depths.end; depth += DEPTH, ++*use) {
        const int slot = *use % RING;
        local Signal *full = &space->ring[slot].full;
        await_free(space->ring, RING, *use);
        if (is_elected()) {
            if (is_for_x) {
                expect_bytes(full, sizeof(space->x[0]));
                copy_rows(space->x[slot], map, 0, first.row, depth / 8, full);
            } else {
                fetch_weights(layer, space, slot, first.column, depth);
            }
            arrive(full);
        }
        warm_residual(layer, first, (depths.end - depth - 1) / DEPTH, BULK_PRODUCERS * LANES);
    }
}
