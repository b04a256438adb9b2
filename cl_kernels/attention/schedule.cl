// Attention on the tile layer: two tiled products around an online softmax. Scores stay in registers.
//
// A work-group takes its items one after another. For each, it stages the queries in local memory, and
// streams the keys and values through a ring of STAGES stages of KEYS keys.
//
// Its subgroups divide the rows by ROW_GROUPS (prefill), each stage's keys by KEY_GROUPS (decode), and
// the value columns by VALUE_GROUPS (wide heads). A subgroup holds ROW_TILES x KEY_TILES tiles of scores
// and ROW_TILES x HELD_V_TILES tiles of output. In the end they meet in local memory and merge.

#include "attention/results.cl"
#include "attention/softmax.cl"

TAKES(ROW_GROUPS, ROW_GROUPS * ROW_TILES * TILE_ROWS == ROWS);
TAKES(KEY_GROUPS, KEY_GROUPS * KEY_TILES * 16 == KEYS);
TAKES(VALUE_GROUPS, VALUE_GROUPS * ROW_GROUPS * KEY_GROUPS * LANES == WORK_GROUP);
TAKES(STAGES, STAGES >= 1);
TAKES_FLAG(FOLD_REDUCTION);  // see results.cl

#define HELD_V_TILES CEIL_DIV(V_TILES, VALUE_GROUPS)
#define MERGE_STRIDE (16 * V_TILES + 8)  // the padding spreads a column over the banks

typedef struct {
    Piece keys[KEYS * K_WIDTH], values[V_IN_K ? 1 : KEYS * V_WIDTH];
    Scale key_scales[QUANTISED ? KEYS : 1], value_scales[QUANTISED ? KEYS : 1];
} __attribute__((aligned(128))) Stage;

// Where a step's keys lie is copied LEAD steps before they are. A load would return only after the copies
// that were started before it, and so leave just one stage in flight.
#define LEAD MAX(STAGES - 1, 1)
#define STEP_PLACES (KEYS / PLACE_KEYS)

typedef union {
    struct {
        Stage stages[STAGES];
        OperandPiece queries[ROUND_UP(ROWS, 8) * Q_WIDTH];
        int places[2 * LEAD][STEP_PLACES];
    } inputs;
    struct {
        float values[KEY_GROUPS * ROWS][MERGE_STRIDE];
        float2 weights[KEY_GROUPS * ROWS];  // maximum and sum
        int is_last;
    } results;
} Workspace;

// This subgroup's share.
INLINE int key_group(void) { return subgroup() % KEY_GROUPS; }
INLINE int own_key(void) { return key_group() * KEY_TILES * 16; }
INLINE int own_row(void) { return subgroup() / KEY_GROUPS % ROW_GROUPS * ROW_TILES * TILE_ROWS; }
INLINE int own_v_tile(void) { return subgroup() / (KEY_GROUPS * ROW_GROUPS) % VALUE_GROUPS * HELD_V_TILES; }

#define TURNS CEIL_DIV(KEYS * SLICES, WORK_GROUP)  // slices of a stage for each work-item

INLINE void stage_places(const Tensors *t, const Item *item, local Workspace *space, uint step) {
    _Pragma("nounroll") SHARED(place, STEP_PLACES) {
        int key = first_key(item) + step * KEYS + place * PLACE_KEYS;
        stage_place(t, item, key, &space->inputs.places[step % (2 * LEAD)][place]);
    }
}

INLINE void start_stage(const Tensors *t, const Item *item, local Workspace *space, int step) {
    local Stage *stage = &space->inputs.stages[RING_SLOT(step)];
    if (step < step_count(item)) {
        uint places[TURNS];
        EACH(turn, TURNS) {
            int row = slice_row(turn * WORK_GROUP + work_item()) % KEYS;
            places[turn] = DENSE ? 0 : space->inputs.places[(uint)step % (2 * LEAD)][row / PLACE_KEYS];
        }
        EACH(turn, TURNS) {
            int slice = turn * WORK_GROUP + work_item();
            if (KEYS * SLICES % WORK_GROUP && slice >= KEYS * SLICES) break;
            int key = first_key(item) + step * KEYS + slice_row(slice);
            stage_key(t, item, key, places[turn], has_key(item, key), stage->keys, stage->key_scales, slice);
            if (!V_IN_K)
                stage_value(t, item, key, places[turn], has_key(item, key), stage->values, stage->value_scales,
                            slice);
        }
        stage_places(t, item, space, step + LEAD);
    }
    commit_copies();
}

INLINE void multiply_keys(Sums scores[ROW_TILES][KEY_TILES], local const OperandPiece *queries, Panel keys) {
    EACH(r, ROW_TILES) EACH(tile, KEY_TILES) EACH_HELD(i, j) scores[r][tile].at[i][j] = 0;
    ALONG_DEPTH(depth, K_TILES) {
        Left query[ROW_TILES];
        EACH(r, ROW_TILES) query[r] = load_left(queries, Q_WIDTH, own_row() + r * TILE_ROWS, 16 * depth);
        EACH(tile, KEY_TILES) {
            Right key = load_right_transposed(keys, own_key() + 16 * tile, 16 * depth);
            EACH(r, ROW_TILES) multiply_add(&scores[r][tile], &query[r], &key);
        }
    }
}

