// Attention on Intel's GPUs: two products by squares (tile/squares.cl) around an online softmax.
//
// The subgroups divide an item as in attention/schedule.cl: its rows by ROW_GROUPS, each step's keys by KEY_GROUPS
// and the value columns by VALUE_GROUPS. Here keys and values come from a loader (loader.cl), ready to multiply.

// A maximum stays until a score is 8 powers of 2 above it. So most steps rescale nothing, and weights fit f16.
#define NEXT_MAXIMUM(maximum, highest, unit) (((highest) - (maximum)) * (unit) > 8 ? (highest) : (maximum))

#include "attention/intel/step.cl"

// After these steps, none of the subgroup's rows sees any of its keys.
INLINE int own_step_count(const Tensors *t, const Item *item) {
    const int after_last = position_of(item, own_row(item, ROW_TILES) - 1) + 1;
    const int end = t->settings.causal ? min(item->key_end, after_last) : item->key_end;
    return own_row(item, 0) < item->rows ? CEIL_DIV(end - own_key(item, 0, 0), KEYS) : 0;
}

INLINE void take_step(const Tensors *t, const Item *item, local Workspace *space, Held *held, int step, bool masked) {
    Fetched fetched;
    if (masked && STEPS_TOGETHER && step >= own_step_count(t, item)) {
        fetched = begin_step(t, item, step);
    } else {
        Left weights[KEY_TILES][ROW_TILES];
        float decay[ROW_TILES][HELD_ROWS];
        weigh_keys(t, item, space, held, step, weights, decay);
        fetched = begin_step(t, item, step);  // here, the scores have left room for it
        multiply_values(t, item, space, held, step, weights, decay, masked);
    }
    end_step(item, &space->inputs.stages, step, &fetched, masked);
}

INLINE void attend(const Tensors *t, const Item *item, local Workspace *space, Held *held) {
    const int steps = STEPS_TOGETHER ? step_count(item) : own_step_count(t, item);
    if (steps > 0) start_loading(t, item, &space->inputs.stages);
    load_queries(t, item, space, held);
    EACH(r, ROW_TILES) {
        held->softmax[r] = start_softmax(t, item, own_row(item, r));
        EACH(v, OWN_WIDTH) EACH_HELD(i, j) held->output[r][v].at[i][j] = 0;
        EACH(v, LOCAL_WIDTH) write_sums(local_output(item, space, r, HELD_WIDTH + v), held->output[r][0]);
    }

    // Most steps lie between the window's edge and the last keys, and have a loop without masks.
    // No subgroup can skip a step there, so an item that fills few of the rows goes without it.
    const int plain_end = !STEPS_TOGETHER || ROW_GROUPS == 1 || 4 * item->rows > 3 * ROWS ? steps : 0;
    int step = 0;
    if (WINDOWED)
        for (; step < steps && needs_masking(t, item, own_key(item, step, 0)); step++)
            take_step(t, item, space, held, step, true);
    for (; step < plain_end && !needs_masking(t, item, own_key(item, step, 0)); step++)
        take_step(t, item, space, held, step, false);
    for (; step < steps; step++) take_step(t, item, space, held, step, true);

    EACH(r, ROW_TILES) EACH(v, LOCAL_WIDTH)
        held->output[r][HELD_WIDTH + v] = read_sums(local_output(item, space, r, HELD_WIDTH + v));
}
