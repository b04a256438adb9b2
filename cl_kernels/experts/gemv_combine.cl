// gemv.cl for the last product, and combine.cl, in one launch. It needs a layer in one slab, a total in f32, and a
// back end whose work-groups see each other's writes.
//
// Of the work-groups that share a token and columns, the last to finish adds up what they all wrote. Nobody waits.
//
//   arrivals  [tokens, expert's columns / COLUMNS], zeros between launches

#define TOTAL f32

#include "experts/pair.cl"
#include "experts/weighted_sum.cl"

TAKES(GATED, !GATED);

GEMV_KERNEL void experts_gemv_combine(LAYER_PARAMETERS, Stack stack, int x_by_pair, CHOICE_PARAMETERS,
                                      global int *arrivals, SUM_PARAMETERS) {
    local Workspace space;
    local int is_last;
    Layer layer = LAYER;
    multiply_pair(&layer, &space, stack, x_by_pair, ids, routing_weights, choices);

    const int token = get_group_id(2);
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (work_item() == 0) {
        global int *arrived = arrivals + token * get_num_groups(0) + get_group_id(0);
        is_last = count_arrival(arrived) == choices.top_k - 1;
        if (is_last) *arrived = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    SHARED(column, is_last ? COLUMNS : 0)
        write_weighted_sum(out, 0, token, get_group_id(0) * COLUMNS + column, ids, routing_weights, choices, addend,
                           total, sum);
}
