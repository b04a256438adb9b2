// Where an item's result goes: straight to the output, or to a part that is reduced with the others.
//
// A part is [ROWS][16 * V_TILES] weighted sums, then [ROWS] pairs of maximum and sum. Parts merge in their
// own order, whoever does it, so results are the same from run to run. A cell is eight columns of a row.

#include "attention/item.cl"
#include "attention/state.cl"

#define ROW_CELLS CEIL_DIV(V_HEAD_SIZE, 8)
#ifndef PART_ROWS  // a kernel may merge the parts of one with other tiles
#define PART_ROWS ROWS
#endif
#define PART_FLOATS ROUND_UP(PART_ROWS * (16 * V_TILES + 2), 32)

INLINE global float *part_values(const Tensors *t, int part, int row) {
    return t->parts + (long)part * PART_FLOATS + row * 16 * V_TILES;
}

INLINE global float2 *part_weights(const Tensors *t, int part, int row) {
    return (global float2 *)part_values(t, part, PART_ROWS) + row;
}

// A sink is one more score, with no value.
INLINE State add_sink(const Tensors *t, const Item *item, int row, State state) {
    return t->sinks ? merge(state, make_state(t->sinks[head_of(item, row)] * M_LOG2E_F, 1, 0)) : state;
}

INLINE void write_output(const Tensors *t, const Item *item, int row, int column, State state) {
    state = add_sink(t, item, row, state);
    global ELEMENT *vector = t->out + row_start(t->settings.out, item, row);
    float8 result = state.values * normaliser(state);
    if (ALIGNED)
        STORE8(ELEMENT, vector, column, result);
    else
        STORE8_RAGGED(ELEMENT, vector, column, result, V_HEAD_SIZE);
    if (t->lse && column == 0) t->lse[row_start(t->settings.lse, item, row)] = log_sum_exp(state);
}

INLINE void write_cell(const Tensors *t, const Item *item, int row, int column, State state) {
    if (item->part < 0) {
        write_output(t, item, row, column, state);
        return;
    }
    STORE8(f32, part_values(t, item->part, row), column, state.values);
    if (column == 0) *part_weights(t, item->part, row) = (float2)(state.maximum, state.sum);
}

// Every `stride`-th part of a cell, from part `first` of its job. PARTS_AT_ONCE are loaded together.
INLINE State merge_parts(const Tensors *t, const Item *item, int row, int column, int first, int stride) {
    State total = empty_state();
    for (; first < item->parts; first += PARTS_AT_ONCE * stride) {
        State loaded[PARTS_AT_ONCE];
        EACH(i, PARTS_AT_ONCE) {
            int part = item->first_part + first + i * stride;
            loaded[i] = empty_state();
            if (first + i * stride < item->parts) {
                float2 weights = *part_weights(t, part, row);
                loaded[i] = make_state(weights.x, weights.y, LOAD8(f32, part_values(t, part, row), column));
            }
        }
        float maximum = total.maximum;
        EACH(i, PARTS_AT_ONCE) maximum = fmax(maximum, loaded[i].maximum);
        total = rebase(total, maximum);
        EACH(i, PARTS_AT_ONCE) total = absorb(total, loaded[i]);
    }
    return total;
}

// With FOLD_REDUCTION, the work-group that writes a job's last part reduces them all. Nobody waits.
INLINE bool wrote_last_part(const Tensors *t, const Item *item, local int *is_last) {
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (work_item() == 0) {
        global int *written = t->plan + t->settings.counters_at + item->first_part;
        *is_last = count_arrival(written) == item->parts - 1;
        if (*is_last) *written = 0;  // ready for the next launch
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *is_last;
}
