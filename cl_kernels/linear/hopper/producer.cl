// The copies of one block. A work-item finds its first pieces once; the others are whole bands or rows further on.

#include "linear/hopper/workspace.cl"

INLINE void copy_weights(const Layer *layer, local Piece *to, int first_column, int depth) {
    const int column = first_column + work_item() / BAND_PIECES * 8, in_band = work_item() % BAND_PIECES;
    const int piece = depth / PIECE_COLUMNS + in_band / 8;
    global const Piece *from = weight_piece(layer, column, depth / PIECE_COLUMNS) + in_band;
    UNROLL for (int at = 0; at < COLUMNS * WEIGHT_WIDTH; at += WARPGROUP) {
        const int columns = at / BAND_PIECES * 8, pieces = at % BAND_PIECES / 8;
        copy_piece(to + at + work_item(), from + (columns * layer->size.width + 8 * pieces),
                   columns < layer->size.columns - column && pieces < layer->size.width - piece);
    }
}

INLINE void copy_scales(const Layer *layer, local Scale *to, int first_column, int first_depth) {
    UNROLL for (int first = 0; first < STAGE_SCALES; first += 4 * WARPGROUP) {
        const int at = first + 4 * work_item();
        const int column = first_column + at % COLUMNS, depth = first_depth + at / COLUMNS * SCALE_DEPTH;
        if (at < STAGE_SCALES)
            copy_async(to + at, weight_scale(layer, column, depth), 4 * sizeof(Scale),
                       column < layer->size.columns && depth < layer->size.inputs);
    }
}

INLINE void copy_x(const Layer *layer, local OperandPiece *to, int first_row, int first_depth) {
    const Sizes size = layer->size;
    const int row = first_row + work_item() / 8, depth = first_depth + work_item() % 8 * 8;
    global const X *from = layer->x + size.x.offset + row * size.x.stride + depth;
    to += swizzled_index(X_WIDTH, work_item() / 8, work_item() % 8);
    UNROLL for (int rows = 0; rows < ROWS; rows += 16, from += 16 * size.x.stride)
        UNROLL for (int pieces = 0; pieces < X_WIDTH; pieces += 8)
            copy_operand_piece(to + swizzled_index(X_WIDTH, rows, pieces), (global const OperandPiece *)from + pieces,
                               rows < size.rows - row && 8 * pieces < size.inputs - depth);
}

INLINE void produce(const Layer *layer, local Workspace *space, Corner first, Depths depths, uint *use) {
    for (int depth = depths.begin; depth < depths.end; depth += DEPTH, ++*use) {
        const int slot = *use % RING;
        await_free(space->ring, RING, *use);
        copy_weights(layer, space->weights[slot], first.column, depth);
        copy_scales(layer, space->scales[slot], first.column, depth);
        copy_x(layer, space->x[slot], first.row, depth);
        arrive_after_copies(&space->ring[slot].full);
        warm_residual(layer, first, (depths.end - depth - 1) / DEPTH, WARPGROUP);
    }
}
