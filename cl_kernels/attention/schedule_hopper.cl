// Attention for many rows on Hopper, where copies, products and softmax overlap.
//
// A work-group is three warpgroups. The first only copies: queries, keys and values, each through a ring
// of its own, running ahead into the next item. The other two take 64 rows each. While they compute the
// softmax of one step, the matrix units multiply the weights of the step before by its values.

#include "tile/hopper.cl"
#include "attention/results.cl"
#include "attention/softmax.cl"

typedef struct {
    OperandPiece queries[ROWS * Q_WIDTH];
    Piece keys[STAGES][KEYS * K_WIDTH], values[STAGES][KEYS * V_WIDTH];
    Signals query_ring[1], key_ring[STAGES], value_ring[STAGES];
} __attribute__((aligned(1024))) Workspace;

// An item without keys still takes one step, all of it masked.
INLINE int steps_of(const Item *item) { return max(step_count(item), 1); }

// ---- The warpgroup that copies

#define TURN_ROWS (WARPGROUP / SLICES)  // that the warpgroup copies at once
#define TURNS (KEYS / TURN_ROWS)

INLINE void publish(local Signals *signals) {
    if (ALIGNED) {
        arrive_after_copies(&signals->full);
    } else {  // some pieces were stored, not copied
        commit_copies();
        await_copies(0);
        async_fence();
        arrive(&signals->full);
    }
}

INLINE void locate_step(const Tensors *t, const Item *item, int first, uint *places) {
    EACH(turn, TURNS) places[turn] = locate(t, item, first + turn * TURN_ROWS + slice_row(work_item()));
}

INLINE void fill_stage(const Tensors *t, const Item *item, int first, const uint *places, bool is_value,
                       local Piece *panel, local Signals *signals) {
    EACH(turn, TURNS) {
        int key = first + turn * TURN_ROWS + slice_row(work_item());
        if (is_value)
            stage_value(t, item, key, places[turn], has_key(item, key), panel + turn * TURN_ROWS * V_WIDTH, 0,
                        work_item());
        else
            stage_key(t, item, key, places[turn], has_key(item, key), panel + turn * TURN_ROWS * K_WIDTH, 0,
                      work_item());
    }
    publish(signals);
}

INLINE void fill_queries(const Tensors *t, const Item *item, local Workspace *space, uint items_done) {
    await_free(space->query_ring, 1, items_done);
    PRAGMA(unroll 4) for (int row = 0; row < ROWS; row += WARPGROUP / VECTOR_SLICES)
        stage_queries(t, item, space->queries, row, work_item());
    publish(space->query_ring);
}

INLINE void copy_item(const Tensors *t, const Item *item, local Workspace *space, uint items_done, uint steps_done) {
    uint places[TURNS], next_places[TURNS];
    locate_step(t, item, first_key(item), places);
    for (int step = 0; step < steps_of(item); step++) {
        uint use = steps_done + step, stage = use % STAGES;
        int first = first_key(item) + step * KEYS;
        locate_step(t, item, first + KEYS, next_places);
        await_free(space->key_ring, STAGES, use);
        fill_stage(t, item, first, places, false, space->keys[stage], &space->key_ring[stage]);
        if (step == 0) fill_queries(t, item, space, items_done);  // free later than the keys
        await_free(space->value_ring, STAGES, use);
        fill_stage(t, item, first, places, true, space->values[stage], &space->value_ring[stage]);
        EACH(turn, TURNS) places[turn] = next_places[turn];
    }
}

// ---- The warpgroups that compute

INLINE void start_scores(Sums *scores, Operand queries, local Workspace *space, uint step) {
    await_full(space->key_ring, STAGES, step);
    Operand keys = rows_along_depth(space->keys[step % STAGES], K_WIDTH, DENSE);
    pin_sums(scores, KEY_TILES);
    begin_products();
    UNROLL for (int depth = 0; depth < K_TILES; depth++)
        multiply_panels(scores, KEY_TILES, describe(queries, 0, 16 * depth), describe(keys, 0, 16 * depth), depth > 0);
    commit_products();
}

INLINE void start_output(Sums *output, const float *decay, const Left *weights, local Workspace *space, uint step) {
    EACH(v, V_TILES) EACH_HELD(i, j) output[v].at[i][j] *= decay[i];
    await_full(space->value_ring, STAGES, step);
    Operand values = rows_across_depth(space->values[step % STAGES], V_WIDTH, DENSE);
    pin_sums(output, V_TILES);
    begin_products();
    EACH(tile, KEY_TILES) multiply_add_panel(output, V_TILES, weights[tile], values, 16 * tile);
    commit_products();
}

