// One product for many tokens, by linear/gemm.cl. See block.cl.

#include "experts/block.cl"

TILE_KERNEL void experts_gemm(LAYER_PARAMETERS, BLOCK_PARAMETERS) {
    local Workspace space;
    Layer layer = LAYER;
    Corner first;
    if (select_block(&layer, stack, scratch, blocks_at, own_spot(), ROWS, COLUMNS, &first))
        multiply_block(&layer, &space, first);
}
