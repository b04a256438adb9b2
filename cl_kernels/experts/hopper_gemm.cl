// One product for many tokens, by linear/hopper/gemm.cl. Its work-groups take turns at the spots of block.cl.

#include "experts/block.cl"

INLINE void take_blocks(const Layer *stacked, local Workspace *space, Role *role, BLOCK_PARAMETERS, uint across,
                        uint blocks) {
    const Parts whole = {0, 1, 0, 0};
    for (uint turn = get_group_id(0); turn < blocks * across; turn += get_num_groups(0)) {
        const Spot spot = {turn / across, turn % across, across};
        Layer layer = *stacked;
        Corner first;
        if (any_lane(select_block(&layer, stack, scratch, blocks_at, spot, ROWS, COLUMNS, &first)))
            take_block(&layer, space, role, first, whole);
    }
}

TILE_KERNEL void experts_gemm(LAYER_PARAMETERS, BLOCK_PARAMETERS, uint across, uint blocks) {
    local Workspace space;
    const Layer layer = LAYER;
    IN_EACH_ROLE(&layer, &space, 0, role, take_blocks(&layer, &space, &role, stack, scratch, blocks_at, across, blocks))
}
