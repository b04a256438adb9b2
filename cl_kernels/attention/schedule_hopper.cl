// Attention for many rows on Hopper, where copies, products and softmax overlap.
//
// A work-group is three warpgroups. The first only copies (supply_hopper.cl), running ahead into the next
// item. The other two take 64 rows each. While they weigh the scores of one step, the matrix units multiply
// the weights of the step before by its values. That goes on from one item into the next, so an item's rows
// are written after the first step of the following one.

#include "attention/results_hopper.cl"
#include "attention/softmax_lazy.cl"
#include "attention/supply_hopper.cl"

// What the matrix units read and write.
typedef struct {
    Sums scores[KEY_TILES], output[V_TILES];
    Left weights[KEY_TILES];
} Tiles;

INLINE void start_scores(Tiles *tiles, Operand queries, local Workspace *space, uint step) {
    Operand keys = rows_along_depth(space->keys[step % STAGES], K_WIDTH, DENSE);
    EACH(depth, K_TILES) {
        ulong left = describe(queries, 0, 16 * depth), right = describe(keys, 0, 16 * depth);
        multiply_panels(tiles->scores, KEY_TILES, left, right, depth > 0);
    }
    commit_products();
}

// Adds the weights of the step before times their values. An item's first ones are `fresh`: they overwrite.
INLINE void start_output(Tiles *tiles, bool fresh, local Workspace *space, uint step) {
    Operand values = rows_across_depth(space->values[step % STAGES], V_WIDTH, DENSE);
    EACH(tile, KEY_TILES)
        multiply_by_panel(tiles->output, V_TILES, tiles->weights[tile], values, 16 * tile, tile > 0 || !fresh);
    commit_products();
}

INLINE void await_output(Tiles *tiles) {
    await_products(0);
    pin_sums(tiles->output, V_TILES);
}

