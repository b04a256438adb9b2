// The kernel of hopper/gemm.cl. Work-groups that run together take the same columns, so that the weights are read once.
//
// With more than one part, there is a work-group for each part of each block.
//
//   part_sums  [blocks, parts, ROWS * COLUMNS]      arrivals  [blocks]      maps  [work-groups], if BULK

#define PART_PARAMETERS global float4 *part_sums, global int *arrivals, uint part_count

INLINE void take_blocks(const Layer *layer, local Workspace *space, Role *role, PART_PARAMETERS) {
    const uint down = CEIL_DIV(layer->size.rows, ROWS), blocks = down * CEIL_DIV(layer->size.columns, COLUMNS);
    for (uint task = get_group_id(0); task < blocks * part_count; task += get_num_groups(0)) {
        const uint block = task % blocks;
        const Corner first = {block % down * ROWS, block / down * COLUMNS};
        const Parts parts = {task / blocks, part_count, part_sums + block * part_count * (ROWS * COLUMNS / 4),
                             arrivals + block};
        take_block(layer, space, role, first, parts);
    }
}

TILE_KERNEL void gemm(LAYER_PARAMETERS, PART_PARAMETERS, global RowMap *maps) {
    local Workspace space;
    const Layer layer = LAYER;
    global RowMap *map = maps + get_group_id(0);
    IN_EACH_ROLE(&layer, &space, map, role, take_blocks(&layer, &space, &role, part_sums, arrivals, part_count))
}