// The two warpgroups start their products in turn, so that one's softmax falls under the other's products.
INLINE void await_turn(int consumer) { asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory"); }
INLINE void pass_turn(int consumer) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory"); }

// Straight from the registers: local memory already holds the next item.
INLINE void write_rows(const Tensors *t, const Item *item, const Softmax *softmax, const Sums *output) {
    EACH(i, HELD_ROWS) {
        int row = softmax->row + held_row(i);
        bool exists = row < item->rows, leads = exists && held_column(0) == 0;
        State state = make_state(softmax->maximum[i] * t->settings.unit, row_sum(softmax->sum[i]), 1);
        if (item->part >= 0) {
            if (leads) *part_weights(t, item->part, row) = (float2)(state.maximum, state.sum);
            global float *sums = part_values(t, item->part, row) + held_column(0);
            EACH(v, V_TILES) EACH(block, 2) {
                const float *held = &output[v].at[i][2 * block];
                if (exists) *(global float2 *)(sums + 16 * v + 8 * block) = (float2)(held[0], held[1]);
            }
            continue;
        }
        state = add_sink(t, item, row, state);
        if (leads && t->lse) t->lse[row_start(t->settings.lse, item, row)] = log_sum_exp(state);
        float factor = state.values.s0 * normaliser(state);
        global ELEMENT *vector = t->out + row_start(t->settings.out, item, row);
        if (!ALIGNED) {
            EACH(v, V_TILES) EACH(j, HELD_COLUMNS) {
                int column = 16 * v + held_column(j);
                if (exists && column < V_HEAD_SIZE) STORE(ELEMENT, vector, column, output[v].at[i][j] * factor);
            }
            continue;
        }
        UNROLL for (int v = 0; v < V_TILES; v += 2) {
            uint pairs[4];
            UNROLL for (int block = 0; block < 4; block++) {
                const float *held = &output[MIN(v + block / 2, V_TILES - 1)].at[i][block % 2 * 2];
                pairs[block] = pack_pair(held[0] * factor, held[1] * factor);
            }
            uint4 piece = trade_blocks(pairs);
            int column = 16 * v + 8 * (lane() & 3);
            if (exists && column < V_HEAD_SIZE) *(global uint4 *)(vector + column) = piece;
        }
    }
}

INLINE void compute_item(const Tensors *t, const Item *item, local Workspace *space, int consumer, uint items_done,
                         uint steps_done) {
    Softmax softmax = start_softmax(t, item, (subgroup() - 4) * TILE_ROWS);
    Sums scores[KEY_TILES], output[V_TILES];
    Left weights[KEY_TILES];
    float decay[HELD_ROWS];
    const uint last = steps_done + steps_of(item) - 1;
    int key = first_key(item);

    Operand queries = rows_along_depth(space->queries + consumer * 64 * Q_WIDTH, Q_WIDTH, true);
    await_full(space->query_ring, 1, items_done);
    start_scores(scores, queries, space, steps_done);
    await_products(0);
    pin_sums(scores, KEY_TILES);
    release(space->key_ring, STAGES, steps_done);
    if (last == steps_done) release(space->query_ring, 1, items_done);
    softmax_step(t, item, &softmax, scores, key, is_edge(t, item, key), decay);
    EACH(tile, KEY_TILES) weights[tile] = to_left(scores[tile]);
    EACH(v, V_TILES) EACH_HELD(i, j) output[v].at[i][j] = 0;

    for (uint step = steps_done + 1; step <= last; step++) {
        key += KEYS;
        await_turn(consumer);
        start_scores(scores, queries, space, step);
        start_output(output, decay, weights, space, step - 1);
        pass_turn(consumer);
        await_products(1);
        pin_sums(scores, KEY_TILES);
        release(space->key_ring, STAGES, step);
        if (step == last) release(space->query_ring, 1, items_done);
        softmax_step(t, item, &softmax, scores, key, is_edge(t, item, key), decay);
        pin_sums(scores, KEY_TILES);
        // This passes at once, but its loop keeps the assembler from moving the next wait above the softmax.
        await_full(space->value_ring, STAGES, step - 1);
        await_products(0);
        pin_sums(output, V_TILES);
        release(space->value_ring, STAGES, step - 1);
        EACH(tile, KEY_TILES) weights[tile] = to_left(scores[tile]);
    }

    start_output(output, decay, weights, space, last);
    await_products(0);
    pin_sums(output, V_TILES);
    release(space->value_ring, STAGES, last);
    write_rows(t, item, &softmax, output);
}

TILE_KERNEL void KERNEL_NAME(TENSOR_PARAMETERS) {
    local Workspace space;
    const Tensors t = TENSORS;
    const int team = team_of(&t, get_group_id(0)), begin = first_item(&t, team), end = first_item(&t, team + 1);
    if (work_item() == 0) {
        init_ring(space.query_ring, 1);
        init_ring(space.key_ring, STAGES);
        init_ring(space.value_ring, STAGES);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int consumer = warpgroup() - 1;
    uint steps_done = 0;
    if (consumer < 0) {
        give_up_registers(56);
        for (int index = begin; index < end; index++) {
            Item item = item_at(&t, get_group_id(0), index);
            copy_item(&t, &item, &space, index - begin, steps_done);
            steps_done += steps_of(&item);
        }
        commit_copies();
        await_copies(0);
    } else {
        take_registers(224);
        if (consumer == 1) pass_turn(consumer);
        for (int index = begin; index < end; index++) {
            Item item = item_at(&t, get_group_id(0), index);
            compute_item(&t, &item, &space, consumer, index - begin, steps_done);
            steps_done += steps_of(&item);
        }
    }
}