// The two warpgroups start their products in turn, so that one's softmax falls under the other's products.
INLINE void await_turn(int consumer) { asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory"); }
INLINE void pass_turn(int consumer) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory"); }

// So many tiles are weighed while the product still reads the old weights. More would not fit the registers.
#define EARLY_TILES (KEY_TILES * 3 / 8)

// A step's progress from its scores to its weights.
typedef struct {
    int key;
    local Signals *stage;
    bool raised;  // whether the maximum was; then what was summed before is to be multiplied by `decay`
    float decay[HELD_ROWS];
} Weighing;

// Replaces the old weights, unless the new ones exceed the leeway. Releases the stage, once.
INLINE bool try_weights(const Tensors *t, Softmax *softmax, const Leeway *leeway, bool mild, Tiles *tiles,
                        const Weighing *weighing, bool *released) {
    Sums early[EARLY_TILES];
    float references[HELD_ROWS], sums[HELD_ROWS];
    EACH(i, HELD_ROWS) references[i] = leeway->reference[i] - shared_bias(softmax, i, weighing->key);
    pin_sums(tiles->scores, KEY_TILES);
    EACH(tile, EARLY_TILES) early[tile] = weigh_tile(t, references, tiles->scores, tile, mild, sums);
    if (exceeds(leeway, sums) && !weighing->raised) return false;  // this branch also keeps the wait from moving up

    await_output(tiles);
    if (!*released) release_stage(weighing->stage);
    *released = true;
    pin_sums(early, EARLY_TILES);
    EACH(tile, KEY_TILES)
        tiles->weights[tile] =
            to_left(tile < EARLY_TILES ? early[tile] : weigh_tile(t, references, tiles->scores, tile, mild, sums));
    if (exceeds(leeway, sums) && !weighing->raised) return false;
    EACH(i, HELD_ROWS) softmax->sum[i] += sums[i];
    return true;
}

// Tries the old maximum first, if that holds.
INLINE void weigh_step(const Tensors *t, Softmax *softmax, Leeway *leeway, Tiles *tiles, Weighing *weighing) {
    bool released = false;
    _Pragma("nounroll") for (weighing->raised = !leeway->holds;; weighing->raised = true) {
        if (weighing->raised) {
            pin_sums(tiles->scores, KEY_TILES);
            raise_maximum(t, softmax, tiles->scores, weighing->key, weighing->decay);
            *leeway = find_leeway(t, softmax);
        }
        // Two copies, each without a branch.
        if (LATE_CAP && leeway->mild ? try_weights(t, softmax, leeway, true, tiles, weighing, &released)
                                     : try_weights(t, softmax, leeway, false, tiles, weighing, &released))
            break;
    }
    await_output(tiles);  // passes at once, but the assembler cannot tell that the loop has waited
}

// In place, for a LATE_CAP. The barrier in await_turn comes before any product reads them.
INLINE void scale_queries(local OperandPiece *queries, float factor) {
    EACH(turn, TILE_ROWS * Q_WIDTH / LANES) {
        local OperandPiece *piece = queries + own_row() * Q_WIDTH + turn * LANES + lane();
        *piece = NARROW8(OPERAND, WIDEN8(OPERAND, *piece) * factor);
    }
    async_fence();
}

INLINE void compute_items(const Tensors *t, int count, local Workspace *space, int consumer) {
    Tiles tiles;  // the first step multiplies whatever these hold, and the second overwrites the result
    Softmax softmax = {0};
    bool fresh = true;
    uint step = 0;
    if (consumer == 1) pass_turn(consumer);
    for (uint index = 0; index < count; index++) {
        await_full(space->query_ring, QUERY_STAGES, index);
        if (LATE_CAP) scale_queries(space->queries[index % QUERY_STAGES], t->settings.query_factor);
        const Item item = space->items[index % ITEMS_KEPT];
        const Operand queries =
            rows_along_depth(space->queries[index % QUERY_STAGES] + consumer * 64 * Q_WIDTH, Q_WIDTH, true);
        const Softmax finished = softmax;
        softmax = start_softmax(t, &item, own_row());
        Leeway leeway = {.holds = false};

        for (int key = opening_key(&item); key >= first_key(&item); key -= KEYS, step++) {
            await_full(space->ring, STAGES, step);
            await_turn(consumer);
            pin_sums(tiles.scores, KEY_TILES);
            pin_sums(tiles.output, V_TILES);
            begin_products();
            start_scores(&tiles, queries, space, step);
            start_output(&tiles, fresh, space, step);
            pass_turn(consumer);
            await_products(1);
            pin_sums(tiles.scores, KEY_TILES);
            if (QUERY_STAGES == 1 && key == first_key(&item)) release(space->query_ring, QUERY_STAGES, index);

            Weighing weighing = {key, &space->ring[step % STAGES]};
            shape_scores(t, &item, &softmax, tiles.scores, key);
            weigh_step(t, &softmax, &leeway, &tiles, &weighing);
            fresh = key == opening_key(&item);
            if (weighing.raised && !fresh)
                EACH(v, V_TILES) EACH_HELD(i, j) tiles.output[v].at[i][j] *= weighing.decay[i];
            if (fresh && index > 0) write_rows(t, space->items[(index - 1) % ITEMS_KEPT], &finished, tiles.output);
        }
        if (QUERY_STAGES > 1) release(space->query_ring, QUERY_STAGES, index);  // soon enough, and out of the loop
    }
    await_full(space->ring, STAGES, step);
    pin_sums(tiles.output, V_TILES);
    begin_products();
    start_output(&tiles, fresh, space, step);
    await_output(&tiles);
    write_rows(t, space->items[(count - 1u) % ITEMS_KEPT], &softmax, tiles.output);
}

TILE_KERNEL void KERNEL_NAME(TENSOR_PARAMETERS) {
    local Workspace space;
    const Tensors t = TENSORS;
    const int begin = first_item(&t, get_group_id(0)), count = first_item(&t, get_group_id(0) + 1) - begin;
    if (work_item() == 0) {
        init_ring(space.query_ring, QUERY_STAGES);
        init_ring(space.ring, STAGES);
        async_fence();
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (count == 0) return;

    const int consumer = warpgroup() - 1;
    if (consumer < 0) {
        give_up_registers(40);
        supply_items(&t, planned_items(&t) + begin, count, &space);
    } else {
        take_registers(232);
        compute_items(&t, count, &space, consumer);
    }
}
