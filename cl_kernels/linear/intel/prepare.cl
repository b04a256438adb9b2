// linear/prepare.cl, with the results in tiles (layout.cl). A work-group does one row, and a work-item 16 values.

#include "linear/intel/layer.cl"

#define PREPARE_KERNEL TILE_KERNEL
#define PARTIAL_SUMS (WORK_GROUP / LANES)

INLINE void prepare_row(const Layer *layer, local float *partial_sums, int x_row, int row) {
    const Sizes size = layer->size;
    const int tiles = depth_tiles(size.width);
    float total = 0;
    if (NORM || SCALED_ROWS) {
        float own = 0;
        SHARED(piece, 2 * tiles) own += sum_of(row_terms(read_x(layer->x, size.x, x_row, 8 * piece, size.inputs)));
        own = sub_group_reduce_add(own);
        if (get_sub_group_local_id() == 0) partial_sums[subgroup()] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int each = 0; each < WORK_GROUP / LANES; each++) total += partial_sums[each];
    }
    const float multiplier = row_multiplier(size, total);
    if (SCALED_ROWS && work_item() == 0) layer->row_factors[row] = 1 / multiplier;
    SHARED(tile, tiles) {
        float8 halves[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const int depth = 16 * tile + 8 * i;
            halves[i] = read_x(layer->x, size.x, x_row, depth, size.inputs) * multiplier;
            if (NORM && depth < size.inputs) halves[i] *= LOAD8(f32, layer->norm, depth);
        }
        float16 slots;
        UNROLL for (int slot = 0; slot < 16; slot++) slots[slot] = halves[slot_depth(slot) / 8][slot_depth(slot) % 8];
        global OUT *to = layer->out + size.out.offset + (((size_t)(row / 8) * tiles + tile) * 8 + row % 8) * 16;
        STORE8(OUT, to, 0, slots.lo);
        STORE8(OUT, to, 8, slots.hi);
    }
}