INLINE void multiply_values(Sums output[ROW_TILES][HELD_V_TILES], Sums weights[ROW_TILES][KEY_TILES], Panel values) {
    EACH(tile, KEY_TILES) {
        Left weight[ROW_TILES];
        EACH(r, ROW_TILES) weight[r] = to_left(weights[r][tile]);
        EACH(v, HELD_V_TILES) {
            Right value = load_right(values, own_key() + 16 * tile, 16 * min(own_v_tile() + v, V_TILES - 1));
            EACH(r, ROW_TILES) multiply_add(&output[r][v], &weight[r], &value);
        }
    }
}

INLINE void share_results(const Tensors *t, const Item *item, local Workspace *space, const Softmax *softmax,
                          Sums output[ROW_TILES][HELD_V_TILES]) {
    EACH(r, ROW_TILES) EACH(i, HELD_ROWS) {
        float sum = row_sum(softmax[r].sum[i]);
        int row = softmax[r].scoring.first_row + held_row(i), at = key_group() * ROWS + row;
        if (row >= item->rows) continue;
        if (held_column(0) == 0 && own_v_tile() == 0)
            space->results.weights[at] = (float2)(softmax[r].maximum[i] * t->settings.unit, sum);
        EACH(v, HELD_V_TILES) UNROLL for (int j = 0; j < HELD_COLUMNS; j++)
            if (own_v_tile() + v < V_TILES)
                space->results.values[at][16 * (own_v_tile() + v) + held_column(j)] = output[r][v].at[i][j];
    }
}

// Merges the first `groups` results of each cell.
INLINE void merge_results(const Tensors *t, const Item *item, local const Workspace *space, int groups) {
    _Pragma("nounroll") SHARED(cell, item->rows * ROW_CELLS) {
        int row = cell / ROW_CELLS, column = cell % ROW_CELLS * 8;
        State total = empty_state();
        EACH(group, KEY_GROUPS)
            if (group < groups) total.maximum = fmax(total.maximum, space->results.weights[group * ROWS + row].x);
        EACH(group, KEY_GROUPS) {
            int at = (group < groups ? group : 0) * ROWS + row;
            float2 weights = space->results.weights[at];
            float8 values = *(local const float8 *)&space->results.values[at][column];
            total = absorb(total, make_state(group < groups ? weights.x : -INFINITY, weights.y, values));
        }
        write_cell(t, item, row, column, total);
    }
}

// A decode step has fewer cells than work-items, so SHARERS of them fetch the parts of each cell.
#define SHARERS MAX(1, MIN(KEY_GROUPS, WORK_GROUP / (GROUP * ROW_CELLS)))

INLINE void share_parts(const Tensors *t, const Item *item, local Workspace *space) {
    _Pragma("nounroll") SHARED(task, item->rows * ROW_CELLS * SHARERS) {
        int column = task % ROW_CELLS * 8, sharer = task / ROW_CELLS % SHARERS, row = task / (ROW_CELLS * SHARERS);
        State state = merge_parts(t, item, row, column, sharer, SHARERS);
        *(local float8 *)&space->results.values[sharer * ROWS + row][column] = state.values;
        if (column == 0) space->results.weights[sharer * ROWS + row] = (float2)(state.maximum, state.sum);
    }
}

// Writes the item's result. If that is its job's last part, a second round writes the job's.
INLINE void finish(const Tensors *t, Item item, local Workspace *space) {
    _Pragma("nounroll") for (int groups = KEY_GROUPS;; groups = SHARERS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        merge_results(t, &item, space, groups);
        if (!FOLD_REDUCTION || item.part < 0 || !wrote_last_part(t, &item, &space->results.is_last)) break;
        share_parts(t, &item, space);
        item.part = -1;
    }
}

INLINE void attend(const Tensors *t, const Item *item, local Workspace *space) {
    EACH(step, LEAD) stage_places(t, item, space, step);
    commit_copies();
    SHARED(slice, ROUND_UP(ROWS, 8) * VECTOR_SLICES) stage_queries(t, item, space->inputs.queries, 0, slice);
    commit_copies();
    if (!DENSE) {
        await_copies(1);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    EACH(step, STAGES - 1) start_stage(t, item, space, step);

    Softmax softmax[ROW_TILES];
    Sums output[ROW_TILES][HELD_V_TILES];
    EACH(r, ROW_TILES) {
        softmax[r] = start_softmax(t, item, own_row() + r * TILE_ROWS);
        EACH(v, HELD_V_TILES) EACH_HELD(i, j) output[r][v].at[i][j] = 0;
    }

    for (int step = 0; step < step_count(item); step++) {
        ADVANCE_RING(start_stage(t, item, space, step + STAGES - 1));
        local const Stage *stage = &space->inputs.stages[RING_SLOT(step)];
        Panel keys = {stage->keys, stage->key_scales, K_WIDTH, DENSE};
        Panel values = {stage->values, stage->value_scales, V_WIDTH, DENSE};
        if (V_IN_K) values = keys;
        int key = first_key(item) + step * KEYS;

        // output = output * decay + weights(queries x keys^T) x values
        Sums scores[ROW_TILES][KEY_TILES];
        multiply_keys(scores, space->inputs.queries, keys);
        EACH(r, ROW_TILES) {
            float decay[HELD_ROWS];
            softmax_step(t, item, &softmax[r], scores[r], key + own_key(), decay);
            EACH(v, HELD_V_TILES) EACH_HELD(i, j) output[r][v].at[i][j] *= decay[i];
        }
        multiply_values(output, scores, values);
    }

    commit_copies();
    await_copies(0);
    barrier(CLK_LOCAL_MEM_FENCE);  // the results take the inputs' place
    share_results(t, item, space, softmax, output);
    finish(t, *item, space);
    barrier(CLK_LOCAL_MEM_FENCE);
}
