// weighted_sum.cl as a launch of its own. A work-item does one output of one token.
//
// The pairs' results lie in `scratch`, and so do their rows (groups.cl), unless `pair_rows_at` is negative.

#include "experts/weighted_sum.cl"

kernel void combine_experts(global const float *scratch, int pair_rows_at, CHOICE_PARAMETERS, SUM_PARAMETERS) {
    global const int *pair_rows = pair_rows_at < 0 ? 0 : (global const int *)scratch + pair_rows_at;
    write_weighted_sum(scratch, pair_rows, get_global_id(1), get_global_id(0), ids, routing_weights, choices, addend,
                       total, sum);
}
