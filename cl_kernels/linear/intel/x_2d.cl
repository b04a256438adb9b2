// GEMM's loader for ordinary rows of x. A 2D block read fetches up to 32 rows of a step, and zeros past the edges.

#include "linear/intel/layer.cl"

#if ROW_TILES == 1
#define READ_ROWS 8
#elif ROW_TILES == 2
#define READ_ROWS 16
#else
#define READ_ROWS 32
#endif

INLINE global const X *x_line(const Layer *layer, uint row, uint step) {
    return layer->x + layer->size.x.offset + row * layer->size.x.stride + min(step * STEP, layer->size.inputs - 2u);
}

INLINE void read_left(const Layer *layer, int row, uint step, Left left[2][ROW_TILES]) {
    const Sizes size = layer->size;
    const Surface surface = {layer->x + size.x.offset, 2 * size.inputs, size.rows, 2 * size.x.stride};
    EACH(read, 8 * ROW_TILES / READ_ROWS) {
        short8 tiles[2][READ_ROWS / 8];
        PASTE(read_2d_, READ_ROWS)(surface, step * STEP, row + read * READ_ROWS, (private ushort *)tiles);
        EACH(tile, 2) EACH(r, READ_ROWS / 8) left[tile][read * READ_ROWS / 8 + r] = tiles[tile][r];
    }
}
