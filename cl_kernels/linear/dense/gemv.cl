// The kernel of gemv.cl, gemv_codes.cl or intel/gemv.cl, whichever precedes it.

GEMV_KERNEL void gemv(LAYER_PARAMETERS) {
    local Workspace space;
    const Layer layer = LAYER;
    multiply_columns(&layer, &space, get_group_id(0) * COLUMNS);
}
