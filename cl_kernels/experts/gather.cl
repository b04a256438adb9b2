// Prepares GEMM's x, by the prepare.cl of linear/ that precedes this file. A work-group does one pair, and writes
// the pair's row (groups.cl). It reads the token's row of x, or the pair's if `x_by_pair`.

#include "experts/groups.cl"

PREPARE_KERNEL void gather_pairs(LAYER_PARAMETERS, int x_by_pair, CHOICE_PARAMETERS, global const int *scratch,
                                 int pair_rows_at) {
    local float partial_sums[PARTIAL_SUMS];
    const Layer layer = LAYER;
    const int pair = get_group_id(0), token = pair / choices.top_k;
    if (!IS_EXPERT(CHOSEN_ID(token, pair % choices.top_k))) return;
    const int row = scratch[pair_rows_at + pair];
    prepare_row(&layer, partial_sums, x_by_pair ? row : token, row);
}
