// The layer's result, from those of the pairs (choices.cl). The order of the terms is fixed.
//
//   total[token] = addend[token] + sum over choices of routing_weights[token, choice] * results[the pair's row]

#include "experts/choices.cl"

TAKES_TYPE(RESIDUAL);
TAKES_TYPE(TOTAL);

typedef struct {
    Spacing results, addend, total;
    int outputs;
} Sum;

// `addend` may be null.
#define SUM_PARAMETERS global const RESIDUAL *addend, global TOTAL *total, Sum sum

// Without `pair_rows`, a pair's number is its row. No load waits for a branch, so that they all go out together.
INLINE void write_weighted_sum(global const float *results, global const int *pair_rows, int token, int output,
                               CHOICE_PARAMETERS, SUM_PARAMETERS) {
    if (output >= sum.outputs) return;
    const float added = addend ? LOAD(RESIDUAL, addend, AT(sum.addend, token, output)) : 0;
    float value = 0;
    _Pragma("unroll 4") for (int choice = 0; choice < choices.top_k; choice++) {
        const int pair = token * choices.top_k + choice;
        const bool is_chosen = IS_EXPERT(CHOSEN_ID(token, choice));
        const int row = pair_rows ? (is_chosen ? pair_rows[pair] : 0) : pair;
        const float term = CHOSEN_WEIGHT(token, choice) * results[AT(sum.results, row, output)];
        value += is_chosen ? term : 0;
    }
    STORE(TOTAL, total, AT(sum.total, token, output), added + value);
}
