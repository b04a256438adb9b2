// Attention for many rows on Hopper, where copies, products and softmax overlap.
//
// A work-group is three warpgroups. The first only copies (supply_hopper.cl), running ahead into the next
// item. The other two take 64 rows each. While they weigh the scores of one step, the matrix units multiply
// the weights of the step before by its values. That goes on from one item into the next, so an item's rows
// are written after the first step of the following one.

#include "attention/results.cl"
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

// Straight from the registers: local memory already holds the next item.
INLINE void write_rows(const Tensors *t, Item written, const Softmax *softmax, const Sums *output) {
    const Item *item = &written;
    EACH(i, HELD_ROWS) {
        int row = (subgroup() - 4) * TILE_ROWS + held_row(i);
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
        float factor = state.sum == 0 ? 0 : state.values.s0 * native_recip(state.sum);
        global ELEMENT *vector = t->out + row_start(t->settings.out, item, row);
        if (!ALIGNED) {
            EACH(v, V_TILES) EACH(j, HELD_COLUMNS) {
                int column = 16 * v + held_column(j);
                if (exists && column < V_HEAD_SIZE) STORE(ELEMENT, vector, column, output[v].at[i][j] * factor);
            }
            continue;
        }
        EACH(v, V_TILES) {  // neighbouring lanes trade, so that each has four columns in a row
            const float *held = output[v].at[i];
            uint left = pack_pair(held[0] * factor, held[1] * factor);
            uint right = pack_pair(held[2] * factor, held[3] * factor);
            bool odd = lane() & 1;
            uint traded = as_uint(lane_exchange(as_float(odd ? left : right), 1));
            int column = 16 * v + 8 * odd + 2 * (lane() & 2);
            if (exists && column < V_HEAD_SIZE)
                *(global uint2 *)(vector + column) = odd ? (uint2)(traded, right) : (uint2)(left, traded);
        }
    }
}

// So many tiles are weighed while the product still reads the old weights. More would not fit the registers.
#define EARLY_TILES (KEY_TILES * 3 / 8)

// Replaces the weights, unless they exceed a leeway that was not just `raised`. Releases the step's stage.
INLINE bool try_weights(const Tensors *t, Softmax *softmax, const Leeway *leeway, bool mild, bool raised, Tiles *tiles,
                        int key, local Workspace *space, uint step, bool *released) {
    Sums early[EARLY_TILES];
    float references[HELD_ROWS], sums[HELD_ROWS];
    EACH(i, HELD_ROWS) references[i] = leeway->reference[i] - shared_bias(softmax, i, key);
    pin_sums(tiles->scores, KEY_TILES);
    EACH(tile, EARLY_TILES) early[tile] = weigh_tile(t, references, tiles->scores, tile, mild, sums);
    if (exceeds(leeway, sums) && !raised) return false;  // this branch also keeps the wait from moving up
    await_output(tiles);
    if (!*released) release(space->ring, STAGES, step);
    *released = true;
    pin_sums(early, EARLY_TILES);
    EACH(tile, KEY_TILES)
        tiles->weights[tile] =
            to_left(tile < EARLY_TILES ? early[tile] : weigh_tile(t, references, tiles->scores, tile, mild, sums));
    if (exceeds(leeway, sums) && !raised) return false;
    EACH(i, HELD_ROWS) softmax->sum[i] += sums[i];
    return true;
}

// From the step's scores to its weights. Returns whether the maximum was raised, and then a `decay`.
INLINE bool weigh_step(const Tensors *t, Softmax *softmax, Leeway *leeway, Tiles *tiles, int key,
                       local Workspace *space, uint step, float *decay) {
    bool raised = !leeway->holds, released = false;
    _Pragma("nounroll") for (;; raised = true) {
        if (raised) {
            pin_sums(tiles->scores, KEY_TILES);
            raise_maximum(t, softmax, tiles->scores, key, decay);
            *leeway = find_leeway(t, softmax);
        }
        if (LATE_CAP && leeway->mild ? try_weights(t, softmax, leeway, true, raised, tiles, key, space, step, &released)
                         : try_weights(t, softmax, leeway, false, raised, tiles, key, space, step, &released))
            break;
    }
    await_output(tiles);  // passes at once, but the assembler cannot tell that the loop has waited
    return raised;
}

// In place, for a LATE_CAP. The barrier in await_turn comes before any product reads them.
INLINE void scale_queries(local OperandPiece *queries, float factor) {
    EACH(turn, TILE_ROWS * Q_WIDTH / LANES) {
        local OperandPiece *piece = queries + (subgroup() - 4) * TILE_ROWS * Q_WIDTH + turn * LANES + lane();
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
        softmax = start_softmax(t, &item, (subgroup() - 4) * TILE_ROWS);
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

            float decay[HELD_ROWS];
            shape_scores(t, &item, &softmax, tiles.scores, key);
            const bool raised = weigh_step(t, &softmax, &leeway, &tiles, key, space, step, decay);
            fresh = key == opening_key(&item);
            if (raised && !fresh) EACH(v, V_TILES) EACH_HELD(i, j) tiles.output[v].at[i][j] *= decay[i];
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
