// The main loop of a consumer warpgroup, which takes 64 of each item's rows, step by step (step.cl).
//
// A step finishes the one before, also from one item into the next. So an item's epilogue follows the first step
// of the next item.
//
// Rescaling is lazy. An item's first step updates the maximum, and so does each step that needs masking. The others
// keep a stale one, so their weights may be above 1. A lane's sum shows if one is too large for f16. Only then is
// the maximum updated, and the step weighed again.

#include "attention/hopper/step.cl"

#define LARGEST_SUM 0x1p15f

INLINE bool overflows(float2 sums) { return (sums.s0 > LARGEST_SUM) | (sums.s1 > LARGEST_SUM); }

INLINE void add_sums(Softmax *softmax, float2 sums) {
    softmax->sum[0] += sums.s0;
    softmax->sum[1] += sums.s1;
}

// Whether this subgroup's maxima may go stale: each row has seen a key, and the fused exponent will do.
INLINE bool can_keep_maximum(const Tensors *t, const Softmax *softmax) {
    bool cannot = false;
    EACH(i, HELD_ROWS) cannot |= (softmax->maximum[i] == -INFINITY) | is_too_large_to_fuse(t, softmax->maximum[i]);
    return !any_lane(cannot);
}

// Weighs a step's scores under a maximum that covers them, and rescales what was summed before.
// Returns can_keep_maximum.
INLINE bool weigh_and_rescale(const Tensors *t, const Consumer *consumer, Softmax *softmax, bool again, Tiles *tiles) {
    float decay[HELD_ROWS];
    pin_sums(tiles->scores, KEY_TILES);
    update_maximum(t, softmax, tiles->scores, consumer->key, decay);
    const bool can_keep = can_keep_maximum(t, softmax);
    Pipeline pipeline = start_pipeline(softmax, consumer->key);
    if (FUSE_EXPONENT && !can_keep) subtract_reference(&pipeline, tiles->scores);
    add_sums(softmax, weigh_step(t, consumer, pipeline, !again, tiles));
    if (again || consumer->key != opening_key(&consumer->item))  // else the output is still that of the item before
        EACH(v, OWN_V_TILES) EACH_HELD(i, j) tiles->output[v].at[i][j] *= decay[i];
    return can_keep;
}

// Whether there is a next step, and all rows see all of its keys.
INLINE bool is_next_unmasked(const Tensors *t, const Consumer *consumer) {
    const int key = consumer->key - KEYS;
    return (key >= first_key(&consumer->item)) & !needs_masking(t, &consumer->item, key);
}

// The unmasked steps ahead end with the first one that is at or below this key.
INLINE int unmasked_end(const Tensors *t, const Item *item) {
    return max(first_key(item), WINDOWED ? first_in_all_windows(t, item) : 0) + KEYS - 1;
}

// Takes further steps under the stale maximum. Nearly all time is spent here, and a branch would cost each step
// some 2%, so there is just one. Returns whether this subgroup's weights of the last step are good.
INLINE bool take_lazy_steps(const Tensors *t, Consumer *consumer, Softmax *softmax, bool can_keep, int end,
                            Tiles *tiles) {
    if (!can_keep) end = consumer->key;  // one step, to stay with the other subgroups
    float2 sums = 0;
    do {
        add_sums(softmax, sums);
        advance(consumer);
        score_step(t, consumer, softmax, tiles);
        consumer->overwrites = false;
        sums = weigh_step(t, consumer, start_pipeline(softmax, consumer->key), true, tiles);
    } while (!any_lane((consumer->key <= end) | overflows(sums)));
    if (any_lane(!can_keep | overflows(sums))) return false;
    add_sums(softmax, sums);
    return true;
}

// Subgroups may weigh a step again on their own, but they must all come back to the same take_lazy_steps.
INLINE void take_unmasked_steps(const Tensors *t, Consumer *consumer, Softmax *softmax, bool can_keep, Tiles *tiles) {
    if (!is_next_unmasked(t, consumer) || !all_in_warpgroup(consumer, can_keep)) return;
    const int end = unmasked_end(t, &consumer->item);
    do {
        if (!take_lazy_steps(t, consumer, softmax, can_keep, end, tiles))
            can_keep = weigh_and_rescale(t, consumer, softmax, true, tiles);
    } while (consumer->key > end);
}

INLINE void consume_items(const Tensors *t, int count, local Workspace *space, int which) {
    Tiles tiles;  // the first step multiplies whatever these hold, and the second overwrites the result
    Softmax softmax = {0};
    Consumer consumer = {space, which, .step = 0, .overwrites = true};
    const Item *item = &consumer.item;
    if (which == 1) pass_turn(which);
    for (uint index = 0; index < count; index++) {
        await_full(space->query_ring, QUERY_STAGES, index);
        consumer.item = space->items[index % ITEMS_KEPT];
        const int first_piece = VALUE_GROUPS > 1 ? 0 : which * 64 * Q_WIDTH;
        consumer.queries = rows_along_depth(space->queries[index % QUERY_STAGES] + first_piece, Q_WIDTH, true);
        Softmax finished = softmax;
        softmax = start_softmax(t, item, own_row());

        for (consumer.key = opening_key(item); consumer.key >= first_key(item); advance(&consumer)) {
            score_step(t, &consumer, &softmax, &tiles);
            if (needs_masking(t, item, consumer.key))
                mask_unseen(t, item, &softmax.scoring, tiles.scores, consumer.key);
            const bool can_keep = weigh_and_rescale(t, &consumer, &softmax, false, &tiles);
            consumer.overwrites = consumer.key == opening_key(item);
            if (consumer.overwrites && index > 0)
                write_rows(t, space->items[(index - 1) % ITEMS_KEPT], &finished, tiles.output);
            finished = (Softmax){0};  // frees its registers
            take_unmasked_steps(t, &consumer, &softmax, can_keep, &tiles);
        }
        if (QUERY_STAGES > 1) release(space->query_ring, QUERY_STAGES, index);  // soon enough, and out of the loop
    }
    await_full(space->ring, STAGES, consumer.step);
    pin_sums(tiles.output, OWN_V_TILES);
    begin_products();
    start_output(&consumer, &tiles);
    await_output(&tiles);
    write_rows(t, space->items[(count - 1u) % ITEMS_KEPT], &softmax, tiles.output);
}
