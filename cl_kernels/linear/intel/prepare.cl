// linear/prepare.cl, with the results in tiles (layout.cl). A work-group does one row, and a work-item 16 values.

#include "linear/intel/layer.cl"

TILE_KERNEL void prepare_rows(LAYER_PARAMETERS) {
    local float partial_sums[WORK_GROUP / LANES];
    const int row = get_group_id(0), tiles = depth_tiles(size.width);
    float total = 0;
    if (NORM || SCALED_ROWS) {
        float own = 0;
        SHARED(piece, 2 * tiles) own += sum_of(row_terms(read_x(x, size.x, row, 8 * piece, size.inputs)));
        own = sub_group_reduce_add(own);
        if (get_sub_group_local_id() == 0) partial_sums[subgroup()] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int each = 0; each < WORK_GROUP / LANES; each++) total += partial_sums[each];
    }
    const float multiplier = row_multiplier(size, total);
    if (SCALED_ROWS && work_item() == 0) row_factors[row] = 1 / multiplier;
    SHARED(tile, tiles) {
        float8 halves[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const int depth = 16 * tile + 8 * i;
            halves[i] = read_x(x, size.x, row, depth, size.inputs) * multiplier;
            if (NORM && depth < size.inputs) halves[i] *= LOAD8(f32, norm, depth);
        }
        float16 slots;
        UNROLL for (int slot = 0; slot < 16; slot++) slots[slot] = halves[slot_depth(slot) / 8][slot_depth(slot) % 8];
        global OUT *to = out + size.out.offset + (((size_t)(row / 8) * tiles + tile) * 8 + row % 8) * 16;
        STORE8(OUT, to, 0, slots.lo);
        STORE8(OUT, to, 8, slots.hi);
    }
}
