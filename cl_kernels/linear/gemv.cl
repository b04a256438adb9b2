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

INLINE void add_piece(const Layer *layer, int first_column, int piece, const Piece *pieces, float8 sums[ROWS][HELD],
                      float8 *squares) {
    UNROLL for (int part = 0; part < PACK; part++) {
        int depth = piece * PIECE_COLUMNS + 8 * part;
        int within = depth < layer->size.inputs ? depth : 0;  // past the end x is zero, so any factor will do
        float8 x[ROWS];
        UNROLL for (int row = 0; row < ROWS; row++) {
            x[row] = read_x(layer->x, layer->size.x, min(row, layer->size.rows - 1), depth, layer->size.inputs);
            if (NORM) {
                squares[row] += x[row] * x[row];
                x[row] *= LOAD8(f32, layer->norm, within);
            }
        }
        UNROLL for (int held = 0; held < HELD; held++) {
            Scale scale = {0, 0};
            int scale_depth = GROUP_SIZE % PIECE_COLUMNS ? within : min(piece, layer->size.width - 1) * PIECE_COLUMNS;
            if (QUANTISED) scale = *weight_scale(layer, first_column + own_column(held), scale_depth);
            float8 weights = decode8(pieces[held], part, scale);
            UNROLL for (int row = 0; row < ROWS; row++) sums[row][held] += x[row] * weights;
        }
    }
}

kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) void gemv(LAYER_PARAMETERS) {
    // One more column holds the sums of squares.
    local float shares[DEPTH_GROUPS][ROWS][COLUMNS + 1], totals[ROWS][COLUMNS + 1];
    const Layer layer = LAYER;
    const int first_column = get_group_id(0) * COLUMNS, depth_group = work_item() / COLUMN_GROUPS;

    float8 sums[ROWS][HELD], squares[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
        squares[row] = 0;
        UNROLL for (int held = 0; held < HELD; held++) sums[row][held] = 0;
    }
    for (int first = depth_group; first < size.width; first += IN_FLIGHT * DEPTH_GROUPS) {
        Piece pieces[IN_FLIGHT][HELD];
        UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++) UNROLL for (int held = 0; held < HELD; held++) {
            int piece = first + turn * DEPTH_GROUPS;
            pieces[turn][held] = stream_piece(weight_piece(&layer, first_column + own_column(held), piece < size.width ? piece : first));
        }
        UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++)
            add_piece(&layer, first_column, first + turn * DEPTH_GROUPS, pieces[turn], sums, squares);
    }

    UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int held = 0; held < HELD; held++) shares[depth_group][row][own_column(held)] = sum_of(sums[row][held]);
        if (own_column(0) == 0) shares[depth_group][row][COLUMNS] = sum_of(squares[row]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(cell, ROWS * (COLUMNS + 1)) {
        int row = cell / (COLUMNS + 1), column = cell % (COLUMNS + 1);
        float total = 0;
        UNROLL for (int group = 0; group < DEPTH_GROUPS; group++) total += shares[group][row][column];
        totals[row][column] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(row, ROWS) {
        float factor = NORM ? rsqrt(totals[row][COLUMNS] / size.inputs + size.epsilon) : 1;
        float8 bands[BANDS];
        UNROLL for (int band = 0; band < BANDS; band++) bands[band] = vload8(band, totals[row]) * factor;
        write_band(&layer, row, first_column, bands);
    }
}
