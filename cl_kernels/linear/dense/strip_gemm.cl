// The kernel of intel/gemm.cl. Work-groups that run together take the same columns, so that the weights are read once.

kernel SUBGROUP_ATTRIBUTE void gemm(LAYER_PARAMETERS, int column_subgroups, int depth_subgroups) {
    local Workspace space;
    const Layer layer = LAYER;
    const uint row_subgroups = get_num_sub_groups() / (column_subgroups * depth_subgroups);
    const Corner first = {get_group_id(0) * row_subgroups * ROWS, get_group_id(1) * column_subgroups * STRIP};
    multiply_block(&layer, &space, first, column_subgroups, depth_subgroups);
}
