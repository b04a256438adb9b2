// One product for many tokens, by linear/intel/gemm.cl. See block.cl.

#include "experts/block.cl"

kernel SUBGROUP_ATTRIBUTE void experts_gemm(LAYER_PARAMETERS, BLOCK_PARAMETERS, int column_subgroups,
                                            int depth_subgroups) {
    local Workspace space;
    Layer layer = LAYER;
    Corner first;
    const int row_subgroups = get_num_sub_groups() / (column_subgroups * depth_subgroups);
    if (select_block(&layer, stack, scratch, blocks_at, own_spot(), row_subgroups * ROWS, column_subgroups * STRIP,
                     &first))
        multiply_block(&layer, &space, first, column_subgroups, depth_subgroups);
}
