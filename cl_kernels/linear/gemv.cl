// A linear layer (layer.cl) for up to ROWS rows, where only reading the weights takes time.
//
// A work-group makes one band of outputs. Its work-items read neighbouring pieces straight from global
// memory: each takes HELD of the band's columns, and every DEPTH_GROUPS-th piece of them.
// RMSNorm costs no pass of its own, since its factor can be applied to the sums.

#include "linear/layer.cl"

#define COLUMNS (8 * BANDS)
#define COLUMN_GROUPS (COLUMNS / HELD)
#define DEPTH_GROUPS (WORK_GROUP / COLUMN_GROUPS)

INLINE int own_column(int held) { return work_item() % COLUMN_GROUPS + held * COLUMN_GROUPS; }

// Eight values of x, times the norm's weight. Past the end they are zero, so any factor will do.
INLINE float8 weighted_x(const Layer *layer, int row, int depth, float8 *squares) {
    float8 x = read_x(layer->x, layer->size.x, min(row, layer->size.rows - 1), depth, layer->size.inputs);
    if (!NORM) return x;
    *squares += x * x;
    return x * LOAD8(f32, layer->norm, depth < layer->size.inputs ? depth : 0);
}

// A scale is applied to the sum over the parts that share it. The zero point is not: beside one large x, the
// others would be lost in a sum of x * (1024 + code).
#define SCALE_PARTS (GROUP_SIZE % PIECE_COLUMNS ? 2 : PACK)

INLINE void add_piece(const Layer *layer, CodeTable table, int first_column, int piece, const Piece *pieces,
                      float8 sums[ROWS][HELD], float8 *squares) {
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int first = 0; first < PACK; first += SCALE_PARTS) {
        const int depth = piece * PIECE_COLUMNS + 8 * first;
        float8 x[SCALE_PARTS];
        UNROLL for (int part = 0; part < SCALE_PARTS; part++)
            x[part] = weighted_x(layer, row, depth + 8 * part, &squares[row]);
        UNROLL for (int held = 0; held < HELD; held++) {
            if (!QUANTISED) {
                sums[row][held] += x[0] * WIDEN8(WORD, pieces[held]);
                continue;
            }
            const int column = first_column + own_column(held), inside = min(depth, layer->size.inputs - 1);
            const Scale scale = read_scale(weight_scale(layer, column, inside), inside);
            float8 unscaled;
            UNROLL for (int part = 0; part < SCALE_PARTS; part++) {
                const float8 codes = CENTRED(unpack8(table, pieces[held], first + part), scale);
                unscaled = part ? unscaled + x[part] * codes : x[part] * codes;
            }
            sums[row][held] += unscaled * STEP_OF(scale);
        }
    }
}

#define GEMV_KERNEL kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) GEMV_ATTRIBUTE

// One more column holds the sums of squares.
typedef struct {
    float partial_sums[DEPTH_GROUPS][ROWS][COLUMNS + 1], totals[ROWS][COLUMNS + 1];
    TableSpace table;
} Workspace;

INLINE void multiply_columns(const Layer *layer, local Workspace *space, int first_column) {
    const Sizes size = layer->size;
    const int depth_group = work_item() / COLUMN_GROUPS;
    const CodeTable table = layer_table(layer, &space->table, WORK_GROUP);
    if (LOCAL_PAIRS) barrier(CLK_LOCAL_MEM_FENCE);

    float8 sums[ROWS][HELD], squares[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
        squares[row] = 0;
        UNROLL for (int held = 0; held < HELD; held++) sums[row][held] = 0;
    }
    for (int first = depth_group; first < size.width; first += IN_FLIGHT * DEPTH_GROUPS) {
        Piece pieces[IN_FLIGHT][HELD];
        UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++) UNROLL for (int held = 0; held < HELD; held++) {
            int piece = first + turn * DEPTH_GROUPS;
            if (piece >= size.width) piece = first;
            pieces[turn][held] = stream_piece(weight_piece(layer, first_column + own_column(held), piece));
        }
        UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++)
            add_piece(layer, table, first_column, first + turn * DEPTH_GROUPS, pieces[turn], sums, squares);
    }

    UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int held = 0; held < HELD; held++)
            space->partial_sums[depth_group][row][own_column(held)] = sum_of(sums[row][held]);
        if (own_column(0) == 0) space->partial_sums[depth_group][row][COLUMNS] = sum_of(squares[row]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(cell, ROWS * (COLUMNS + 1)) {
        int row = cell / (COLUMNS + 1), column = cell % (COLUMNS + 1);
        float total = 0;
        UNROLL for (int group = 0; group < DEPTH_GROUPS; group++) total += space->partial_sums[group][row][column];
        space->totals[row][column] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(row, ROWS) {
        float factor = NORM ? row_multiplier(size, space->totals[row][COLUMNS]) : 1;
        float8 bands[BANDS];
        UNROLL for (int band = 0; band < BANDS; band++) bands[band] = vload8(band, space->totals[row]);
        write_band(layer, row, first_column, bands, factor);
    }
}
