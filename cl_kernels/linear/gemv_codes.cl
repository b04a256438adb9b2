// gemv.cl for 8-bit and 4-bit weights on mma.sync. Unpacking codes to floats would take longer than
// reading them; here they stay in pairs of f16, and the matrix unit multiplies them.
//
// A work-group makes 16 columns, and its subgroups take turns at four pieces of each. The weights are the
// instruction's left operand, straight from global memory: lane l has piece l % 4 of columns l / 4 and
// l / 4 + 8. The right operand is x, of which lane l has the same piece of row l / 4. That is not the
// instruction's order of depths, but it is the same on both sides.

#include "linear/layer.cl"

#define COLUMNS 16
#define SUBGROUPS (WORK_GROUP / LANES)
#define X_PIECES (ROUND_UP(WIDTH, 4) * PACK)
#define FETCHED_PIECES (IN_FLIGHT * SUBGROUPS * 4)

typedef struct {
    Piece pieces[IN_FLIGHT][2];
    uint scales[IN_FLIGHT][2];
} Fetched;

INLINE int own_piece(int first, int turn) { return first + (turn * SUBGROUPS + subgroup()) * 4 + (lane() & 3); }

// Four lanes read the same part of their pieces at once, so those lie side by side.
INLINE int x_index(int piece, int part) { return (piece & ~3) * PACK + 4 * part + (piece & 3); }

INLINE Fetched fetch_weights(const Layer *layer, int first_column, int first) {
    Fetched fetched;
    EACH(turn, IN_FLIGHT) EACH(band, 2) {
        int column = first_column + 8 * band + (lane() >> 2), piece = min(own_piece(first, turn), WIDTH - 1);
        fetched.pieces[turn][band] = stream_piece(weight_piece(layer, column, piece));
        fetched.scales[turn][band] = *(global const uint *)weight_scale(layer, column, piece * PIECE_COLUMNS);
    }
    return fetched;
}

// What prepare.cl does for GEMM. Returns what it multiplied the row by.
INLINE float stage_row(const Layer *layer, int row, local OperandPiece *to, local float *subgroup_terms) {
    float8 values[CEIL_DIV(X_PIECES, WORK_GROUP)], terms = 0;
    EACH(turn, CEIL_DIV(X_PIECES, WORK_GROUP)) {
        int depth = 8 * (turn * WORK_GROUP + work_item());
        values[turn] = read_x(layer->x, layer->size.x, min(row, layer->size.rows - 1), depth, layer->size.inputs);
        terms += row_terms(values[turn]);
        if (NORM) values[turn] *= LOAD8(f32, layer->norm, depth < layer->size.inputs ? depth : 0);
    }
    float total = sum_of(terms);
    if (NORM || SCALED_ROWS) {
        UNROLL for (int mask = 1; mask < LANES; mask *= 2) total += lane_exchange(total, mask);
        if (lane() == 0) subgroup_terms[subgroup()] = total;
        barrier(CLK_LOCAL_MEM_FENCE);
        total = 0;
        EACH(group, SUBGROUPS) total += subgroup_terms[group];
    }
    const float multiplier = row_multiplier(layer->size, total);
    EACH(turn, CEIL_DIV(X_PIECES, WORK_GROUP)) {
        int at = turn * WORK_GROUP + work_item();
        if (at < X_PIECES) to[x_index(at / PACK, at % PACK)] = NARROW8(OPERAND, values[turn] * multiplier);
    }
    return multiplier;
}

INLINE uint4 decode_pairs(CodeTable table, Piece piece, int part, uint scale) {
    uint steps = low_halves(scale, scale), zeros = high_halves(scale, scale);
#define DECODE(words) decode_pair(table, words, part, zeros, steps)
    return (uint4)(DECODE(piece.x), DECODE(piece.y), DECODE(piece.z), DECODE(piece.w));
}

INLINE void multiply_weights(const Fetched *fetched, CodeTable table, int first,
                             local const OperandPiece (*x)[X_PIECES], Sums *sums) {
    EACH(turn, IN_FLIGHT) EACH(part, PACK) {
        int row = lane() >> 2, piece = own_piece(first, turn);
        uint4 right = 0;
        if (row < ROWS && piece < WIDTH) right = x[row][x_index(piece, part)];
        const bool second = is_second_step(piece * PIECE_COLUMNS + 8 * part);
        uint4 top = decode_pairs(table, fetched->pieces[turn][0], part, with_step(fetched->scales[turn][0], second));
        uint4 bottom = decode_pairs(table, fetched->pieces[turn][1], part, with_step(fetched->scales[turn][1], second));
        mma_16x8x16(&sums->at[0][0], &sums->at[1][0], (uint4)(top.x, bottom.x, top.y, bottom.y), right.lo);
        mma_16x8x16(&sums->at[0][2], &sums->at[1][2], (uint4)(top.z, bottom.z, top.w, bottom.w), right.hi);
    }
}

#define GEMV_KERNEL TILE_KERNEL

typedef struct {
    OperandPiece rows[ROWS][X_PIECES];
    float partial_sums[SUBGROUPS][ROWS][COLUMNS], terms[ROWS][SUBGROUPS], factors[ROWS];
    TableSpace table;
} Workspace;

INLINE void multiply_columns(const Layer *layer, local Workspace *space, int first_column) {
    Fetched fetched = fetch_weights(layer, first_column, 0);  // it arrives while x is staged
    const CodeTable table = layer_table(layer, &space->table, WORK_GROUP);
    EACH(row, ROWS) {
        float multiplier = stage_row(layer, row, space->rows[row], space->terms[row]);
        if (SCALED_ROWS && work_item() == 0) space->factors[row] = 1 / multiplier;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    Sums sums;
    EACH_HELD(i, j) sums.at[i][j] = 0;
    for (int first = 0; first < WIDTH; first += FETCHED_PIECES) {
        Fetched next = fetched;
        if (first + FETCHED_PIECES < WIDTH) next = fetch_weights(layer, first_column, first + FETCHED_PIECES);
        multiply_weights(&fetched, table, first, space->rows, &sums);
        fetched = next;
    }

    // The product is transposed: its rows are the layer's columns.
    EACH(i, HELD_ROWS) EACH(j, 2)
        if (held_column(j) < ROWS)
            space->partial_sums[subgroup()][held_column(j)][held_row(i)] = sums.at[i][j] + sums.at[i][j + 2];
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(cell, ROWS * 2 / BANDS) {
        int row = cell % ROWS, first_band = cell / ROWS;
        float8 bands[BANDS];
        EACH(band, BANDS) {
            bands[band] = 0;
            EACH(group, SUBGROUPS) bands[band] += vload8(first_band + band, space->partial_sums[group][row]);
        }
        write_band(layer, row, first_column + 8 * first_band, bands, SCALED_ROWS ? space->factors[row] : 1);
    }
}
