// Attention for many rows on Hopper, where copies, products and softmax overlap.
//
// A work-group is three warpgroups. The first only copies (supply_hopper.cl), running ahead into the next
// item. The other two take 64 rows each, step by step (step_hopper.cl). A step finishes the one before, also from
// one item into the next, so an item's rows are written after the first step of the following one.
//
// An item's first step finds the maximum, and so does each step at an edge. The clear ones between them coast.

#include "attention/results_hopper.cl"
#include "attention/softmax_lazy.cl"
#include "attention/step_hopper.cl"

// Weighs a step's scores under a maximum that covers them, and adapts what was summed before.
INLINE Leeway weigh_anew(const Tensors *t, const Walk *walk, Softmax *softmax, bool again, Tiles *tiles) {
    float decay[HELD_ROWS];
    pin_sums(tiles->scores, KEY_TILES);
    raise_maximum(t, softmax, tiles->scores, walk->key, decay);
    const Leeway leeway = find_leeway(t, softmax);
    if (leeway.mild && !again)  // the rare case needs no second copy of the code
        add_sums(softmax, weigh_step(t, walk, softmax, POLYNOMIAL, true, tiles));
    else
        add_sums(softmax, weigh_step(t, walk, softmax, MASKED_TANH, !again, tiles));
    if (again || walk->key != opening_key(&walk->item))  // else the output is still that of the item before
        EACH(v, V_TILES) EACH_HELD(i, j) tiles->output[v].at[i][j] *= decay[i];
    return leeway;
}

// Whether there is a next step, and all rows see all of its keys.
INLINE bool is_clear_ahead(const Tensors *t, const Walk *walk) {
    const int key = walk->key - KEYS;
    return (key >= first_key(&walk->item)) & !is_edge(t, &walk->item, key);
}

// The clear stretch ahead ends with the first step that is at or below this key. A LATE_CAP keeps stretches short:
// a subgroup that can no longer use the polynomial weighs each step twice, until the next stretch begins.
INLINE int stretch_end(const Tensors *t, const Walk *walk) {
    const int lowest = max(first_key(&walk->item), WINDOWED ? first_in_all_windows(t, &walk->item) : 0);
    return max(lowest + KEYS - 1, LATE_CAP ? walk->key - 32 * KEYS : 0);
}

// Takes further steps under the old maximum. Nearly all time is spent here, and a branch would cost each step
// some 2%, so there is just one. Returns whether this subgroup's weights of the last step are good.
INLINE bool coast(const Tensors *t, Walk *walk, Softmax *softmax, const Leeway *leeway, Method method, int end,
                  Tiles *tiles) {
    const bool unfit = method == POLYNOMIAL && !leeway->mild;
    if (unfit) end = walk->key;  // it leaves after one step
    float2 sums = 0;
    do {
        add_sums(softmax, sums);
        advance(walk);
        score_step(t, walk, softmax, tiles);
        walk->fresh = false;
        sums = weigh_step(t, walk, softmax, method, true, tiles);
    } while (!any_lane((walk->key <= end) | exceeds(leeway, sums)));
    if (any_lane(unfit | exceeds(leeway, sums))) return false;
    add_sums(softmax, sums);
    return true;
}

// Subgroups may weigh a step anew on their own, but they must all come back to the same `coast`.
INLINE void take_clear_steps(const Tensors *t, Walk *walk, Softmax *softmax, Leeway leeway, Tiles *tiles) {
    while (is_clear_ahead(t, walk)) {
        const bool mild = LATE_CAP && all_agree(walk, leeway.holds & leeway.mild);
        if (!mild && !all_agree(walk, leeway.holds)) return;
        const int end = stretch_end(t, walk);
        do {
            const bool good = mild ? coast(t, walk, softmax, &leeway, POLYNOMIAL, end, tiles)
                                   : coast(t, walk, softmax, &leeway, HAS_MASK ? MASKED_TANH : TANH, end, tiles);
            if (!good) leeway = weigh_anew(t, walk, softmax, true, tiles);
        } while (walk->key > end);
    }
}

INLINE void compute_items(const Tensors *t, int count, local Workspace *space, int consumer) {
    Tiles tiles;  // the first step multiplies whatever these hold, and the second overwrites the result
    Softmax softmax = {0};
    Walk walk = {space, consumer, .step = 0, .fresh = true};
    const Item *item = &walk.item;
    if (consumer == 1) pass_turn(consumer);
    for (uint index = 0; index < count; index++) {
        await_full(space->query_ring, QUERY_STAGES, index);
        walk.item = space->items[index % ITEMS_KEPT];
        walk.queries = rows_along_depth(space->queries[index % QUERY_STAGES] + consumer * 64 * Q_WIDTH, Q_WIDTH, true);
        Softmax finished = softmax;
        softmax = start_softmax(t, item, own_row());

        for (walk.key = opening_key(item); walk.key >= first_key(item); advance(&walk)) {
            score_step(t, &walk, &softmax, &tiles);
            if (is_edge(t, item, walk.key)) hide_unseen(t, item, &softmax, tiles.scores, walk.key);
            const Leeway leeway = weigh_anew(t, &walk, &softmax, false, &tiles);
            walk.fresh = walk.key == opening_key(item);
            if (walk.fresh && index > 0) write_rows(t, space->items[(index - 1) % ITEMS_KEPT], &finished, tiles.output);
            finished = (Softmax){0};  // frees its registers
            take_clear_steps(t, &walk, &softmax, leeway, &tiles);
        }
        if (QUERY_STAGES > 1) release(space->query_ring, QUERY_STAGES, index);  // soon enough, and out of the loop
    }
    await_full(space->ring, STAGES, walk.step);
    pin_sums(tiles.output, V_TILES);
    begin_products();
    start_output(&walk, &tiles);
    await_output(&tiles);
    write_rows(t, space->items[(count - 1u) % ITEMS_KEPT], &softmax, tiles.output);
}

// Three warpgroups share 504 registers a lane. With 40, the one that copies spills, which costs short prompts up to
// 4%. Large heads and masks need the registers more.
#define SUPPLY_REGISTERS (LARGE_HEADS || HAS_MASK ? 40 : 56)
#define COMPUTE_REGISTERS ((504 - SUPPLY_REGISTERS) / 2)

TILE_KERNEL void KERNEL_NAME(TENSOR_PARAMETERS) {
    local Workspace space;
    const Tensors t = TENSORS;
    const int count = count_items(&t);
    if (work_item() == 0) {
        init_ring(space.query_ring, QUERY_STAGES);
        init_ring(space.ring, STAGES);
        async_fence();
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (count == 0) return;

    const int consumer = warpgroup() - 1;
    if (consumer < 0) {
        give_up_registers(SUPPLY_REGISTERS);
        supply_items(&t, &space);
    } else {
        take_registers(COMPUTE_REGISTERS);
        compute_items(&t, count, &space, consumer);
    }
}
