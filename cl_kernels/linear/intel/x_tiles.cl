// GEMM's loader for x that prepare.cl has laid out in tiles.

#include "linear/intel/layer.cl"

// The rows of a step are as many cache lines, and these lie in the same order.
INLINE global const X *x_line(const Layer *layer, uint row, uint step) {
    return layer->x + layer->size.x.offset + (row & ~7) * layer->size.x.stride + (step * 8 + row % 8) * STEP;
}

INLINE void read_left(const Layer *layer, int row, uint step, Left left[STEP / 16][ROW_TILES]) {
    EACH(tile, STEP / 16) EACH(r, ROW_TILES) {
        const int first = min(row + 8 * r, layer->size.rows - 1) & ~7;
        left[tile][r] = read_tile(x_line(layer, first, step) + tile * 8 * 16);
    }
}
