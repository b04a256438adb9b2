// The kernel of prepare.cl or intel/prepare.cl, whichever precedes it.

PREPARE_KERNEL void prepare_rows(LAYER_PARAMETERS) {
    local float partial_sums[PARTIAL_SUMS];
    const Layer layer = LAYER;
    prepare_row(&layer, partial_sums, get_group_id(0), get_group_id(0));
}
