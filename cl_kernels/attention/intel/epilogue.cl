// The end of an item: the key groups' results meet in local memory, merge, and are written (results.cl).
//
// They come in rounds of MERGED_ROWS rows from each subgroup. All at once, they would take so much local memory
// that a core could run few work-groups.

#include "attention/intel/loader.cl"
#include "attention/results.cl"
#include "attention/softmax.cl"

TAKES(MERGED_ROWS, ROW_TILES * TILE_ROWS % MERGED_ROWS == 0);

#define OWN_ROWS (ROW_TILES * TILE_ROWS)
#define OWN_WIDTH ROUND_UP(CEIL_DIV(V_TILES, VALUE_GROUPS), PACK)
#define ROUND_ROWS (ROW_GROUPS * MERGED_ROWS)

INLINE int row_group(const Item *item) { return sharer(item) % ROW_GROUPS; }
INLINE int own_v_tile(const Item *item) { return sharer(item) / ROW_GROUPS * OWN_WIDTH; }

typedef struct {
    float8 values[KEY_GROUPS][ROUND_ROWS][2 * V_TILES];
    float2 weights[KEY_GROUPS][ROUND_ROWS];  // maximum and sum
} Results;

INLINE void share_round(const Tensors *t, const Item *item, local Results *results, const Softmax *softmax,
                        Sums output[ROW_TILES][OWN_WIDTH], int first) {
    const uint column = held_column(0) + OPAQUE_ZERO(item->past);
    EACH(r, ROW_TILES) EACH(i, HELD_ROWS) {
        const float sum = row_sum(softmax[r].sum[i]);
        const uint row = r * TILE_ROWS + held_row(i) - first, at = row_group(item) * MERGED_ROWS + row;
        if (row >= MERGED_ROWS) continue;
        if (column == 0 && own_v_tile(item) == 0)
            results->weights[key_group(item)][at] = (float2)(softmax[r].maximum[i] * t->settings.unit, sum);
        local float *values = (local float *)&results->values[key_group(item)][at][2 * own_v_tile(item)] + column;
        EACH(v, OWN_WIDTH) if (own_v_tile(item) + v < V_TILES)
            UNROLL for (int j = 0; j < HELD_COLUMNS; j++) values[16 * v + j] = output[r][v].at[i][j];
    }
}

INLINE void merge_round(const Tensors *t, const Item *item, local const Results *results, int first) {
    const uint own = own_subgroup(item) * LANES + opaque_lane(item->past);
    _Pragma("nounroll") for (uint cell = own; cell < ROUND_ROWS * ROW_CELLS; cell += WORK_GROUP) {
        const int at = cell / ROW_CELLS, row = at / MERGED_ROWS * OWN_ROWS + first + at % MERGED_ROWS;
        if (row >= item->rows) break;
        State total = empty_state();
        _Pragma("nounroll") for (int group = 0; group < KEY_GROUPS; group++) {
            const float2 weights = results->weights[group][at];
            total = merge(total, make_state(weights.x, weights.y, results->values[group][at][cell % ROW_CELLS]));
        }
        write_cell(t, item, row, cell % ROW_CELLS * 8, total);
    }
}

INLINE void finish(const Tensors *t, const Item *item, local Results *results, const Softmax *softmax,
                   Sums output[ROW_TILES][OWN_WIDTH]) {
    // A compiler that can tell that there is one round frees the output's registers before the merge.
    const int rows = MERGED_ROWS == OWN_ROWS ? OWN_ROWS : min(item->rows, OWN_ROWS);
    _Pragma("nounroll") for (int first = 0; first < rows; first += MERGED_ROWS) {
        share_round(t, item, results, softmax, output, first);
        barrier(CLK_LOCAL_MEM_FENCE);
        merge_round(t, item, results, first);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
