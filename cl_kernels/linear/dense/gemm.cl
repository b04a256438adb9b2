// The kernel of gemm.cl. Work-groups that run together take the same columns, so that the weights are read once.

TILE_KERNEL void gemm(LAYER_PARAMETERS) {
    local Workspace space;
    const Layer layer = LAYER;
    const uint block = get_group_id(0), down = CEIL_DIV(size.rows, ROWS);
    const Corner first = {block % down * ROWS, block / down * COLUMNS};
    multiply_block(&layer, &space, first);
}
