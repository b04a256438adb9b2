// A linear layer for up to TILE_ROWS rows, in one launch. A work-group does one strip (strip.cl).
//
// Each step reads its x as it is, and multiplies it by the norm's weight. RMSNorm's factor is applied to the sums.
// Where x is rounded to f16, it is first multiplied by the power of two that suits the largest of its row that the
// subgroup has met. When that changes, the sums so far change with it.

#include "linear/intel/strip.cl"

TAKES(TILE_ROWS, TILE_ROWS <= 4 && ROW_TILES == 1);
TAKES_FLAG(X_BY_BLOCKS);  // the rows are aligned, and are whole steps

#define RESCALES (NARROWS_X && (NORM || SCALED_ROWS))
#define STEP_VALUES (STEP / LANES)

// Lane l gets the values l, l + LANES, ... of this step, and zeros past `count`.
#define READ_f16 read_global_shorts
#define READ_bf16 read_global_shorts
#define READ_f32 read_global_ints
#define STEP_VALUES_8 8
#define STEP_VALUES_16 4
#define DEFINE_STEP_READER(name, Type)                                                                         \
    INLINE void name(global const Type *row, uint step, int count, float values[STEP_VALUES]) {                \
        if (X_BY_BLOCKS) {                                                                                     \
            const __auto_type bits = PASTE(PASTE(READ_, Type), PASTE(STEP_VALUES_, LANES))(row + step * STEP); \
            EACH(i, STEP_VALUES) values[i] = WIDEN(Type, ((const Type *)&bits)[i]);                            \
        } else EACH(i, STEP_VALUES) {                                                                          \
            const int depth = step * STEP + i * LANES + get_sub_group_local_id();                              \
            values[i] = depth < count ? LOAD(Type, row, depth) : 0;                                            \
        }                                                                                                      \
    }
DEFINE_STEP_READER(read_x_step, X)
DEFINE_STEP_READER(read_norm_step, f32)

// `top` is a power of two, and the row's values so far are under twice that. They are multiplied by 2^14 / top.
#define LEAST_TOP 0x1p-100f
INLINE float multiplier_for(float top) { return as_float(((2u * 127 + 14) << 23) - as_uint(top)); }

INLINE void fit_f16(float values[STEP_VALUES], float *top, Sums sums[COLUMN_TILES][1], int row) {
    float largest = *top;
    EACH(i, STEP_VALUES) largest = fmax(largest, fabs(values[i]));
    const float new_top = as_float(as_uint(sub_group_reduce_max(largest)) & 0x7f800000);
    const float multiplier = multiplier_for(new_top), change = *top * 0x1p-14f * multiplier;
    EACH(i, STEP_VALUES) values[i] *= multiplier;
    EACH(c, COLUMN_TILES) ROW_OF(sums[c][0], row) *= change;
    *top = new_top;
}

#define GEMV_KERNEL TILE_KERNEL
#define COLUMNS STRIP

typedef struct {
    TableSpace table;
    Partial partials[WORK_GROUP / LANES];
    float squares[WORK_GROUP / LANES][TILE_ROWS];
} Workspace;

INLINE void multiply_columns(const Layer *layer, local Workspace *space, int column) {
    const Sizes size = layer->size;
    const int depth_subgroups = WORK_GROUP / LANES;
    const Strip strip = strip_at(layer, column);
    start_prefetching(strip, subgroup(), depth_subgroups);
    const CodeTable table = layer_table(layer, &space->table, WORK_GROUP);
    if (HAS_TABLE) barrier(CLK_LOCAL_MEM_FENCE);

    Sums sums[COLUMN_TILES][1];
    float squares[TILE_ROWS], top[TILE_ROWS];
    EACH(row, TILE_ROWS) {
        squares[row] = 0, top[row] = LEAST_TOP;
        EACH(c, COLUMN_TILES) ROW_OF(sums[c][0], row) = 0;
    }
    _Pragma("nounroll") for (int step = subgroup(); step < strip.steps; step += depth_subgroups) {
        const int ahead = step + PREFETCH_STEPS * depth_subgroups;
        if (PREFETCH_STEPS && ahead < strip.steps) prefetch_weights(strip, ahead);
        Left left[STEP_TILES][1];
        float norm_weights[STEP_VALUES], values[STEP_VALUES];
        if (NORM) read_norm_step(layer->norm, step, size.inputs, norm_weights);
        EACH(row, TILE_ROWS) {
            global const X *x = layer->x + size.x.offset + min(row, size.rows - 1) * size.x.stride;
            read_x_step(x, step, size.inputs, values);
            if (NORM) EACH(i, STEP_VALUES) {
                squares[row] += values[i] * values[i];
                values[i] *= norm_weights[i];
            }
            if (RESCALES) fit_f16(values, &top[row], sums, row);
            EACH(tile, STEP_TILES) set_left(&left[tile][0], row, values + tile * HELD);
        }
        multiply_step(sums, left, strip, table, step);
    }

    EACH(row, TILE_ROWS) {
        if (RESCALES) EACH(c, COLUMN_TILES) ROW_OF(sums[c][0], row) *= top[row] * 0x1p-14f;
        if (NORM) squares[row] = sub_group_reduce_add(squares[row]);
        if (NORM && get_sub_group_local_id() == 0) space->squares[subgroup()][row] = squares[row];
    }
    EACH(c, COLUMN_TILES) share_sums(&space->partials[subgroup()], c, sums[c][0]);
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_CELL(cell, depth_subgroups) {
        float total = 0;
        if (NORM) for (int each = 0; each < depth_subgroups; each++) total += space->squares[each][cell / ROW_CELLS];
        write_cell(layer, space->partials, depth_subgroups, cell, 0, column, NORM ? row_multiplier(size, total) : 1);
    }
}
