// The epilogue: a consumer writes an item's rows straight from its registers, as local memory holds the next item.

#include "attention/results.cl"
#include "attention/softmax.cl"
#include "tile/hopper.cl"

TAKES(VALUE_GROUPS, VALUE_GROUPS == 1 || (VALUE_GROUPS == 2 && V_HEAD_SIZE % 32 == 0));

#define OWN_V_TILES (V_TILES / VALUE_GROUPS)

// The first of this subgroup's rows, and of its columns. The producer's four subgroups have none.
INLINE int own_row(void) {
    return (VALUE_GROUPS > 1 ? subgroup() % (WARPGROUP / LANES) : subgroup() - WARPGROUP / LANES) * TILE_ROWS;
}
INLINE int own_column(void) { return VALUE_GROUPS > 1 ? (work_item() / WARPGROUP - 1) * 16 * OWN_V_TILES : 0; }

// Held row i of the output, times `factor`.
INLINE void store_row(global ELEMENT *vector, const Sums *output, int i, float factor, bool exists) {
    if (!ALIGNED) {
        if (exists) EACH(v, OWN_V_TILES) EACH(j, HELD_COLUMNS) {
            const int column = 16 * v + held_column(j);
            if (column < V_HEAD_SIZE) STORE(ELEMENT, vector, column, output[v].at[i][j] * factor);
        }
        return;
    }
    // Neighbouring lanes trade, so that each has four columns in a row. All trades overlap, before the one branch.
    const bool odd = lane() & 1;
    uint2 fours[OWN_V_TILES];
    EACH(v, OWN_V_TILES) {
        const float *held = output[v].at[i];
        const uint left = pack_pair(held[0] * factor, held[1] * factor);
        const uint right = pack_pair(held[2] * factor, held[3] * factor);
        const uint traded = as_uint(lane_exchange(as_float(odd ? left : right), 1));
        fours[v] = odd ? (uint2)(traded, right) : (uint2)(left, traded);
    }
    if (exists) EACH(v, OWN_V_TILES) {
        const int column = 16 * v + 8 * odd + 2 * (lane() & 2);
        if (column < V_HEAD_SIZE) *(global uint2 *)(vector + column) = fours[v];
    }
}

INLINE void write_rows(const Tensors *t, Item item, const Softmax *softmax, const Sums *output) {
    // Else the compiler works addresses out beforehand, and they take registers from every step.
    int first_row = own_row() + held_row(0), first_column = own_column() + held_column(0);
    asm volatile("" : "+r"(first_row), "+r"(first_column));
    float sums[HELD_ROWS];  // first, since an exchange would queue behind the stores
    EACH(i, HELD_ROWS) sums[i] = row_sum(softmax->sum[i]);
    EACH(i, HELD_ROWS) {
        const int row = first_row + 8 * i;
        const bool exists = row < item.rows, leads = exists && first_column == 0;
        // Pinned, since a product that is fused into maximum - maximum leaves its rounding error there.
        State state = make_state(pinned(softmax->maximum[i] * t->settings.unit), sums[i], 1);
        if (item.part >= 0) {
            if (leads) *part_weights(t, item.part, row) = (float2)(state.maximum, state.sum);
            global float *values = part_values(t, item.part, row) + first_column;
            EACH(v, OWN_V_TILES) EACH(block, 2) {
                const float *held = &output[v].at[i][2 * block];
                if (exists) *(global float2 *)(values + 16 * v + 8 * block) = (float2)(held[0], held[1]);
            }
            continue;
        }
        state = add_sink(t, &item, row, state);
        if (leads && t->lse) t->lse[row_start(t->settings.lse, &item, row)] = log_sum_exp(state);
        // out = output * (decay by the sink) / sum
        const float factor = state.sum == 0 ? 0 : state.values.s0 * native_recip(state.sum);
        store_row(t->out + row_start(t->settings.out, &item, row) + own_column(), output, i, factor, exists);
    }
}
